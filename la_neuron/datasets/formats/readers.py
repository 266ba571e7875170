"""Reads ground truth from a file, a zip or a folder. To add a format, give its function a row in `READERS`."""

import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from la_neuron.core.errors import InputError, LaNeuronError
from la_neuron.core.queries.class_files import class_names
from la_neuron.core.storage.files import failing_as
from la_neuron.core.storage.locations import Location, absolute, first_line, is_file, local_copy, part_suffix, safe_path
from la_neuron.core.storage.s3 import is_remote, names_under
from la_neuron.core.storage.text import json_lines, text_lines
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.coco import coco_truth, is_coco, read_json
from la_neuron.datasets.formats.label_studio import is_label_studio, label_studio_truth
from la_neuron.datasets.formats.labelling_tools import cvat_truth, labelme_truth, voc_truth
from la_neuron.datasets.formats.official_evaluation import OFFICIAL_KEY, is_official, official_truth
from la_neuron.datasets.formats.pairing import EXPORTED, SPLIT
from la_neuron.datasets.formats.truth import NO_LABEL, SOURCES, TrueImage, TruthSet
from la_neuron.datasets.formats.yolo import FOLDERS_ABOVE, YAML, class_file, description_in, files_under, yolo_truth
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES

MAX_UNZIPPED_GIB = 8  # without the images
NO_FILE = "_"  # stands for the annotation file of a set that is many files
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, StopIteration, SyntaxError)
OTHER_COCO_TASKS = re.compile(r"(captions|image_info|labels|panoptic|person_keypoints|stuff)_.*\.json")


class Reader(NamedTuple):
    suffix: str  # .json or .xml, which says how the file is parsed
    recognises: Callable[[Any], bool]  # given the parsed file
    read: Callable[[Any, str, bool], TruthSet]  # given that, the file's name, and whether masks are wanted
    is_per_image: bool = False  # then a folder of such files is one set


# The first that recognises a file reads it. YOLO and the official JSON Lines are no single document: see `read_truth`.
READERS = {
    "COCO": Reader(".json", is_coco, coco_truth),
    "labelme": Reader(".json", lambda data: isinstance(data, dict) and "shapes" in data, labelme_truth, True),
    "Label Studio's JSON": Reader(".json", is_label_studio, label_studio_truth),
    "CVAT's XML": Reader(".xml", lambda root: root.tag == "annotations", cvat_truth),
    "Pascal VOC": Reader(".xml", lambda root: root.tag == "annotation", voc_truth, True),
}
KNOWN = f"{', '.join(READERS)}, YOLO or the official JSON Lines"


def read_truth(location: Location, class_ids: Mapping[str, int] | None = None, with_masks: bool = False) -> TruthSet:
    """`class_ids` name the classes of a YOLO set that has no file of names. Masks are most of a set's memory."""
    where, name = absolute(location), str(location)
    names = {id_: label for label, id_ in (class_ids or {}).items()}
    suffix = Path(where).suffix.lower()
    if is_remote(where) and (suffix in YAML or (not is_file(where) and any(names_under(where.rstrip("/"))))):
        raise InputError(f"{name} is a set of many files, which is not read from S3. Download the whole folder first")
    with failing_as(f"read {name}"):
        if Path(where).is_dir():
            truth = _of_folder(Path(where), name, names, with_masks)
        else:
            with local_copy(where, InputError) as copy:
                if suffix == ".zip":
                    truth = _of_zip(copy, name, names, with_masks)
                elif suffix in YAML:
                    truth = _whole({copy: yolo_truth(copy, names, with_masks)})
                elif is_official(location):
                    truth = _whole({Path(where): official_truth(location, with_masks)})
                else:
                    truth = _whole({Path(where): _of_file(copy, name, with_masks)[0]})
        _add_contents(truth, [Path(where), *Path(where).parents[:FOLDERS_ABOVE]])
    truth.name = name
    truth.note_left_out()
    if not truth.images:
        advice = f": {'. '.join(truth.notes)}" if truth.notes else f", nor anything in a known format: {KNOWN}"
        raise InputError(f"{name} has no labelled image{advice}")
    crowds = [box.is_crowd for image in truth.images for box in image.boxes]
    if 2 * sum(crowds) > len(crowds):
        message = f"{sum(crowds):,} of the {len(crowds):,} boxes in {name} are marked as crowds or as difficult"
        truth.notes.append(f"{message}, so they are not taken for objects")
    return truth


def _of_file(path: Path, name: str, with_masks: bool) -> tuple[TruthSet, bool]:
    """With whether it is one image's file. The set is empty if the file is in none of the formats."""
    suffix = Path(name).suffix.lower()
    if not (readers := [each for each in READERS.values() if each.suffix == suffix]):
        return TruthSet(), False
    try:
        data = ElementTree.parse(path).getroot() if suffix == ".xml" else read_json(path, name, with_masks)
        reader = next((each for each in readers if each.recognises(data)), None)
        if reader is None:
            return TruthSet(), False
        return reader.read(data, absolute(name) if reader.is_per_image else name, with_masks), reader.is_per_image
    except LaNeuronError:
        raise
    except DAMAGE as cause:
        reason = f"a record lacks {cause}" if isinstance(cause, KeyError) else str(cause) or "a task names no image"
        raise InputError(f"cannot read the annotations in {name}: {reason:.200}") from None


def _of_zip(path: Path, name: str, names: Mapping[int, str], with_masks: bool) -> TruthSet:
    with tempfile.TemporaryDirectory(prefix="la-neuron-") as temporary:
        folder = Path(temporary, *["unzipped"] * (FOLDERS_ABOVE + 1))  # so that nothing above it is a stranger's
        try:
            archive = zipfile.ZipFile(path)  # left open, as pairing may read its images
            members = [each for each in archive.infolist() if not each.filename.lower().endswith(MEDIA_SUFFIXES)]
            if sum(each.file_size for each in members) > MAX_UNZIPPED_GIB * 2**30:
                raise InputError(f"{name} holds over {MAX_UNZIPPED_GIB} GiB besides its images. Unzip it first")
            folder.mkdir(parents=True)
            archive.extractall(folder, members)
            images = {
                folder / safe_path(each): each for each in archive.namelist() if each.lower().endswith(MEDIA_SUFFIXES)
            }
            for empty in images:
                empty.parent.mkdir(parents=True, exist_ok=True)
                empty.touch()  # in a YOLO set, an image with no label file is truth too
            truth = _of_folder(folder, str(folder), names, with_masks)
        except (zipfile.BadZipFile, RuntimeError) as cause:
            raise InputError(f"cannot unzip {name}: {cause}") from None
        except InputError as cause:
            raise InputError(str(cause).replace(str(folder), name)) from None
        _add_contents(truth, [folder, *folder.iterdir()])
    for each in truth.images:
        each.name, each.folder = each.name.removeprefix(f"{folder}/"), each.folder.removeprefix(str(folder))
        each.file = zipfile.Path(archive, images[each.file]) if each.file in images else None
    for texts in (truth.notes, *truth.left_out.values()):
        texts[:] = [text.replace(str(folder), name) for text in texts]
    return truth


def _of_folder(folder: Path, name: str, names: Mapping[int, str], with_masks: bool) -> TruthSet:
    while len(inside := [*folder.glob("[!._]*"), *folder.glob("_*.*")]) == 1 and inside[0].is_dir():
        folder, name = inside[0], f"{name}/{inside[0].name}"  # as zips wrap their contents
    files = files_under(folder)
    if any(each.parts[-2:] == ("gt", "gt.txt") for each in files):
        raise InputError(f"{name} is in the MOT format, which is not read. Export it as 'CVAT for images' or COCO")
    if description_in(folder) and (truth := yolo_truth(folder, names, with_masks)).images:
        return _whole({folder / NO_FILE: truth})
    has_instances = any(each.name.startswith("instances_") for each in files)
    passed_over = [each for each in files if has_instances and OTHER_COCO_TASKS.fullmatch(each.name)]
    parts: dict[Path, TruthSet] = {}
    for file in (each for each in files if each.suffix.lower() in (".json", ".xml") and each not in passed_over):
        part, is_per_image = _of_file(file, f"{name}/{file.relative_to(folder)}", with_masks)
        if is_per_image:
            parts.setdefault(folder / NO_FILE, TruthSet()).images += part.images
        elif part.images or any(part.left_out.values()):
            parts[file] = part
    if per_image := parts.get(folder / NO_FILE):
        per_image.images += _emptied(files, per_image)
    if parts:
        is_needed = any(each.judged is None for part in parts.values() if not part.classes for each in part.images)
        truth = _whole(parts, class_file(files) if is_needed else None)
        if passed_over:
            truth.notes.append(
                f"{name} has COCO's other tasks, which are not read: {listed(each.name for each in passed_over)}"
            )
        return truth
    truth = yolo_truth(folder, names, with_masks)
    official = (each for each in folder.glob("*.jsonl") if OFFICIAL_KEY.search(first_line(each)))
    if not truth.images and (first := next(official, None)):
        raise InputError(f"{name} is a folder. For the official JSON Lines, give the file, such as {first.name}")
    return _whole({folder / NO_FILE: truth})


def _emptied(files: list[Path], voc: TruthSet) -> Iterator[TrueImage]:
    """CVAT lists an image with no objects in VOC's sets, but writes it no file. A set with no files is unlabelled."""
    labelled, emptied = {image.name for image in voc.images}, dict[str, None]()
    for file in (each for each in files if each.parts[-3:-1] == ("ImageSets", "Main") and "_" not in each.stem):
        names = [
            f"{file.parents[2]}/Annotations/{each.strip()}.xml" for each in text_lines(file, str(file)) if each.strip()
        ]
        if not labelled.isdisjoint(names):
            emptied |= dict.fromkeys(each for each in names if each not in labelled)
    return (TrueImage(name, []) for name in emptied)


def _whole(parts: dict[Path, TruthSet], list_of_classes: Path | None = None) -> TruthSet:
    """Joins what each file gave. `list_of_classes` serves those that have none."""
    names, notes = class_names(list_of_classes) if list_of_classes else ({}, [])
    whole, earlier = TruthSet(notes=notes), dict[object, TrueImage]()
    for file, part in parts.items():
        _locate(part, file)
        classes = part.classes or list(names.values())
        boxed = (box.label for image in part.images if image.judged is None for box in image.boxes)
        usual, shared = frozenset(classes or [*boxed, *part.predicted]), dict[frozenset[str], frozenset[str]]()
        for image in part.images:
            image.judged = usual if image.judged is None else image.judged
            if not image.judged.issuperset(labels := [box.label for box in image.boxes]):
                image.judged = shared.setdefault(judged := image.judged.union(labels), judged)
            first = earlier.setdefault((image.folder, image.name, image.size, image.is_relative), image)
            if not all(map(str.strip, labels)):
                whole.left_out[NO_LABEL].append(image.name)
            elif first is not image and first.judged and first.judged.isdisjoint(image.judged):  # a file for each class
                first.boxes += image.boxes
                first.judged = shared.setdefault(judged := first.judged | image.judged, judged)
            else:
                whole.images.append(image)
        whole.notes += part.notes
        whole.classes = list(dict.fromkeys((whole.classes or []) + classes)) or None
        for reason, left_out in part.left_out.items():
            whole.left_out[reason] += left_out
    return whole


def _locate(part: TruthSet, file: Path) -> None:
    """Gives each image the folder and split of its annotations, and its own file where tools put it."""

    @cache
    def images_in(folder: Path) -> dict[str, Path | None]:
        """By name, and by stem where that is clear."""
        found: dict[str, Path | None] = {}
        with suppress(OSError, ValueError):
            for each in (each for each in folder.iterdir() if each.suffix.lower() in MEDIA_SUFFIXES and each.is_file()):
                found |= {each.name: each, each.stem: None if each.stem in found else each}
        return found

    @cache
    def folders_for(named: Path, subset: str) -> list[Path]:
        root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
        if named.is_absolute():  # as the name of one image's own annotation file is
            beside = (re.sub("(?i)(.*/)annotations/", rf"\1{each}/", f"{named}/") for each in ("JPEGImages", "images"))
            return [named, *map(Path, beside)]
        return [root / each / named for each in (f"images/{subset}", subset, "", "images")]

    split = next(filter(SPLIT.fullmatch, re.split(r"[\W_]", file.stem)), "")
    for image in part.images:
        name, subset = Path(image.name.replace("\\", "/")), image.folder or file.stem.removeprefix("instances_")
        image.folder = f"{file.parent}/{image.folder or split}"
        key = name.name if name.suffix.lower() not in (".json", ".xml") else name.stem
        image.file = next(filter(None, (images_in(each).get(key) for each in folders_for(name.parent, subset))), None)


def _add_contents(truth: TruthSet, folders: list[Path]) -> None:
    """In or beside one of our exports, its map tells the bytes that each image was made from."""
    ours = [image for image in truth.images if image.content is None and EXPORTED.fullmatch(image.name)]
    if ours and (file := next((each / SOURCES for each in folders if (each / SOURCES).is_file()), None)):
        records = (record for _, record in json_lines(text_lines(file, str(file)), str(file)))
        contents = {Path(each["file"]).stem: (each["sha256"], part_suffix(each)) for each in records if _is_ours(each)}
        for image in ours:
            image.content = contents.get(Path(image.name).stem)


def _is_ours(record: dict[str, object]) -> bool:
    is_placed = all(isinstance(record.get(key, 0), int) for key in ("page", "frame"))
    return is_placed and all(isinstance(record.get(key), str) for key in ("file", "sha256"))
