"""The formats that `export` writes. To add one, write its function and give it a row in `WRITERS`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from la_neuron.datasets.formats.coco import write_coco, write_cvat
from la_neuron.datasets.formats.drawings import VIDEO_CONTAINERS, write_images, write_video
from la_neuron.datasets.formats.labelling_tools import write_label_studio
from la_neuron.datasets.formats.official_training import write_locateanything
from la_neuron.datasets.formats.selection import Selection
from la_neuron.datasets.formats.table import write_csv, write_parquet
from la_neuron.datasets.formats.text import write_text
from la_neuron.datasets.formats.yolo import write_yolo


class Writer(NamedTuple):
    write: Callable[[Selection, Path], int]  # it returns how many images it wrote
    suffixes: Collection[str] = ()  # of an output whose name is enough to choose this format
    for_review: bool = False  # a person will correct it, so faulty answers stay in
    has_track_ids: bool = False
    for_training: bool = False  # doubtful images stay in as they are, so the user is warned


WRITERS = {
    "coco": Writer(write_coco, [".json"], has_track_ids=True, for_training=True),
    "yolo": Writer(write_yolo, for_training=True),
    "locateanything": Writer(write_locateanything),
    "label-studio": Writer(write_label_studio, for_review=True),
    "cvat": Writer(write_cvat, [".zip"], for_review=True, has_track_ids=True),
    "csv": Writer(write_csv, [".csv"], has_track_ids=True),
    "parquet": Writer(write_parquet, [".parquet"], has_track_ids=True),
    "text": Writer(write_text, [".txt"]),
    "images": Writer(write_images, has_track_ids=True),
    "video": Writer(write_video, VIDEO_CONTAINERS, has_track_ids=True),
}
