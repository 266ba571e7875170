"""`export_results`: it corrects and filters a run's lines, and hands them to the format's writer."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from la_neuron.core.errors import InputError, LaNeuronWarning, SettingsError
from la_neuron.core.keywords import ExportKeywords
from la_neuron.core.results.boxes import Detection
from la_neuron.core.signatures import takes
from la_neuron.core.storage.files import same_file
from la_neuron.core.storage.locations import Location, absolute
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.validation import listed, suggestion, validated
from la_neuron.datasets.export.corrections import Corrections
from la_neuron.datasets.export.thresholds import read_thresholds
from la_neuron.datasets.export.tracking import tracked
from la_neuron.datasets.export.upload import staged
from la_neuron.datasets.formats.selection import ExportOptions, Selection
from la_neuron.datasets.formats.writers import WRITERS
from la_neuron.datasets.saved.doubt import most_doubtful
from la_neuron.datasets.saved.result_file import Line, Origin, part_number
from la_neuron.datasets.saved.result_folder import Results, result_locations
from la_neuron.datasets.saved.saved_run import SavedRun, class_name, image_key, opened_run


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
    suffix = Path(target).suffix.lower()
    format = format or next((name for name, writer in WRITERS.items() if suffix in writer.suffixes), None)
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
        selection = _FilteredSelection(run, chosen, WRITERS[format].for_review, address)
        count = WRITERS[format].write(selection, path)
    if chosen.track and not WRITERS[format].has_track_ids:
        selection.notes.append(f"the format {format} has no place for track ids")
    if chosen.doubtful and WRITERS[format].for_training:
        selection.notes.append("these images keep their faulty answers. Have them corrected before you train on them")
    for note in (*selection.report(), *selection.notes):
        warnings.warn(note, LaNeuronWarning, stacklevel=2)
    for sentence in selection.counts:
        on_count(sentence)
    return count


class _FilteredSelection(Selection):
    def __init__(self, run: SavedRun, options: ExportOptions, for_review: bool, address: str | None) -> None:
        self._corrections = Corrections(options.corrections, run)
        super().__init__(run, options, for_review, address, self._corrections.new_classes)
        self.is_ascii &= self._corrections.is_ascii
        self.notes += self._corrections.notes
        if run.has_regions:
            self.notes.append("the run searched only a region, so objects outside it are in the images but have no box")
        self.counts: list[str] = []  # of tracked objects, in words
        self._thresholds = {} if options.thresholds is None else self._read_thresholds(options.thresholds)

    def _read_thresholds(self, given: str | Path | dict[str, Any]) -> dict[str, float]:
        thresholds = read_thresholds(given, self.run.class_ids())
        if lacking := [name for name in self.run.class_ids() if name not in thresholds]:
            self.notes.append(f"there is no threshold for {listed(lacking)}, so no threshold applies to those boxes")
        return thresholds

    def lines(self) -> Iterator[Line]:
        lines = self._filtered()
        lines = tracked(lines, self.counts.append) if self.options.track else lines
        if self.options.only_corrected:
            return (line for line in lines if line.origin in self._corrections)
        return self._doubtful(lines, self.options.doubtful) if self.options.doubtful else lines

    def _filtered(self) -> Iterator[Line]:
        keep = self.options
        for line in self.run.lines(self.left_out):
            origin, result = line.origin, line.result
            if result is None:
                yield line
            elif origin in self._corrections:
                yield Line(origin, self._corrections.corrected(origin, result))
            else:
                kept = replace(result, detections=tuple(each for each in result if self._is_sure(origin, each)))
                kept = kept.filter(keep.min_confidence, None, keep.drop_whole_image, keep.dedupe_iou)
                if not keep.picks_images:  # or it would count other images' boxes
                    self.left_out["boxes that the filters drop"] += len(result) - len(kept)
                yield Line(origin, kept)

    def _is_sure(self, origin: Origin, each: Detection) -> bool:
        return each.confidence is None or each.confidence >= self._thresholds.get(class_name(origin, each), 0)

    def _doubtful(self, lines: Iterable[Line], count: int) -> Iterator[Line]:
        """Ranked before any filter, as the boxes that it drops are the doubtful ones. A file's parts stay together."""
        unreviewed = (line for line in self.run.lines() if line.origin not in self._corrections)
        origins = [origin for origin, _ in most_doubtful(unreviewed, count)]
        if not origins:
            raise InputError(f"{self.run.name} has no image left to review: each is corrected already, or failed")
        keys = set(map(image_key, origins))
        ranks = {origin.path: -rank for rank, origin in enumerate(reversed(origins))}
        picked = [line for line in lines if image_key(line.origin) in keys]
        return iter(sorted(picked, key=lambda line: (ranks[line.origin.path], part_number(line.origin.place))))
