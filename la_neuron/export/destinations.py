"""Where an export may write. It never replaces what it did not make, and a failure leaves nothing half-made."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from la_neuron.datasets.storage import failing_as, replacing
from la_neuron.errors import InputError

MARK_WITHIN_BYTES = 2**16


@contextmanager
def export_file(out: Path, mark: bytes) -> Iterator[Path]:
    """An existing file is replaced only if `mark`, near either end, shows that it is an earlier export."""
    with failing_as(f"write {out}"):
        if out.exists() and not (out.is_file() and _is_empty_or_marked(out, mark)):
            raise InputError(f"{out} exists and is not an earlier export of this kind. Choose another file")
    with replacing(out) as draft:
        yield draft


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
            (draft := stage / "export").mkdir()
            yield draft
            if home == out:
                for made in sorted(draft.iterdir(), key=Path.is_file):  # the file that describes the set comes last
                    made.rename(out / made.name)
            else:
                draft.rename(out)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
