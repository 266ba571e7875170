"""Hashes of files, and atomic writes: a kill, a full disk or a second writer leaves the old file or folder whole."""

import ctypes
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from la_neuron.core.errors import InputError, LaNeuronError, StorageError

NOT_THE_USERS = (".DS_Store", "Thumbs.db", "lost+found")  # a folder with only these is empty
_AWS_PACKAGES = ("boto", "s3transfer", "urllib3")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    """Raises a fault of the disk or of S3 as a `StorageError` that says what could not be done."""
    try:
        yield
    except (LaNeuronError, BrokenPipeError):
        raise
    except Exception as cause:
        from_aws = any(type(each).__module__.startswith(_AWS_PACKAGES) for each in (cause, cause.__cause__))
        if not from_aws and not isinstance(cause, OSError):
            raise
        advice = "Check the address and the AWS credentials" if from_aws else "Fix that"
        reason = str(getattr(cause, "strerror", None) or cause).rstrip(".")
        raise StorageError(f"cannot {action}: {reason}. {advice}, then run the same command again") from None


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return sha256_of_stream(file)


def sha256_of_stream(stream: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := stream.read(2**20):
        digest.update(block)
    return digest.hexdigest()


def same_file(first: str, second: str) -> bool:
    try:
        return first == second or Path(first).samefile(second)
    except (OSError, ValueError):
        return False


def _hidden(path: Path, suffix: str) -> Path:
    """One name for each destination, so that what a kill leaves behind is reused by the next run."""
    return path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}.{suffix}")


def _behind_link(path: Path) -> Path:
    """Not a device such as /dev/null, which a rename would replace."""
    if path.is_symlink() and (path.is_file() or path.is_dir() or not path.exists()):
        return Path(os.path.realpath(path))
    return path


@contextmanager
def exclusive(path: Path, wait: bool = False, name: str | None = None) -> Iterator[None]:
    """Keeps other writers of `path` out. Unless it is to wait for them, it refuses."""
    from filelock import FileLock, Timeout

    name = name or str(path)
    with failing_as(f"write {name}"):
        lock = _hidden(_behind_link(path), "lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(lock, timeout=-1 if wait else 0).acquire()
        except Timeout:
            raise InputError(f"another run is writing {name}. Wait for it, or choose another output") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()  # filelock notices a lock file that is gone by the time it has locked it


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`, or of what it links to. The caller holds `exclusive`."""
    with failing_as(f"write {path}"):
        temporary = _hidden(target := _behind_link(path), "writing")
        try:
            temporary.unlink(missing_ok=True)
            if target.is_file():
                temporary.touch(0o600)
            yield temporary
            flush(temporary)
            move_over(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


def move_over(new: Path, path: Path) -> None:
    """Keeps the mode of the file that is there, and its group where we may."""
    if path.is_file():
        if (group := path.stat().st_gid) != new.stat().st_gid:
            with suppress(OSError):
                os.chown(new, -1, group)
        shutil.copymode(path, new)
    new.replace(path)


def is_claimed(path: Path) -> bool:
    """Whether a writer holds `exclusive`, or was killed while it did."""
    return _hidden(path, "lock").exists()


@contextmanager
def staging(path: Path, name: str) -> Iterator[Path]:
    """Holds `exclusive`, with an empty private folder beside `path`. Errors call the output `name`."""
    stage, missing = _hidden(path, "stage"), [folder for folder in path.parents if not folder.exists()]
    try:
        with exclusive(path, name=name):
            try:
                remove_folder(stage)
                stage.mkdir(0o700)
                yield stage
            finally:
                remove_folder(stage)
    finally:
        with suppress(OSError):
            for folder in missing:
                folder.rmdir()


def swap_folder(new: Path, out: Path, previous: Path) -> None:
    """Puts `new` in the place of `out`: in one step where the system can, and otherwise by way of `previous`."""
    if not out.exists():
        new.rename(out)
        return
    out.chmod(out.stat().st_mode | 0o200)  # a read-only folder cannot be moved
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if exchange is None or exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(out), _RENAME_EXCHANGE) != 0:
        out.rename(previous)
        new.rename(out)


def flush_folder(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        flush(path)


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def remove_folder(folder: Path) -> None:
    for parent, _, _ in os.walk(folder):
        with suppress(OSError):
            Path(parent).chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
