"""The table of export formats."""

from la_neuron.datasets.formats.coco import write_coco, write_cvat
from la_neuron.datasets.formats.drawings import VIDEO_CONTAINERS, write_images, write_video
from la_neuron.datasets.formats.labelling_tools import write_label_studio
from la_neuron.datasets.formats.official_training import write_locateanything
from la_neuron.datasets.formats.table import write_csv, write_parquet
from la_neuron.datasets.formats.text import write_text
from la_neuron.datasets.formats.yolo import write_yolo

WRITERS = {
    "coco": write_coco,
    "yolo": write_yolo,
    "locateanything": write_locateanything,
    "label-studio": write_label_studio,
    "cvat": write_cvat,
    "csv": write_csv,
    "parquet": write_parquet,
    "text": write_text,
    "images": write_images,
    "video": write_video,
}
FOR_REVIEW = ("label-studio", "cvat")
WITH_TRACK_IDS = ("coco", "cvat", "csv", "parquet", "images", "video")
FORMATS_BY_SUFFIX = {".json": "coco", ".zip": "cvat", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}
FORMATS_BY_SUFFIX |= dict.fromkeys(VIDEO_CONTAINERS, "video")
