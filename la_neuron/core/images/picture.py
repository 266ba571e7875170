"""An input image, and its resizing for the model, which is done once however many prompts ask about it."""

from __future__ import annotations

import math
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from la_neuron.core.errors import ImageError, LaNeuronError
from la_neuron.core.images.originals import keep_original
from la_neuron.core.images.reading import (
    Decoded,
    decoding,
    from_array,
    open_file,
    opened,
    refuse_oversized,
    upright_rgb,
    upright_size,
)
from la_neuron.core.images.sizing import ModelImage, Patching, Size, fitted_sizes
from la_neuron.core.images.stills import read_still, snapshot

PREVIEW_SIDE = 512
JPEG_START = b"\xff\xd8"

_loading = threading.Lock()  # a caller's PIL image loads lazily, which is not safe from two threads


@runtime_checkable
class TensorLike(Protocol):
    """A torch tensor, known by its methods so that torch need not be imported."""

    def detach(self) -> Any: ...
    def numpy(self) -> Any: ...


def _as_array(tensor: Any) -> np.ndarray:
    """Torch has the channels first, and often a batch of one before them."""
    if tensor.ndim == 4 and len(tensor) != 1:
        raise ImageError(f"this tensor is a batch of {len(tensor)} images. Pass list(tensor), or use detect_batch")
    tensor = (tensor[0] if tensor.ndim == 4 else tensor).detach().cpu()
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # numpy has no bfloat16
    return np.moveaxis(array, 0, 2) if array.ndim == 3 and len(array) <= 4 else array


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):  # reading it will say why
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


@dataclass(frozen=True)
class SeenFile:
    """An image's file as it was when it was searched. A program may save each new screenshot under one name."""

    path: Path
    stamp: tuple[int, int] | None

    def __call__(self) -> Path:
        if _stamp(self.path) not in (self.stamp, None):
            raise ImageError(f"{self.path} has changed since it was searched. Pass the image that this result is of")
        return self.path


class Picture:
    """Making one is quick, and takes a snapshot: the caller may then reuse its buffer. Decoding waits for first use."""

    def __init__(self, source: object, name: str | None = None) -> None:
        if hasattr(source, "read") and not isinstance(source, Image.Image):
            source = source.read()
        self.path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        self.name = name or (str(source)[:500] if self.path else "the image")
        self._seen_file = SeenFile(self.path.absolute(), _stamp(self.path)) if self.path else None
        self._upright: Image.Image | None = None
        self._notices: list[str] = []
        taken = self.path or self._snapshot(source)
        if isinstance(taken, Decoded):
            self._upright, self._notices = taken
        self._source = taken.image if isinstance(taken, Decoded) else taken
        self._lock = threading.RLock()
        self._resized: dict[tuple[tuple[Size, Size], bool], ModelImage] = {}

    def _snapshot(self, source: object) -> bytes | Image.Image | Decoded:
        if isinstance(source, Decoded):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, np.ndarray):
            return from_array(source)
        if isinstance(source, TensorLike):
            return from_array(_as_array(source))
        if not isinstance(source, Image.Image):
            raise ImageError(
                f"an image should be a path, bytes, a PIL image, an array or a tensor, not {type(source).__name__}"
            )
        refuse_oversized(source.size, self.name)
        with _loading, decoding(self.name):
            return snapshot(source, self.name)

    @property
    def upright(self) -> Image.Image:
        with self._lock:
            if self._upright is None:
                if isinstance(self._source, Image.Image):
                    with decoding(self.name):
                        self._upright, self._notices = upright_rgb(self._source)
                else:
                    self._upright, self._notices = read_still(self._source, self.name)
            return self._upright

    @property
    def notices(self) -> list[str]:
        """What the user should know about how the image was read, once it has been decoded."""
        return list(self._notices)

    @property
    def size(self) -> Size:
        return self._jpeg_size or self.upright.size

    @cached_property
    def pixel_count(self) -> int:
        """With nothing decoded. 0 if the header cannot be read, which decoding will report."""
        if isinstance(self._source, Image.Image):
            return math.prod(self._source.size)
        with suppress(LaNeuronError):
            if not self._is_pipe:
                with opened(self._source, self.name) as header:
                    return math.prod(header.size)
        return 0

    @property
    def _is_pipe(self) -> bool:
        """It can be read only once."""
        return self.path is not None and os.path.exists(self.path) and not self.path.is_file()  # noqa: PTH110

    @cached_property
    def _jpeg_size(self) -> Size | None:
        """From the header alone, so that a JPEG need never be decoded in full. None for anything else."""
        if isinstance(self._source, Image.Image) or self._is_pipe:
            return None
        with open_file(self._source, self.name) as file:
            if file.read(len(JPEG_START)) != JPEG_START:
                return None
        with opened(self._source, self.name) as image:
            return upright_size(image)

    def file_bytes(self) -> bytes | None:
        if isinstance(self._source, Image.Image):
            return None
        with open_file(self._source, self.name) as file:
            return file.read()

    def for_model(self, patching: Patching, max_patches: int, exact: bool = True) -> ModelImage:
        """Unless `exact`, a large JPEG is shrunk as it is decoded, which changes its pixels slightly."""
        sizes, patch = fitted_sizes(self.size, patching, max_patches), patching.side
        is_large = all(side >= 2 * wanted for side, wanted in zip(self.size, sizes[1], strict=True))
        reduced = is_large and not exact and self._jpeg_size is not None
        with self._lock:
            if (sizes, reduced) not in self._resized:
                image = self._decoded_at(sizes[1]) if reduced else self.upright
                for size in sizes[1:] if reduced else sizes:
                    image = image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)
                grid = (image.height // patch, image.width // patch)
                self._resized[sizes, reduced] = ModelImage(np.asarray(image), grid, shrunk=sizes[0] != self.size)
            return self._resized[sizes, reduced]

    def _decoded_at(self, size: Size) -> Image.Image:
        """At a half, a quarter or an eighth of the JPEG's own size: the smallest that is no smaller than `size`."""
        assert not isinstance(self._source, Image.Image)
        return read_still(self._source, self.name, size).image

    def crop(self, region: tuple[int, int, int, int]) -> Picture:
        return Picture(self.upright.crop(region), f"a part of {self.name}")

    def preview(self) -> SeenFile | Image.Image:
        """What a result keeps in order to show itself, without holding on to a large image."""
        if self._seen_file:
            return self._seen_file
        with self._lock:
            seen = next(iter(self._resized.values()), None)
        if seen and not seen.shrunk and self._upright:
            image = self._upright
        elif seen:
            image = Image.fromarray(seen.pixels)
        else:  # only a region was prepared, a server did it, or the deadline passed first
            image = self._decoded_at((PREVIEW_SIDE, PREVIEW_SIDE)) if self._jpeg_size else self.upright
        preview = image.reduce(-(-max(image.size) // PREVIEW_SIDE))
        keep_original(preview, self._source if isinstance(self._source, bytes) else self.upright)
        return preview


@dataclass(frozen=True)
class EncodedImage:
    """What `NeuronDetector.encode` returns. Any call takes it in place of the image, and skips the vision encoder."""

    picture: Picture
    features: np.ndarray = field(repr=False)  # float32 [image tokens, width]


ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray | TensorLike | Picture | EncodedImage


def as_picture(image: ImageLike) -> Picture:
    if isinstance(image, EncodedImage):
        return image.picture
    return image if isinstance(image, Picture) else Picture(image)
