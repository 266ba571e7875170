"""YOLO sets: a text file of boxes for each image, and the classes' names in another file."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.queries.class_files import read_class_file
from la_neuron.core.results.result import Result
from la_neuron.core.storage.locations import first_line
from la_neuron.core.storage.text import WRAPPING, decode_text, text_lines
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.selection import Selection, new_folder, split_of
from la_neuron.datasets.formats.truth import TrueBox, TrueImage, TruthSet, bounds
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES, list_files

YAML = (".yaml", ".yml")
CLASS_FILES = ("data.yaml", "dataset.yaml", "data.yml", "*.names", "classes.txt")
NOT_BOXES = re.compile(r"classes|labels|readme.*", re.IGNORECASE)
LISTS_OF_IMAGES = ("train", "val", "valid", "test")  # unless an image is called that
FOLDERS_ABOVE = 2  # labels/val is that far below data.yaml
LARGEST_SHARE = 2  # a box may jut out of its image, but one in pixels is far larger

SPLITS = ("train", "val")
UNUSED = "unused"  # names an id between two classes' ids, as YOLO allows no gap
MAX_YOLO_ID = 100_000


def yolo_truth(path: Path, fallback_names: Mapping[int, str]) -> TruthSet:
    """`path` is the set's data.yaml, or a folder of the set. With no file of names, the ids mean `fallback_names`."""
    folder = path if path.is_dir() else path.parent
    class_file = _class_file(folder) if path.is_dir() else path
    names = fallback_names
    if class_file:
        names = {at if each.id is None else each.id: each.name for at, each in enumerate(read_class_file(class_file))}
    described = {}
    if class_file and class_file.suffix in YAML:
        described = yaml.load(WRAPPING.sub("", decode_text(class_file.read_bytes())), yaml.BaseLoader)
        described = described if isinstance(described, dict) else {}
    root = class_file.parent if class_file else folder
    files = {
        image: _label_file(image)
        for image in _listed_images(root, described)
        if root == folder or image.is_relative_to(folder) or _label_file(image).is_relative_to(folder)
    }
    truth = TruthSet(classes=list(names.values()))
    if not files:  # with no list of the set's images, they may be labelled only in part
        images = _images_beside(label_files := _label_files(folder))
        files = {images.pop(each, each): each for each in label_files}
        truth.unread["images with no label file, which are left out"] = len(images)
    for image, file in files.items():
        boxes = list(_boxes(file, names, "kpt_shape" in described)) if file.exists() else []
        truth.unread["images with no label file, which YOLO takes to hold nothing"] += not file.exists()
        truth.images.append(TrueImage(str(image), boxes, is_relative=True))
    if not class_file and truth.images and names:
        message = f"{path.name} names no classes, so its ids are taken for the run's: {listed(names.values())}"
        warnings.warn(
            f"{message}. If they are not, add a classes.txt with a name on each line", LaNeuronWarning, stacklevel=2
        )
    return truth


def _class_file(folder: Path) -> Path | None:
    folders = [folder, folder / "labels", *folder.parents[:FOLDERS_ABOVE]]
    return next((file for each in folders for name in CLASS_FILES for file in sorted(each.glob(name))), None)


def _listed_images(folder: Path, described: dict[str, object]) -> Iterator[Path]:
    """Those that are there, of the splits that data.yaml names. Roboflow's paths start with a needless `../`."""
    for split in (described.get(key) for key in ("train", "val", "test")):
        for entry in map(str, filter(None, split if isinstance(split, list) else [split])):
            places = (
                folder / str(described.get("path", "")) / entry,
                folder / entry.removeprefix("../"),
                folder / entry,
            )
            if place := next(filter(Path.exists, places), None):
                yield from filter(Path.exists, sorted(Path(each.path) for each in list_files(str(place))))


def _label_file(image: Path) -> Path:
    return Path("/labels/".join(str(image).rsplit("/images/", 1))).with_suffix(".txt")


def _label_files(folder: Path) -> list[Path]:
    for root in (folder / "labels", _label_file(folder / "any").parent, folder):
        files = [each for each in root.rglob("[!.]*.txt") if _holds_boxes(each)]
        if files:
            return sorted(files)
    return []


def _holds_boxes(file: Path) -> bool:
    if file.stem.lower() in LISTS_OF_IMAGES:
        return bool(re.match(r"\d+\s+[\d.]+\s", first_line(file)))
    return not NOT_BOXES.fullmatch(file.stem)


def _images_beside(label_files: list[Path]) -> dict[Path, Path]:
    """By the label file that each would have."""
    folders = {each.parent for each in label_files}
    folders |= {Path("/images/".join(f"{each}/".rsplit("/labels/", 1))) for each in folders}
    images = (each for folder in folders for each in folder.glob("[!.]*") if each.suffix.lower() in MEDIA_SUFFIXES)
    labelled = set(label_files)
    return {own if (own := each.with_suffix(".txt")) in labelled else _label_file(each): each for each in images}


def _boxes(file: Path, names: Mapping[int, str], has_keypoints: bool) -> Iterator[TrueBox]:
    for number, line in enumerate(text_lines(file, str(file)), 1):
        if not (words := WRAPPING.sub("", line).split()) or line.startswith("#"):
            continue
        where = f"line {number} of {file}"
        try:
            class_id, *values = map(float, words)
            if len(values) in (4, 5) or has_keypoints:  # a fifth is a confidence
                x, y, width, height = values[:4]
                values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            x1, y1, x2, y2 = bounds(values)
        except ValueError:
            raise InputError(f"{where} should be a class id and then a box or a polygon, not {line!r:.60}") from None
        if max(x2, y2) > LARGEST_SHARE:
            raise InputError(f"{where} seems to be in pixels. YOLO's numbers are shares of the image, from 0 to 1")
        if not class_id.is_integer() or int(class_id) not in names:
            known = f"The classes have the ids {min(names)} to {max(names)}" if names else "Give the set's data.yaml"
            raise InputError(f"{where} has the class id {words[0]:.20}, which has no name. {known}")
        yield TrueBox(names[int(class_id)], (x1, y1, x2, y2))


def write_yolo(selection: Selection, out: Path) -> int:
    counts: Counter[str] = Counter()
    classes = _yolo_names(selection)
    with new_folder(out, selection) as folder:
        for split in SPLITS:
            for kind in ("images", "labels"):
                (folder.path / kind / split).mkdir(parents=True)
        for source in selection.with_sources(selection.for_training()):
            split = split_of(source.origin, selection.options.val_share)
            stem = folder.save_image(source, f"images/{split}").stem
            (folder.path / "labels" / split / f"{stem}.txt").write_text(_label_lines(source.result))
            counts[split] += 1
        selection.refuse_empty(counts.total())
        if not classes:
            raise InputError(f"{selection.run.name} has no classes, so there is nothing to train on")
        # Trainers refuse an empty split. Moving an image into it would make the split depend on the other images.
        folders = {split: f"images/{split if counts[split] else next(iter(counts))}" for split in SPLITS}
        if len(counts) == 1:
            selection.notes.append(f"every image fell in one split, so data.yaml uses {folders['val']} for both")
        # With no `path`, trainers start from the file's own folder, so the set can be moved.
        description = yaml.safe_dump(folders | {"nc": len(classes)}, sort_keys=False)
        names = yaml.safe_dump(classes, default_style='"', allow_unicode=True, width=2**30)
        (folder.path / "data.yaml").write_text(f"{description}names:\n{names}", encoding="utf-8")
    return counts.total()


def _yolo_names(selection: Selection) -> list[str]:
    names = selection.run.spare_categories | {id_: name for name, id_ in selection.class_ids.items()}
    if max(names, default=0) > MAX_YOLO_ID:
        raise InputError(f"YOLO needs a class for every id up to the highest, and {max(names):,} is too high. Use COCO")
    return [names.get(id_, UNUSED) for id_ in range(max(names, default=-1) + 1)]


def _label_lines(result: Result) -> str:
    width, height = result.image_size
    return "".join(
        f"{class_id} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
        f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
        for class_id, (x1, y1, x2, y2) in zip(result.class_id, result.xyxy, strict=True)
    )
