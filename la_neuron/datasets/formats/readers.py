"""Reads ground truth from a file, a zip or a folder. To add a format, give its function a row in `READERS`."""

import tempfile
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from la_neuron.core.errors import InputError, LaNeuronError, LaNeuronWarning
from la_neuron.core.storage.files import failing_as
from la_neuron.core.storage.locations import Location, absolute, first_line, is_file, local_copy, part_suffix, safe_path
from la_neuron.core.storage.s3 import is_remote, names_under
from la_neuron.core.storage.text import json_lines, text_lines
from la_neuron.datasets.formats.coco import coco_truth, is_coco, read_json
from la_neuron.datasets.formats.labelling_tools import (
    cvat_truth,
    is_label_studio,
    label_studio_truth,
    labelme_truth,
    voc_truth,
)
from la_neuron.datasets.formats.official_evaluation import OFFICIAL_KEY, is_official, official_truth
from la_neuron.datasets.formats.truth import TruthSet
from la_neuron.datasets.formats.yolo import FOLDERS_ABOVE, YAML, yolo_truth
from la_neuron.datasets.saved.saved_run import SOURCES
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES

MAX_UNZIPPED_GIB = 8  # without the images


class Reader(NamedTuple):
    suffix: str  # .json or .xml, which says how the file is parsed
    recognises: Callable[[Any], bool]  # given the parsed file
    read: Callable[[Any, str], TruthSet]  # given that, and the file's name


# The first that recognises a file reads it. YOLO and the official JSON Lines are no single document: see `read_truth`.
READERS = {
    "COCO": Reader(".json", is_coco, coco_truth),
    "labelme": Reader(".json", lambda data: isinstance(data, dict) and "shapes" in data, labelme_truth),
    "Label Studio's JSON": Reader(".json", is_label_studio, label_studio_truth),
    "CVAT's XML": Reader(".xml", lambda root: root.tag == "annotations", cvat_truth),
    "Pascal VOC": Reader(".xml", lambda root: root.tag == "annotation", voc_truth),
}
KNOWN = f"{', '.join(READERS)}, YOLO or the official JSON Lines"


def read_truth(location: Location, class_ids: Mapping[str, int] | None = None) -> TruthSet:
    """`class_ids` name the classes of a YOLO set that has no file of names."""
    where, name = absolute(location), str(location)
    names = {id_: label for label, id_ in (class_ids or {}).items()}
    suffix = Path(where).suffix.lower()
    if is_remote(where) and (suffix in YAML or (not is_file(where) and any(names_under(where.rstrip("/"))))):
        raise InputError(f"{name} is a set of many files, which is not read from S3. Download the whole folder first")
    with failing_as(f"read {name}"):
        if Path(where).is_dir():
            truth = _of_folder(Path(where), name, names)
        else:
            with local_copy(where, InputError) as copy:
                if suffix == ".zip":
                    truth = _of_zip(copy, name, names)
                elif suffix in YAML:
                    truth = yolo_truth(copy, names)
                else:
                    truth = official_truth(location) if is_official(location) else _of_file(copy, name) or TruthSet()
        _add_contents(truth, [Path(where), *Path(where).parents[:FOLDERS_ABOVE]])
    unread = [f"{kind}: {count:,}" for kind, count in (+truth.unread).items()]
    if not truth.images:
        advice = f"only {unread[0]}" if unread else f"nor anything in a known format: {KNOWN}"
        raise InputError(f"{name} has no labelled image, {advice}")
    for each in unread:
        warnings.warn(f"{name} has {each}", LaNeuronWarning, stacklevel=2)
    truth.name = name
    return truth


def _of_file(path: Path, name: str) -> TruthSet | None:
    """None if it is none of the formats."""
    suffix = Path(name).suffix.lower()
    if not (readers := [each for each in READERS.values() if each.suffix == suffix]):
        return None
    try:
        data = ElementTree.parse(path).getroot() if suffix == ".xml" else read_json(path, name)
        reader = next((each for each in readers if each.recognises(data)), None)
        return reader.read(data, name) if reader else None
    except LaNeuronError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, StopIteration, ElementTree.ParseError) as cause:
        reason = f"a record lacks {cause}" if isinstance(cause, KeyError) else str(cause) or "a task names no image"
        raise InputError(f"cannot read the annotations in {name}: {reason:.200}") from None


def _of_zip(path: Path, name: str, names: Mapping[int, str]) -> TruthSet:
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix="la-neuron-") as temporary:
            members = [each for each in archive.infolist() if not each.filename.lower().endswith(MEDIA_SUFFIXES)]
            if sum(each.file_size for each in members) > MAX_UNZIPPED_GIB * 2**30:
                raise InputError(f"{name} holds over {MAX_UNZIPPED_GIB} GiB besides its images. Unzip it first")
            folder = Path(temporary, *["unzipped"] * (FOLDERS_ABOVE + 1))  # so that nothing above it is a stranger's
            archive.extractall(folder, members)
            for image in (each for each in archive.namelist() if each.lower().endswith(MEDIA_SUFFIXES)):
                (empty := folder / safe_path(image)).parent.mkdir(parents=True, exist_ok=True)
                empty.touch()  # in a YOLO set, an image with no label file is truth too
            truth = _of_folder(folder, name, names)
            for each in truth.images:
                each.name = each.name.removeprefix(f"{folder}/")
            _add_contents(truth, [folder, *folder.iterdir()])
            return truth
    except (zipfile.BadZipFile, RuntimeError) as cause:
        raise InputError(f"cannot unzip {name}: {cause}") from None


def _of_folder(folder: Path, name: str, names: Mapping[int, str]) -> TruthSet:
    while len(inside := [*folder.glob("[!._]*"), *folder.glob("_*.json")]) == 1 and inside[0].is_dir():
        folder = inside[0]  # as zips wrap their contents
    files = [] if (folder / "data.yaml").exists() else [*folder.rglob("[!.]*.json"), *folder.rglob("[!.]*.xml")]
    files = [each for each in files if each.name.startswith("instances_")] or files  # not COCO's captions
    whole = TruthSet()
    for file in sorted(files):
        if part := _of_file(file, f"{name}/{file.relative_to(folder)}"):
            whole.images += part.images
            whole.unread += part.unread
            whole.classes = list(dict.fromkeys((whole.classes or []) + (part.classes or []))) or None
    if whole.images or whole.unread:
        return whole
    whole = yolo_truth(folder, names)
    if not whole.images and (
        official := [each for each in folder.glob("*.jsonl") if OFFICIAL_KEY.search(first_line(each))]
    ):
        raise InputError(f"{name} is a folder. For the official JSON Lines, give the file, such as {official[0].name}")
    return whole


def _add_contents(truth: TruthSet, folders: list[Path]) -> None:
    """In or beside one of our exports, its map tells the bytes that each image was made from."""
    if file := next((each / SOURCES for each in folders if (each / SOURCES).is_file()), None):
        records = (record for _, record in json_lines(text_lines(file, str(file)), str(file)))
        contents = {Path(each["file"]).stem: (each["sha256"], part_suffix(each)) for each in records if _is_ours(each)}
        for image in truth.images:
            image.content = image.content or contents.get(Path(image.name).stem)


def _is_ours(record: dict[str, object]) -> bool:
    is_placed = all(isinstance(record.get(key, 0), int) for key in ("page", "frame"))
    return is_placed and all(isinstance(record.get(key), str) for key in ("file", "sha256"))
