"""Asks S3 which objects are still there, and with what ETags, in few requests."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby, islice

from la_neuron.core.errors import LaNeuronError
from la_neuron.core.storage.files import failing_as
from la_neuron.core.storage.locations import HEADS_AT_ONCE, common_folder
from la_neuron.core.storage.s3 import S3, head, listing

GONE = ""  # in place of an ETag
PAGE = 1000  # the keys that one request lists
KEYS_PER_HEAD = 20  # listing about this many costs as much as asking for one


def current_etags(paths: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Each of these sorted addresses, with its ETag, `GONE`, or None if S3 will not say."""
    for _, in_bucket in groupby(paths, lambda path: path.removeprefix(S3).partition("/")[0]):
        answers = True  # once a bucket has said nothing, it is not asked about each of a million objects
        while some := list(islice(in_bucket, PAGE)):
            etags: dict[str, str] = {}
            if answers:
                with suppress(LaNeuronError), failing_as("ask S3"):
                    _add_listed(some, etags)
                    _add_singly([path for path in some if path not in etags], etags)
            answers = bool(etags)
            yield from ((path, etags.get(path)) for path in some)


def _add_listed(paths: list[str], etags: dict[str, str]) -> None:
    """It stops early if listing is denied, or if these lie thinly among other objects."""
    prefix, waiting = common_folder(paths[0], paths[-1]), deque(paths)
    before_first = paths[0].removeprefix(S3).partition("/")[2][:-1]
    try:
        for count, (rest, found) in enumerate(listing(prefix, StartAfter=before_first), 1):
            while waiting and waiting[0] <= prefix + rest:
                path = waiting.popleft()
                etags[path] = found["ETag"] if path == prefix + rest else GONE
            if not waiting or (count % PAGE == 0 and count > KEYS_PER_HEAD * len(etags)):
                return
    except OSError as error:
        if not hasattr(error.__cause__, "response"):  # S3 was not reached
            raise
    else:
        etags |= dict.fromkeys(waiting, GONE)


def _add_singly(paths: list[str], etags: dict[str, str]) -> None:
    def ask(path: str) -> None:
        with suppress(OSError):
            try:
                etags[path] = head(path)["ETag"]
            except FileNotFoundError:
                etags[path] = GONE

    with ThreadPoolExecutor(HEADS_AT_ONCE) as pool:
        list(pool.map(ask, paths[:HEADS_AT_ONCE]))
        list(pool.map(ask, paths[HEADS_AT_ONCE:] if etags else []))
