"""The names of what is written for a file, and the writing of its drawing."""

import hashlib
import io
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from PIL import Image

from la_neuron.datasets.storage import replacing
from la_neuron.errors import InputError

DRAWING_SUFFIXES = (".boxes.jpg", ".boxes.png")  # listings pass over these, so a drawing is never taken for an input
LONGEST_JPEG_SIDE = 65_500
LONGEST_NAME_BYTES = 200  # leaves room for a frame's number and a suffix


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


def refuse_drawing_over(path: str, folder: Path) -> None:
    if path.endswith(DRAWING_SUFFIXES) and Path(path).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"a drawing could replace the input {path}. Draw into another folder")


def save_drawing(drawing: Image.Image, folder: Path, name: str, place: Mapping[str, Any]) -> Path:
    """`name` keeps its own suffix, so that 1.jpg and 1.png get a drawing each."""
    fits = max(drawing.size) <= LONGEST_JPEG_SIDE
    path = folder / f"{safe_path(name)}{part_suffix(place)}{DRAWING_SUFFIXES[0 if fits else 1]}"
    with replacing(path) as draft:
        draft.write_bytes(encoded(drawing, "JPEG" if fits else "PNG"))
    return path


def encoded(image: Image.Image, kind: str) -> bytes:
    """Saving straight to a file, Pillow does not notice a JPEG that a full disk cuts short."""
    image.save(buffer := io.BytesIO(), kind, quality=95, subsampling=0)
    return buffer.getvalue()
