"""YOLO sets: a text file of boxes for each image, and the classes' names in another file."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from la_neuron.core.errors import InputError
from la_neuron.core.queries.class_files import class_names, read_yaml
from la_neuron.core.results.boxes import Detection
from la_neuron.core.storage.locations import first_line
from la_neuron.core.storage.text import WRAPPING, text_lines
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.coco import is_label_studios, read_json
from la_neuron.datasets.formats.folder import SPLITS, Splits, new_folder
from la_neuron.datasets.formats.selection import Classes, Selection
from la_neuron.datasets.formats.truth import NEVER_OPENED, TrueBox, TrueImage, TruthSet, bounds, outline
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.items import Item
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES

YAML = (".yaml", ".yml")
CLASS_FILES = ("classes.txt", "labels.txt", "labelmap.txt", "label_config.xml", "_darknet.labels")  # and *.names
NOT_BOXES = re.compile(r"classes|labels|labelmap|readme.*|licen[cs]e", re.IGNORECASE)
LISTS_OF_IMAGES = ("train", "val", "valid", "test")
FOLDERS_ABOVE = 2  # labels/val is that far below data.yaml
LARGEST_SHARE = 2  # a box may jut out of its image, but one in pixels is far larger

UNUSED = "unused"  # names an id between two classes' ids, as YOLO allows no gap
MAX_YOLO_ID = 100_000

Outliner = Callable[[Detection, tuple[int, int]], np.ndarray]


def yolo_truth(path: Path, fallback_names: Mapping[int, str], with_masks: bool = False) -> TruthSet:
    """`path` is the set's YAML, or a folder of the set. With no file of names, the ids mean `fallback_names`."""
    truth, folder = TruthSet(), path if path.is_dir() else path.parent
    description = description_in(folder) if path.is_dir() else path
    files = _listed(description, truth, may_leave=not path.is_dir()) if description else {}
    own_files = files_under(folder) if path.is_dir() or not files else []
    names_file = description or class_file(own_files)
    if names_file is None:
        description, files = _set_around(folder)
        names_file = description or _list_beside_labels(folder, truth)
    label_files = _label_files(own_files, folder)
    if files:
        truth.left_out["are in no split that the set's YAML lists"] = sorted(map(str, {*label_files} - {*files}))
    else:  # with no list of the set's images, they may be labelled only in part
        images = {_label_file(each): each for each in _images_among(own_files)}
        files = {each: images.pop(each, each) for each in label_files}
        truth.left_out["have no label file"] = list(map(str, images.values())) if files else []
    if not files:
        return truth
    names, notes = class_names(names_file) if names_file else (fallback_names, [])
    truth.classes, truth.notes = list(names.values()) if names_file else None, truth.notes + notes
    has_keypoints = description is not None and "kpt_shape" in _described(description)
    about = (names_file.parent if names_file else folder) / "notes.json"
    is_converted = about.is_file() and is_label_studios(read_json(about, str(about)))
    for file, image in files.items():
        boxes = list(_boxes(file, names, has_keypoints, with_masks)) if file.exists() else []
        if boxes or not is_converted:
            truth.images.append(TrueImage(str(image), boxes, is_relative=True))
        else:
            truth.left_out[NEVER_OPENED].append(str(image))
    if absent := sum(not file.exists() for file in files):
        truth.notes.append(f"{absent:,} of the images in {path} have no label file, so YOLO takes them to hold nothing")
    if not names_file and names:
        message = f"{path} names no classes, so its ids are taken for the run's: {listed(names.values())}"
        truth.notes.append(f"{message}. If they are not, add a classes.txt with a name on each line")
    return truth


def files_under(folder: Path) -> list[Path]:
    """Apart from hidden ones, such as a notebook's checkpoints."""
    files, seen = list[Path](), set[Path]()
    for place, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := Path(place).resolve()) not in seen  # a link may lead back up the tree
        seen.add(real)
        folders[:] = [each for each in folders if is_new and not each.startswith(".")]
        files += [Path(place, each) for each in names if is_new and not each.startswith(".")]
    return sorted(filter(Path.is_file, files))


def _images_among(files: list[Path]) -> list[Path]:
    return [each for each in files if each.suffix.lower() in MEDIA_SUFFIXES]


def class_file(files: list[Path]) -> Path | None:
    """The uppermost list of classes among a set's files."""
    lists = [each for each in files if each.name.lower() in CLASS_FILES or each.suffix == ".names"]
    top = min((len(each.parts) for each in lists), default=0)
    return _the_one([each for each in lists if len(each.parts) == top])


def description_in(folder: Path) -> Path | None:
    if (usual := folder / "data.yaml").is_file():
        return usual
    return _the_one(_descriptions(folder))


def _descriptions(folder: Path) -> list[Path]:
    """Ultralytics names a set's YAML after the set."""
    files = (each for suffix in YAML for each in sorted(folder.glob(f"[!.]*{suffix}")) if each.is_file())
    return [each for each in files if re.search(r"(?m)^\W*names\W", "".join(text_lines(each, str(each), "replace")))]


def _the_one(files: list[Path]) -> Path | None:
    if other := next((each for each in files[1:] if class_names(each)[0] != class_names(files[0])[0]), None):
        raise InputError(f"{files[0]} and {other} name different classes. Give one set, or remove one of the files")
    return files[0] if files else None


def _described(description: Path) -> dict[str, Any]:
    return data if isinstance(data := read_yaml(description), dict) else {}


def _set_around(folder: Path) -> tuple[Path | None, dict[Path, Path]]:
    """A YAML above the folder that lists it, and what it lists in it. Any other file up there may be a stranger's."""
    for description in (each for above in folder.parents[:FOLDERS_ABOVE] for each in _descriptions(above)):
        with suppress(InputError):
            files = _listed(description, TruthSet(), may_leave=False).items()
            if inside := {file: image for file, image in files if folder in (*file.parents, *image.parents)}:
                return description, inside
    return None, {}


def _list_beside_labels(folder: Path, truth: TruthSet) -> Path | None:
    """`labels` and `labels/val` belong to the folder that holds `labels`."""
    roots = [each.parent for each in (folder, folder.parent) if each.name == "labels"]
    if names_file := class_file([each for root in roots[:1] for each in sorted(root.iterdir()) if each.is_file()]):
        truth.notes.append(f"{folder} names no classes, so they are taken from {names_file}")
    return names_file


def _listed(description: Path, truth: TruthSet, may_leave: bool) -> dict[Path, Path]:
    """The images of the splits that the YAML names, by their label files. One that is absent stands for itself."""
    described, folder, files = _described(description), description.parent, dict[Path, Path]()
    for split in ("train", "val", "valid", "test"):
        entries = described.get(split) or []
        for entry in filter(None, entries if isinstance(entries, list) else [entries]):
            written = Path(str(described.get("path") or "").replace("\\", "/"), str(entry).replace("\\", "/"))
            if (place := _found(written, folder, may_leave)) is None:
                truth.notes.append(f"{description} lists {entry!r:.100}, which is not in the set")
                continue
            if _exists(folder / written) and (folder / written).resolve() != place.resolve():
                truth.notes.append(f"{description} leads to {written}, but its own folder's {place} is read")
            is_list, labels = place.is_file(), _labels_of(place)
            images = list(_images_in_list(place, folder, may_leave)) if is_list else _images_among(files_under(place))
            found = {each: each for each in _label_files(files_under(labels), labels)}
            found |= {_label_file(each): each for each in images}
            # CVAT lists its images, and writes no file for an empty one. Other splits with no file are unlabelled.
            if any(map(Path.exists, found)) or (is_list and split != "test"):
                files |= found
            else:
                truth.left_out["are in a split that has no labels"] += map(str, images)
    return files


def _images_in_list(file: Path, folder: Path, may_leave: bool) -> Iterator[Path]:
    places: dict[Path, Path] = {}
    for line in filter(None, map(str.strip, text_lines(file, str(file)))):
        written = Path(line.replace("\\", "/"))
        if written.parent not in places:
            found = (_found(written.parent, each, may_leave) for each in (file.parent, folder))
            places[written.parent] = next(filter(None, found), folder / str(written.parent).lstrip("./"))
        yield places[written.parent] / written.name


def _found(written: Path, folder: Path, may_leave: bool) -> Path | None:
    """In the set's own folder, by as much of the path as fits. A copy's paths may still lead to the original."""
    steps = [step for step in written.parts if step not in ("/", "..")]
    places = [folder.joinpath(*steps[start:]) for start in range(len(steps) or 1)]
    return next(filter(_exists, [*places, Path(os.path.normpath(folder / written))] if may_leave else places), None)


def _exists(place: Path) -> bool:
    return os.path.exists(place) or os.path.exists(_labels_of(place))  # noqa: PTH110  (pathlib's raises on a long name)


def _labels_of(folder: Path) -> Path:
    return Path("/labels/".join(f"{folder}/".rsplit("/images/", 1)))


def _label_file(image: Path) -> Path:
    places = [folder / f"{image.stem}.txt" for folder in (_labels_of(image.parent), image.parent)]
    return next(filter(Path.exists, places), places[0])


def _label_files(files: Iterable[Path], folder: Path) -> list[Path]:
    texts = [each for each in files if each.suffix.lower() == ".txt" and _holds_boxes(each)]
    return [each for each in texts if "labels" in each.parts[len(folder.parts) :]] or texts


def _holds_boxes(file: Path) -> bool:
    """Some names are those of other files, unless an image is called that."""
    if NOT_BOXES.fullmatch(file.stem) or file.stem.lower() in LISTS_OF_IMAGES:
        return bool(re.match(r"\d+(\s+[\d.]+){4}", first_line(file)))
    return True


def _boxes(file: Path, names: Mapping[int, str], has_keypoints: bool, with_masks: bool) -> Iterator[TrueBox]:
    for number, line in enumerate(text_lines(file, str(file)), 1):
        if not (words := WRAPPING.sub("", line).split()) or line.startswith("#"):
            continue
        where = f"line {number} of {file}"
        try:
            class_id, *values = map(float, words)
            if len(values) in (4, 5) or has_keypoints or _are_keypoints(values[4:]):  # a fifth is a confidence
                x, y, width, height = values[:4]
                values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            x1, y1, x2, y2 = bounds(values)
        except ValueError:
            shapes = "a box, a polygon, or a box with keypoints"
            raise InputError(f"{where} should be a class id and then {shapes}, not {line!r:.60}") from None
        if max(x2, y2) > LARGEST_SHARE:
            raise InputError(f"{where} seems to be in pixels. YOLO's numbers are shares of the image, from 0 to 1")
        if not class_id.is_integer() or int(class_id) not in names:
            known = f"The classes have the ids {min(names)} to {max(names)}" if names else "Give the set's data.yaml"
            raise InputError(f"{where} has the class id {words[0]:.20}, which has no name. {known}")
        yield TrueBox(names[int(class_id)], (x1, y1, x2, y2), mask=outline(values) if with_masks else None)


def _are_keypoints(values: list[float]) -> bool:
    """Each is x, y and a visibility. A polygon's corners may be 0 or 1 too, but never 2, nor odd in number."""
    flags = set(values[2::3])
    return not len(values) % 3 and flags <= {0, 1, 2} and (2 in flags or len(values) % 2 == 1 or not any(values))


def write_yolo(selection: Selection, out: Path, corners_of: Outliner | None = None) -> None:
    """With `corners_of`, a line has those corners in place of a box."""
    counts: Counter[str] = Counter()
    classes = _yolo_names(selection)
    splits = Splits(selection, selection.val_share(selection.options.val_share), selection.candidates(Account()))
    for kind, split in product(("images", "labels"), SPLITS):
        (out / kind / split).mkdir(parents=True)
    with new_folder(out, selection) as folder:
        for source in selection.with_sources(selection.for_training(selection.account)):
            split = splits.of(source.item.origin)
            stem = folder.save_image(source, f"images/{split}").stem
            lines = _label_lines(source.item, selection.classes, corners_of)
            (out / "labels" / split / f"{stem}.txt").write_text("".join(lines))
            counts[split] += 1
    if not classes:
        raise InputError(f"{selection.dataset.name} has no classes, so there is nothing to train on")
    # Trainers refuse an empty split. Moving an image into it would make the split depend on the other images.
    folders = {split: f"images/{split if counts[split] else next(iter(counts))}" for split in SPLITS}
    if len(counts) == 1:
        selection.account.notes.append(f"every image fell in one split, so data.yaml uses {folders['val']} for both")
    # With no `path`, trainers start from the file's own folder, so the set can be moved.
    description = yaml.safe_dump(folders | {"nc": len(classes)}, sort_keys=False)
    names = yaml.safe_dump(classes, default_style='"', allow_unicode=True, width=2**30)
    (out / "data.yaml").write_text(f"{description}names:\n{names}", encoding="utf-8")


def _yolo_names(selection: Selection) -> list[str]:
    names = selection.classes.spare | selection.classes.names
    if max(names, default=0) > MAX_YOLO_ID:
        raise InputError(f"YOLO needs a class for every id up to the highest, and {max(names):,} is too high. Use COCO")
    return [names.get(id_, UNUSED) for id_ in range(max(names, default=-1) + 1)]


def _label_lines(item: Item, classes: Classes, corners_of: Outliner | None) -> Iterator[str]:
    width, height = item.size
    for name, box in item.found:
        x1, y1, x2, y2 = box.coordinates
        shares = [(x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height]
        shares = (corners_of(box, item.size) / item.size).ravel().tolist() if corners_of else shares
        yield f"{classes.id_of(name)} {' '.join(f'{share:.6f}' for share in shares)}\n"
