"""An export to S3: it is written on this machine and then uploaded, and replaces no more than a local one would."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from la_neuron.core.errors import InputError, LaNeuronError
from la_neuron.core.storage.files import MARK_WITHIN_BYTES, failing_as
from la_neuron.core.storage.locations import is_file, safe_path
from la_neuron.core.storage.s3 import s3, s3_objects, upload_folder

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
            s3().put_file(str(path), address)
        else:
            _upload_folder(path, address)


def _copy_ends(address: str, path: Path) -> None:
    """They are all that a writer needs to tell an earlier export from another file."""
    size = s3().size(address)
    spans = [(0, size)] if size <= 2 * MARK_WITHIN_BYTES else [(0, MARK_WITHIN_BYTES), (size - MARK_WITHIN_BYTES, size)]
    path.write_bytes(b"".join(s3().cat_file(address, start=start, end=end) for start, end in spans if end))


def _leftovers(address: str) -> set[str]:
    """The names of what an interrupted export left in the folder. Anything else there is refused."""
    marker = f"{address}/{UNFINISHED}"
    planned = set(json.loads(s3().cat_file(marker))) if is_file(marker) else set()
    left = set()
    for path, _ in s3_objects(f"{address}/"):
        if path != marker and not path.endswith("/"):  # the console makes an empty folder as such a key
            left.add(name := path.removeprefix(f"{address}/"))
            if name not in planned:
                raise InputError(f"{address} exists and is not an empty folder. Choose a new one, or delete it")
    return left


def _upload_folder(folder: Path, address: str) -> None:
    """S3 cannot make a folder appear at once. The files at its top describe the rest, so they go last."""
    marker = f"{address}/{UNFINISHED}"
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    for name in _leftovers(address) - names:
        s3().rm_file(f"{address}/{name}")
    s3().pipe_file(marker, json.dumps(sorted(names)).encode())
    upload_folder(folder, address, last=sorted(path.name for path in folder.iterdir() if path.is_file()))
    s3().rm_file(marker)
