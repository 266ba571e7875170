"""Hashes of files, and atomic writes: a kill, a full disk or a second writer leaves the old file or folder whole."""

import ctypes
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from la_neuron.core.errors import InputError, LaNeuronError, StorageError

MARK_WITHIN_BYTES = 2**16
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


@contextmanager
def export_file(out: Path, *marks: bytes) -> Iterator[Path]:
    refuse_replacing(out, *marks)
    with exclusive(out), replacing(out) as temporary:
        yield temporary


def refuse_replacing(out: Path, *marks: bytes) -> None:
    """An existing file is replaced only if `marks`, near either end, show that it is an earlier export."""
    with failing_as(f"write {out}"):
        if out.exists() and not (out.is_file() and all(_is_empty_or_marked(out, mark) for mark in marks)):
            raise InputError(f"{out} exists and is not an earlier export of this kind. Choose another file")


def _is_empty_or_marked(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        start = file.read(MARK_WITHIN_BYTES)
        file.seek(max(0, path.stat().st_size - MARK_WITHIN_BYTES))
        return not start or mark in start or mark in file.read()


@contextmanager
def export_folder(out: Path) -> Iterator[Path]:
    """Not even an earlier export is replaced: people correct the labels in it."""
    with failing_as(f"write {out}"):
        # An existing folder may be a mount point, or the current one, so it is filled and not replaced.
        anchor = out / "export" if (is_filled := out.is_dir()) else out
        stage, moving = _hidden(anchor, "exporting"), _hidden(anchor, "moving")
        with exclusive(anchor):
            _undo_export(stage, moving)
            others = {each.name for each in out.iterdir()} if is_filled else {out.name} if out.exists() else set()
            if others - {_hidden(anchor, "lock").name, *NOT_THE_USERS}:
                raise InputError(f"{out} exists and is not an empty folder. Choose a new one, or delete it")
            try:
                stage.mkdir()
                yield stage
                if is_filled:
                    made = sorted(stage.iterdir(), key=Path.is_file)  # the file that describes the set comes last
                    moving.write_text("\n".join(each.name for each in made))
                    for each in made:
                        each.rename(out / each.name)
                else:
                    stage.rename(out)
            finally:
                _undo_export(stage, moving)


def _undo_export(stage: Path, moving: Path) -> None:
    """Removes what an unfinished export left: its stage, and whatever it had already moved out of that."""
    if moving.exists() and stage.exists() and any(stage.iterdir()):
        for name in filter(None, moving.read_text().split("\n")):
            if not (stage / name).exists() and (stage.parent / name).exists():
                (stage.parent / name).rename(stage / name)
    moving.unlink(missing_ok=True)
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
        flush(path)


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def remove_folder(folder: Path) -> None:
    for parent, _, _ in os.walk(folder):
        with suppress(OSError):
            Path(parent).chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
