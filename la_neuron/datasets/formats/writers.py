"""The formats that `export` writes. To add one, write its function and give it a row in `WRITERS`."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from la_neuron.datasets.formats.coco import write_coco, write_cvat
from la_neuron.datasets.formats.drawings import VIDEO_CONTAINERS, write_images, write_video
from la_neuron.datasets.formats.label_studio import write_label_studio
from la_neuron.datasets.formats.official_training import write_locateanything
from la_neuron.datasets.formats.outlines import polygon_of, rotated_box_of
from la_neuron.datasets.formats.selection import Selection
from la_neuron.datasets.formats.table import write_csv, write_parquet
from la_neuron.datasets.formats.text import write_text
from la_neuron.datasets.formats.yolo import write_yolo


class Writer(NamedTuple):
    write: Callable[[Selection, Path], None]
    suffixes: Collection[str] = ()  # of an output that is one file. They are enough to choose this format
    holds_images: bool = False  # so with any other name, it is a folder
    for_review: bool = False  # a person will correct it, so faulty answers stay in
    for_training: bool = False
    has_track_ids: bool = False
    has_masks: bool = False
    needs_masks: bool = False
    lists_copies: bool = False  # it is about files, so two with the same bytes are both in it
    adds: bool = False  # an earlier export's files stay, as someone may still be looking at them
    caches: Collection[str] = ()  # that a trainer keeps in the folder, and would not see to be out of date


_YOLO = Writer(write_yolo, holds_images=True, for_training=True, caches=["labels/*.cache"])
_OUTLINED = _YOLO._replace(has_masks=True, needs_masks=True)

WRITERS = {
    "coco": Writer(write_coco, [".json"], holds_images=True, for_training=True, has_track_ids=True, has_masks=True),
    "yolo": _YOLO,
    "yolo-seg": _OUTLINED._replace(write=partial(write_yolo, corners_of=polygon_of)),
    "yolo-obb": _OUTLINED._replace(write=partial(write_yolo, corners_of=rotated_box_of)),
    "locateanything": Writer(write_locateanything, holds_images=True, for_training=True),
    "label-studio": Writer(write_label_studio, holds_images=True, for_review=True, adds=True),
    "cvat": Writer(write_cvat, [".zip"], holds_images=True, for_review=True, has_track_ids=True, has_masks=True),
    "csv": Writer(write_csv, [".csv"], has_track_ids=True, lists_copies=True),
    "parquet": Writer(write_parquet, [".parquet"], has_track_ids=True, lists_copies=True),
    "text": Writer(write_text, [".txt"], lists_copies=True),
    "images": Writer(write_images, holds_images=True, has_track_ids=True, has_masks=True, lists_copies=True, adds=True),
    "video": Writer(write_video, VIDEO_CONTAINERS, has_track_ids=True, has_masks=True, lists_copies=True),
}
