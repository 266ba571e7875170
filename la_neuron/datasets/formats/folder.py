"""An exported folder's copies of the images: their names and splits, which stay from one export to the next."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from la_neuron.core.images.metadata import without_metadata
from la_neuron.core.images.reading import is_plain, opened
from la_neuron.core.storage.locations import LONGEST_JPEG_SIDE, encoded, safe_path
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.formats.pairing import ImageRef, exported_stem
from la_neuron.datasets.formats.selection import Selection
from la_neuron.datasets.formats.truth import SOURCES
from la_neuron.datasets.saved.images import Source
from la_neuron.datasets.saved.items import Item, image_id
from la_neuron.datasets.saved.result_file import Origin

TRAINABLE_FORMATS = {"JPEG": ".jpg", "PNG": ".png"}
PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")  # as PNG they would be ten times the size
SECONDS_KEPT_TOGETHER = 10  # neighbouring frames are near copies, and would flatter the validation score
SPLITS = ("train", "val")


def memory_key(origin: Origin) -> str:
    return "".join(image_id(origin))


class Folder:
    def __init__(self, path: Path, selection: Selection) -> None:
        self.path, self._selection = path, selection
        self.sources: dict[str, dict[str, object]] = {}  # by file
        self._stems: dict[str, str] = selection.draft.memory.setdefault("names", {})

    def save_image(self, source: Source[Item], subfolder: str = "images") -> Path:
        """As a JPEG or PNG that every tool reads with the pixels that the boxes refer to. The path is in the folder."""
        origin, (data, kind) = source.item.origin, _upright(source)
        stem = self._stems.setdefault(memory_key(origin), exported_stem(ImageRef.of(origin)))
        file = Path(subfolder, safe_path(stem).name + TRAINABLE_FORMATS[kind])
        (self.path / subfolder).mkdir(parents=True, exist_ok=True)
        (self.path / file).write_bytes(without_metadata(data) if self._selection.for_review else data)
        self.add(file, source.item)
        return file

    def add(self, file: Path, item: Item) -> None:
        self._selection.account.add(item)
        self.sources[file.as_posix()] = self.source_of(item.origin)

    def source_of(self, origin: Origin) -> dict[str, object]:
        """A review goes to outsiders, so it does not say where the data set is kept."""
        names = {"image": origin.image, "path": origin.path}
        if self._selection.for_review:
            names = {"image": origin.path.rpartition("/")[2]}
        return {**names, "sha256": origin.sha256, **origin.place}


@contextmanager
def new_folder(path: Path, selection: Selection, adds: bool = False) -> Iterator[Folder]:
    """If it `adds` to an earlier export, whose files then stay, so do their lines."""
    folder = Folder(path, selection)
    if adds:
        memory, earlier = selection.draft.memory, selection.draft.earlier
        folder.sources = memory["sources"] = {
            name: each for name, each in memory.get("sources", {}).items() if name in earlier
        }
    yield folder
    selection.refuse_empty()
    with (path / SOURCES).open("wb") as file:
        file.writelines(json_line({"file": name, **source}) for name, source in folder.sources.items())


def _upright(source: Source[Item]) -> tuple[bytes, str]:
    origin = source.item.origin
    is_photo = origin.frame is not None
    if not origin.place:
        with opened(source.file, origin.image) as image:
            is_photo = image.format in PHOTO_FORMATS
        if is_plain(source.file, origin.image):
            return source.file.read_bytes(), str(image.format)
    kind = "JPEG" if is_photo and max(source.item.size) <= LONGEST_JPEG_SIDE else "PNG"
    return encoded(source.part.render(), kind), kind


class Splits:
    """A hash of a file's contents draws its lot, so a split survives moves and additions.

    The lots decide how many go to validation. Images that a person checked take those places first, but an image that
    an earlier export placed stays where it is: a model may have been trained on it.
    """

    def __init__(self, selection: Selection, val_share: float, items: Iterable[Item]) -> None:
        self._placed: dict[str, str] = selection.draft.memory["splits"]
        checked: Counter[str] = Counter()
        for item in items:
            checked[_lot(item.origin)] = max(checked[_lot(item.origin)], item.checked)
        places = sum((int(lot, 16) / 2**64 < val_share) - (self._placed.get(lot) == "val") for lot in checked)
        unplaced = [lot for lot in checked if lot not in self._placed]
        self._val = set(heapq.nsmallest(places, unplaced, key=lambda lot: (-checked[lot], lot)))

    def of(self, origin: Origin) -> str:
        lot = _lot(origin)
        return self._placed.setdefault(lot, "val" if lot in self._val else "train")


def _lot(origin: Origin) -> str:
    stretch = int((origin.seconds or 0) // SECONDS_KEPT_TOGETHER)
    return hashlib.sha256(ascii((origin.sha256 or origin.image, stretch)).encode()).hexdigest()[:16]
