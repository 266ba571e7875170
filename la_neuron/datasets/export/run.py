"""`export_results`, which picks the format."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from typing_extensions import Unpack

from la_neuron.core.errors import InputError, LaNeuronWarning, SettingsError
from la_neuron.core.keywords import ExportKeywords
from la_neuron.core.signatures import takes
from la_neuron.core.storage.files import same_file
from la_neuron.core.storage.locations import Location, absolute
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.validation import suggestion, validated
from la_neuron.datasets.export.coco import write_coco, write_cvat
from la_neuron.datasets.export.drawings import VIDEO_CONTAINERS, write_images, write_video
from la_neuron.datasets.export.finetune import write_locateanything
from la_neuron.datasets.export.label_studio import write_label_studio
from la_neuron.datasets.export.selection import ExportOptions, Selection
from la_neuron.datasets.export.table import write_csv, write_parquet
from la_neuron.datasets.export.text import write_text
from la_neuron.datasets.export.upload import staged
from la_neuron.datasets.export.yolo import write_yolo
from la_neuron.datasets.saved.result_folder import Results, result_locations
from la_neuron.datasets.saved.saved_run import opened_run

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


@takes(ExportOptions)
def export_results(
    results: Results,
    out: Location,
    format: str | None = None,
    *,
    on_count: Callable[[str], None] = print,
    **options: Unpack[ExportKeywords],
) -> int:
    """Writes saved results in one of the formats of docs/reference/datasets.md, and returns how many images that holds.

    `results` is a file, a folder of parts or a list of them. They and `out` may be in S3.
    Left out, `format` follows the suffix of `out`. What is left out is counted in a warning. With `track`,
    `on_count` is given a sentence for each video that counts its distinct objects.
    """
    chosen = validated(ExportOptions, options, SettingsError, "export")
    sources, target = result_locations(results), absolute(out)
    format = format or FORMATS_BY_SUFFIX.get(Path(target).suffix.lower())
    if format is None:
        raise InputError(f"the name {out} does not say which format to write. Choose from {', '.join(WRITERS)}")
    if format not in WRITERS:
        raise InputError(f"unknown format {format!r:.40}: {suggestion(str(format), list(WRITERS))}")
    if any(same_file(absolute(source).rstrip("/"), target.rstrip("/")) for source in sources):
        raise InputError(f"{out} is the result file itself. Choose another name")
    if any(same_file(absolute(file), target) for file in chosen.corrections):
        raise InputError(f"{out} holds the corrections. Choose another name")
    address = target.rstrip("/") if is_remote(target) else None
    with staged(address) if address else nullcontext(Path(target)) as path, opened_run(sources) as run:
        selection = Selection(run, chosen, for_review=format in FOR_REVIEW, address=address)
        count = WRITERS[format](selection, path)
    if chosen.track and format not in WITH_TRACK_IDS:
        selection.notes.append(f"the format {format} has no place for track ids")
    if chosen.doubtful and format in ("yolo", "coco"):
        selection.notes.append("these images keep their faulty answers. Have them corrected before you train on them")
    for note in (*selection.report(), *selection.notes):
        warnings.warn(note, LaNeuronWarning, stacklevel=2)
    for sentence in selection.counts:
        on_count(sentence)
    return count
