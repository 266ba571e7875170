"""An export to S3: it is written on this machine and then uploaded, and replaces no more than a local one would."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from la_neuron.core.errors import InputError, LaNeuronError
from la_neuron.core.storage.files import MARK_WITHIN_BYTES, failing_as
from la_neuron.core.storage.locations import is_file, safe_path
from la_neuron.core.storage.s3 import delete, get_bytes, head, names_under, put_bytes, put_file, upload_folder

UNFINISHED = ".la-neuron-unfinished.json"  # lists a folder's files until they are all there


@contextmanager
def staged(address: str) -> Iterator[Path]:
    """The local path to export to."""
    with failing_as(f"write {address}"), tempfile.TemporaryDirectory(prefix="la-neuron-") as folder:
        path = Path(folder) / safe_path(address).name
        _leftovers(address)
        if is_file(address):
            _copy_ends(address, path)
        try:
            yield path
        except LaNeuronError as error:
            raise type(error)(str(error).replace(str(path), address)) from None
        if path.is_file():
            put_file(address, path)
        else:
            _upload_folder(path, address)


def _copy_ends(address: str, path: Path) -> None:
    """They are all that a writer needs to tell an earlier export from another file."""
    whole = range(head(address)["ContentLength"])
    start, rest = whole[:MARK_WITHIN_BYTES], whole[MARK_WITHIN_BYTES:]
    path.write_bytes(get_bytes(address, start) + get_bytes(address, rest[-MARK_WITHIN_BYTES:]))


def _leftovers(address: str) -> set[str]:
    """The names of what an interrupted export left in the folder. Anything else there is refused."""
    marker = f"{address}/{UNFINISHED}"
    planned = set(json.loads(get_bytes(marker))) if is_file(marker) else set()
    enough = islice(names_under(address), len(planned) + 2)  # to meet a stranger, without listing a whole bucket
    left = set(enough) - {UNFINISHED}
    if left - planned:
        raise InputError(f"{address} exists and is not an empty folder. Choose a new one, or delete it")
    return left


def _upload_folder(folder: Path, address: str) -> None:
    """S3 cannot make a folder appear at once. The files at its top describe the rest, so they go last."""
    marker = f"{address}/{UNFINISHED}"
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    for name in _leftovers(address) - names:
        delete(f"{address}/{name}")
    put_bytes(marker, json.dumps(sorted(names)).encode())
    upload_folder(folder, address, last=sorted(path.name for path in folder.iterdir() if path.is_file()))
    delete(marker)
