"""Files on this machine or in S3. A fault of one file is an `ImageError`; a fault of the storage stops the run."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from la_neuron.errors import ImageError, InputError, LaNeuronError
from la_neuron.extras import require

S3 = "s3://"
FAULTS_OF_ONE_FILE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)

Location = str | os.PathLike[str]


class StorageError(LaNeuronError):
    """The disk, the network or the credentials failed. What was written before still counts."""


def is_remote(location: str) -> bool:
    return location.startswith(S3)


def absolute(location: Location) -> str:
    location = os.fspath(location).removeprefix("file://")
    if is_remote(location):
        return location
    if location.partition("://")[0].isalnum() and "://" in location:
        raise InputError(f"{location!r:.200} is neither a local path nor an s3:// address. Download it first")
    if "\0" in location:
        raise InputError(f"{location!r:.200} is not a path")
    path = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111  (pathlib's raises on a file named ~x)
    # Past a symbolic link, `..` cannot be removed by its spelling alone.
    return str(Path(os.path.realpath(path.parent)) / path.name if ".." in path.parts else path)


def s3() -> Any:
    return require("s3fs", "s3", "An s3:// address").S3FileSystem(use_listings_cache=False)


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except (LaNeuronError, BrokenPipeError):
        raise
    except Exception as cause:
        from_aws = any(type(each).__module__.startswith(("botocore", "aio")) for each in (cause, cause.__cause__))
        if not from_aws and not isinstance(cause, OSError):
            raise
        advice = "Check the address and the AWS credentials" if from_aws else "Put that right"
        reason = str(getattr(cause, "strerror", None) or cause).rstrip(".")
        raise StorageError(f"cannot {action}: {reason}. {advice}, then run the same command again") from None


def s3_objects(prefix: str) -> Iterator[tuple[str, str]]:
    """The address and ETag of each object under a prefix, a page at a time: fsspec's `find` holds them all."""
    bucket, _, key = prefix.removeprefix(S3).partition("/")
    token: dict[str, str] = {}
    while True:
        with failing_as(f"list {prefix}"):
            page = s3().call_s3("list_objects_v2", Bucket=bucket, Prefix=key, **token)
        yield from ((f"{S3}{bucket}/{each['Key']}", each["ETag"]) for each in page.get("Contents", []))
        if not page.get("IsTruncated"):
            return
        token = {"ContinuationToken": page["NextContinuationToken"]}


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)  # noqa: PTH113  (pathlib's raises on a name that is too long)
    with failing_as(f"read {path}"):
        try:  # fsspec's `isfile` would take refused credentials for a missing file
            return s3().info(path)["type"] == "file"
        except FileNotFoundError:
            return False


@contextmanager
def local_copy(path: str, error: type[InputError] = ImageError) -> Iterator[Path]:
    """The file itself, or a download that lasts as long as the context. `error` is for a file that is not there."""
    if not is_remote(path):
        with failing_as(f"read {path}"):
            _refuse_unreadable(Path(path), error)
        yield Path(path)
        return
    with failing_as("make a temporary file"):
        copy = tempfile.NamedTemporaryFile(prefix="la-neuron-")  # noqa: SIM115
    with copy:
        with failing_as(f"read {path}"):
            try:
                with s3().open(path, "rb", cache_type="none") as remote:
                    shutil.copyfileobj(remote, copy, 2**24)
            except FileNotFoundError:
                raise error(f"cannot open {path}: there is no such object") from None
            copy.flush()
        yield Path(copy.name)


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


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with failing_as(f"read {path}"), path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def same_file(first: str, second: str) -> bool:
    try:
        return first == second or Path(first).samefile(second)
    except (OSError, ValueError):
        return False


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. A kill or a full disk leaves the old one whole."""
    # One name for each destination, so that what a kill leaves behind is reused by the next run.
    draft = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}.writing")
    with failing_as(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
