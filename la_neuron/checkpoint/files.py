"""Safetensors files, read one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from la_neuron.errors import CheckpointError

if TYPE_CHECKING:
    import torch

LFS_POINTER_START = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> torch.Tensor:
        # Opened for each tensor, so that its mapped pages leave this process's memory along with it.
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.key)


def list_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Reads only the files' headers."""
    tensors = {}
    for path in paths:
        refuse_lfs_pointer(path)
        try:
            with safe_open(path, "np") as file:
                for key in file.offset_keys():
                    header = file.get_slice(key)
                    tensors[key] = StoredTensor(path, key, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as cause:
            raise CheckpointError(f"{path} is damaged or cut short ({cause}). Download or copy it again") from None
    return tensors


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER_START))
    except (OSError, ValueError) as cause:
        reason = "is missing" if isinstance(cause, FileNotFoundError) else f"cannot be read ({cause})"
        raise CheckpointError(f"{path} {reason}. Download or copy it again") from None
    if start == LFS_POINTER_START:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}")
