"""Hashes of files, and atomic writes: a kill or a full disk leaves the old file or folder whole."""

import ctypes
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from la_neuron.errors import InputError, LaNeuronError, StorageError

MARK_WITHIN_BYTES = 2**16
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    """Raises a fault of the disk or of S3 as a `StorageError` that says what could not be done."""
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


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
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
    """A file to write, which then takes the place of `path`."""
    # One name for each destination, so that what a kill leaves behind is reused by the next run.
    temporary = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}.writing")
    with failing_as(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            _flush(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def export_file(out: Path, mark: bytes) -> Iterator[Path]:
    """An existing file is replaced only if `mark`, near either end, shows that it is an earlier export."""
    with failing_as(f"write {out}"):
        if out.exists() and not (out.is_file() and _is_empty_or_marked(out, mark)):
            raise InputError(f"{out} exists and is not an earlier export of this kind. Choose another file")
    with replacing(out) as temporary:
        yield temporary


def _is_empty_or_marked(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        start = file.read(MARK_WITHIN_BYTES)
        file.seek(max(0, path.stat().st_size - MARK_WITHIN_BYTES))
        return not start or mark in start or mark in file.read()


@contextmanager
def export_folder(out: Path) -> Iterator[Path]:
    """Not even an earlier export is replaced: people correct the labels in it."""
    with failing_as(f"write {out}"):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} exists and is not an empty folder. Choose a new one, or delete it")
        home = out if out.exists() else out.parent  # an existing folder may be a mount point, or the current one
        home.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".exporting-", dir=home))
        try:
            (temporary := stage / "export").mkdir()
            yield temporary
            if home == out:
                for made in sorted(temporary.iterdir(), key=Path.is_file):  # the file that describes the set comes last
                    made.rename(out / made.name)
            else:
                temporary.rename(out)
        finally:
            remove_folder(stage)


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
        _flush(path)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def remove_folder(folder: Path) -> None:
    for parent, _, _ in os.walk(folder):
        with suppress(OSError):
            Path(parent).chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
