"""Reads files on this machine or in S3, and names what is written for them.

A fault of one file is an `ImageError`; a fault of the storage stops the run.
"""

import errno
import hashlib
import io
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from PIL import Image

from la_neuron.core.errors import ImageError, InputError, LaNeuronError, StorageError
from la_neuron.core.storage.files import failing_as, sha256_of
from la_neuron.core.storage.s3 import get_bytes, get_file, head, is_remote, listing, s3_objects
from la_neuron.core.storage.text import decode_text
from la_neuron.core.urls import without_secrets

FAULTS_OF_ONE_FILE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
FAULTS_OF_ONE_OBJECT = {  # credentials that are wrong or have expired get other codes
    "InvalidObjectState": "it is archived. Restore it from Glacier",
    **dict.fromkeys(("AccessDenied", "403"), "access to it is denied. Check its owner, its policy and its KMS key"),
    **dict.fromkeys(("KMS.DisabledException", "KMS.NotFoundException"), "its KMS key cannot be used"),
}

Location = str | os.PathLike[str]

DRAWING_SUFFIXES = (".boxes.jpg", ".boxes.png")  # listings pass over these, so a drawing is never taken for an input
OPENING_BYTES = 2**20
HEADS_AT_ONCE = 16
LONGEST_JPEG_SIDE = 65_500
LONGEST_NAME_BYTES = 200  # leaves room for a frame's number and a suffix


def absolute(location: Location) -> str:
    location = os.fspath(location).removeprefix("file://")
    if is_remote(location):
        return location
    if location.partition("://")[0].isalnum() and "://" in location:
        shown = without_secrets(location)
        raise InputError(f"{shown!r:.200} is neither a local path nor an s3:// address. Download it first")
    if "\0" in location:
        raise InputError(f"{location!r:.200} is not a path")
    path = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111  (pathlib's raises on a file named ~x)
    # Past a symbolic link, `..` cannot be removed by its spelling alone.
    return str(Path(os.path.realpath(path.parent)) / path.name if ".." in path.parts else path)


def is_gone(path: str) -> bool:
    """Whether there is surely no file there, and no folder with anything in it. What cannot be asked is not gone."""
    try:
        if is_remote(path):
            return next(s3_objects(path), None) is None if path.endswith("/") else not is_file(path)
        return not any(Path(path).iterdir())
    except FileNotFoundError:
        return True
    except (OSError, ValueError, LaNeuronError):
        return False


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)  # noqa: PTH113  (pathlib's raises on a name that is too long)
    with failing_as(f"read {path}"), suppress(FileNotFoundError):
        return bool(head(path))
    return False


def names_in(folder: str) -> list[str]:
    """Of what lies directly in it. A folder that is not there is empty."""
    with failing_as(f"list {folder}"), suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(folder):
            return [name for name, _ in listing(f"{folder.rstrip('/')}/", Delimiter="/")]
        return os.listdir(folder)  # noqa: PTH208
    return []


@contextmanager
def local_copy(path: str, error: type[InputError] = ImageError) -> Iterator[Path]:
    """The file itself, or a download that lasts as long as the context. `error` is for a file that is not there."""
    with ExitStack() as stack:
        with failing_as("make a temporary file"):
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="la-neuron-")).name if is_remote(path) else ""
        yield download(path, Path(copy), error)


def download(path: str, copy: Path, error: type[InputError]) -> Path:
    """Where the file can be read: an object is saved as `copy`, and a local file stays where it is."""
    with failing_as(f"read {path}"):
        if not is_remote(path):
            _refuse_unreadable(Path(path), error)
            return Path(path)
        try:
            get_file(path, copy)
        except FileNotFoundError:
            raise error(f"cannot open {path}: there is no such object") from None
        except OSError as cause:
            code = getattr(cause.__cause__, "response", {}).get("Error", {}).get("Code")
            if error is not ImageError or code not in FAULTS_OF_ONE_OBJECT:
                raise
            raise error(f"cannot open {path}: {FAULTS_OF_ONE_OBJECT[code]}") from None
    return copy


def etag_of(path: str) -> str | None:
    """None for a local file, and for an object that S3 will not describe: reading it then says why."""
    with suppress(StorageError), failing_as(f"read {path}"):
        return head(path).get("ETag") if is_remote(path) else None
    return None


def first_line(location: Location) -> str:
    """A file's first line, or the start of a long one, to tell its format by. It is empty if there is no such file."""
    return first_text(location).lstrip().partition("\n")[0]


def first_text(location: Location) -> str:
    """Only its start is read, as a result file in S3 may hold gigabytes."""
    path = absolute(location)
    if not is_file(path):
        return ""
    with failing_as(f"read {location}"):
        if is_remote(path):
            return decode_text(get_bytes(path, range(head(path)["ContentLength"])[:OPENING_BYTES]), "replace")
        with Path(path).open("rb") as file:
            return decode_text(file.read(OPENING_BYTES), "replace")


def content_hash(copy: Path) -> str:
    with failing_as(f"read {copy}"):
        return sha256_of(copy)


def _refuse_unreadable(path: Path, error: type[InputError]) -> None:
    try:
        if path.exists() and not path.is_file():
            raise error(f"{path} is not a file")
        path.open("rb").close()
    except UnicodeEncodeError:
        raise error(f"{str(path)!r} is not a path") from None
    except OSError as cause:
        if cause.errno in FAULTS_OF_ONE_FILE:
            raise error(f"cannot open {path}: {cause.strerror}") from None
        raise


def common_folder(first: str, last: str) -> str:
    """With its last slash. Of sorted paths, the first and the last decide it."""
    pairs = zip(first.split("/")[:-1], last.split("/")[:-1], strict=False)
    return "".join(f"{name}/" for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def part_suffix(place: Mapping[str, Any]) -> str:
    if place.get("page") is not None:
        return f".page{place['page']:04}"
    return "" if place.get("frame") is None else f".frame{place['frame']:06}"


def safe_path(name: str) -> Path:
    """Stays inside the folder that it is joined to, whatever an S3 key or a saved line holds. Names stay distinct."""
    return Path(*map(_safe_name, name.replace("s3://", "s3/", 1).lstrip("/").split("/")))


def _safe_name(name: str) -> str:
    data = name.encode(errors="backslashreplace")
    if name.isprintable() and name not in ("", ".", "..") and len(data) <= LONGEST_NAME_BYTES:
        return name
    kept = "".join(letter for letter in name if letter.isalnum())[:40]
    return f"{kept}-{hashlib.sha256(data).hexdigest()[:12]}"


def encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    """Saving straight to a file, Pillow does not notice a JPEG that a full disk cuts short."""
    image.save(buffer := io.BytesIO(), kind, quality=95, subsampling=0, **options)
    return buffer.getvalue()
