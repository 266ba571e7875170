"""Writes a folder beside its destination and swaps it in whole, so that a kill leaves the old one or the new."""

import ctypes
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from la_neuron.compiler.manifest import MANIFEST, is_artifact, read_manifest
from la_neuron.errors import ArtifactError, LaNeuronWarning

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Stage:
    folder: Path  # becomes the artifact
    work: Path  # outlives a failed compile, for the next one to reuse; removed after a good one


@contextmanager
def staged(out: Path) -> Iterator[Stage]:
    out = out.expanduser().resolve()
    _refuse_foreign(out)
    home = out.with_name(f".{out.name}.compiling")
    stage, previous = Stage(home / "artifact", home / "work"), home / "previous"
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock", timeout=0):
            if previous.exists() and not out.exists():  # killed between the two renames of `_swap`
                previous.rename(out)
            _remove(previous)
            _remove(stage.folder)
            stage.folder.mkdir()
            try:
                yield stage
                _flush(stage.folder)
                _refuse_foreign(out)
                _set_aside_strangers(out)
                _swap(stage.folder, out, previous)
            except BaseException:
                _remove(stage.folder if stage.work.exists() or previous.exists() else home)
                raise
            _remove(home)
    except Timeout:
        raise ArtifactError(f"another compile is writing {out}. Wait for it, or choose another folder") from None
    except (OSError, SafetensorError) as cause:
        raise ArtifactError(f"cannot write the artifact {out}: {cause}") from None


def _refuse_foreign(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise ArtifactError(f"{out} is a file. Choose a new or empty folder for the artifact")
    if out.is_dir() and any(out.iterdir()) and not is_artifact(out):
        raise ArtifactError(f"{out} is not empty and is not an earlier artifact. Choose a new or empty folder")
    if os.path.ismount(out) or out == Path.cwd():
        raise ArtifactError(
            f"{out} is a mount point or the current folder, so it cannot be replaced whole. Choose a folder inside it"
        )


def _set_aside_strangers(out: Path) -> None:
    """Files that someone put inside the earlier artifact are not ours to delete."""
    try:
        ours = {MANIFEST, *read_manifest(out).files}
    except ArtifactError:
        return
    files = [path.relative_to(out) for path in out.rglob("*") if not path.is_dir()]
    strangers = [name for name in files if name.as_posix() not in ours]
    if not strangers:
        return
    kept = Path(tempfile.mkdtemp(prefix=f"{out.name}.kept-", dir=out.parent))
    for name in strangers:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(out / name, kept / name, follow_symlinks=False)
    warnings.warn(f"files in {out} that were no part of the artifact are now in {kept}", LaNeuronWarning, stacklevel=5)


def _swap(new: Path, out: Path, previous: Path) -> None:
    if not out.exists():
        new.rename(out)
        return
    out.chmod(out.stat().st_mode | 0o200)  # a read-only folder cannot be moved
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if exchange is None or exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(out), _RENAME_EXCHANGE) != 0:
        out.rename(previous)
        new.rename(out)


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _remove(folder: Path) -> None:
    for parent, _, _ in os.walk(folder):
        with suppress(OSError):
            Path(parent).chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
