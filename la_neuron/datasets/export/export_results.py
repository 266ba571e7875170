"""`export_results`: it corrects, filters and picks a data set's images, and hands them to the format's writer."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from la_neuron.core.errors import InputError, SettingsError
from la_neuron.core.keywords import ExportKeywords
from la_neuron.core.queries.tasks import parse_query
from la_neuron.core.results.boxes import UNMATCHED_LABEL
from la_neuron.core.results.result import Result
from la_neuron.core.signatures import takes
from la_neuron.core.storage.files import same_file
from la_neuron.core.storage.locations import Location, absolute
from la_neuron.core.storage.publishing import Draft, memory_of, publishing
from la_neuron.core.validation import listed, suggestion, validated
from la_neuron.datasets.export.classes import ChosenClasses, export_classes, runs_ids
from la_neuron.datasets.export.corrections import add_corrections
from la_neuron.datasets.export.masking import Masking
from la_neuron.datasets.export.thresholds import read_thresholds
from la_neuron.datasets.export.tracking import tracked
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.selection import ExportOptions, PointRule, Selection
from la_neuron.datasets.formats.truth import loose
from la_neuron.datasets.formats.writers import WRITERS, Writer
from la_neuron.datasets.formats.yolo import YAML
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.dataset import Dataset, open_dataset
from la_neuron.datasets.saved.doubt import most_doubtful
from la_neuron.datasets.saved.items import Item, image_id
from la_neuron.datasets.saved.result_file import part_number
from la_neuron.datasets.saved.result_folder import Results, result_locations


@takes(ExportOptions)
def export_results(
    results: Results,
    out: Location,
    format: str | None = None,
    *,
    on_count: Callable[[str], None] = print,
    on_account: Callable[[Account], None] | None = None,
    **options: Unpack[ExportKeywords],
) -> int:
    """Writes saved results in one of the formats of docs/reference/datasets.md, and returns how many images that holds.

    `results` is a file, a folder of parts or a list of them. They and `out` may be in S3. Left out, `format` follows
    the suffix of `out`. `on_account` is told what went in, and by default warns of what was left out. With `track`,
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
    writer = WRITERS[format]
    if "mask_model" in options and not (chosen.uses_sam or writer.needs_masks):
        raise SettingsError("--mask-model needs --masks or --tighten")
    chosen = chosen.model_copy(update={"masks": writer.needs_masks or (chosen.masks and writer.has_masks)})
    is_folder = writer.holds_images and suffix not in writer.suffixes
    with (
        open_dataset(sources, chosen.images, chosen.partial, looks=not chosen.keep_missing) as dataset,
        publishing(out, is_folder=is_folder, adds=writer.adds, caches=writer.caches) as draft,
    ):
        if is_folder and writer.for_training and not draft.memory:  # an edited set hands on its names, ids and split
            edited = map(_memory_of_set, reversed(chosen.corrections))
            draft.memory |= next((each for each in edited if each.get("format") == format), {})
        draft.memory["format"] = format
        selection = _Export(dataset, chosen, writer, draft, target)
        writer.write(selection, draft.path)
        selection.refuse_empty()
        if restored := sorted(name for name in draft.deleted if (draft.path / name).exists()):
            selection.account.notes.append(
                f"files that were deleted are back: {len(restored):,} (the first: {restored[0]})"
            )
    account = selection.account
    if account.guessed:
        account.notes.append(f"boxes that went in with a class guessed from the model's words: {account.guessed:,}")
    if chosen.track and not writer.has_track_ids:
        account.notes.append(f"the format {format} has no place for track ids")
    if options.get("masks") and not writer.has_masks:
        account.notes.append(f"the format {format} has no place for masks")
    if "val_share" in options and not writer.for_training:
        account.notes.append(f"the format {format} has no validation split")
    if selection.for_review and writer.for_training:
        account.notes.append("these images keep their faulty answers. Have them corrected before you train on them")
    for sentence in selection.counts:
        on_count(sentence)
    (on_account or Account.warn)(account)
    return account.images


def _memory_of_set(location: Location) -> dict[str, Any]:
    return memory_of(Path(location).parent if Path(location).suffix in YAML else location)


class _Export(Selection):
    def __init__(self, dataset: Dataset, options: ExportOptions, writer: Writer, draft: Draft, out: str) -> None:
        self._each_copy = writer.lists_copies
        self.counts: list[str] = []  # of tracked objects, in words
        of_runs, earlier = list(dataset.classes), draft.memory.get("classes", {})
        categories = () if options.classes is None else parse_query("detect", options.classes).categories
        renamed = {each.name: each.phrases for each in categories if {*map(loose, each.phrases)} - {loose(each.name)}}
        truths = [read_truth(file, runs_ids(dataset), writer.has_masks) for file in options.corrections]
        add_corrections(dataset, truths, renamed, [_memory_of_set(file).get("members") for file in options.corrections])
        self._chosen = ChosenClasses(categories, dataset) if categories else None
        for_review = writer.for_review or bool(options.doubtful or options.sample)
        if for_review and renamed:
            raise InputError("a review keeps the run's class names, so that its corrections fit. Rename them later")
        further = sorted(dataset.unmatched) if options.keep_unmatched else []
        further += [UNMATCHED_LABEL] if for_review and dataset.unmatched and not further else []
        classes = export_classes(dataset, self._chosen, further, earlier)
        draft.memory |= {"classes": classes.remembered, "members": self._chosen.members if self._chosen else {}}
        super().__init__(dataset, options, classes, for_review, draft, out)
        self._thresholds = {} if options.thresholds is None else self._read_thresholds(options.thresholds, of_runs)

    def _read_thresholds(self, given: str | Path | dict[str, Any], classes: list[str]) -> dict[str, float]:
        thresholds = read_thresholds(given, self.dataset.classes)
        wanted = [each for members in self._chosen.members.values() for each in members] if self._chosen else classes
        if lacking := [name for name in classes if name in wanted and name not in thresholds]:
            self.account.notes.append(f"there is no threshold for {listed(lacking)}, so all those boxes are kept")
        return thresholds

    def _with_masks(self, items: Iterator[Item], becomes_box: PointRule) -> Iterator[Item]:
        return Masking(self.options, self.account, becomes_box).applied(items) if self.options.uses_sam else items

    def _chosen_items(self, account: Account) -> Iterator[Item]:
        items = self.dataset.items(account, self._each_copy and not self.for_review)
        items = (self._with_chosen_classes(self._filtered(each)) for each in items)
        if self.options.track:
            self.counts.clear()
            items = tracked(
                items, self.counts.append, account if self.options.partial else None, self.options.lost_seconds
            )
        if self.options.only_corrected:
            return (each for each in items if each.checked)
        return self._picked(items) if self.options.doubtful or self.options.sample else items

    def _with_chosen_classes(self, item: Item) -> Item:
        return self._chosen.applied(item) if self._chosen else item

    def _filtered(self, item: Item) -> Item:
        """No filter applies to a person's boxes."""
        keep, checked = self.options, item.verdicts.is_checked
        sure = tuple(
            each
            for name, each in item.found
            if not checked(name) and (each.confidence is None or each.confidence >= self._thresholds.get(name or "", 0))
        )
        result = Result(sure, item.size).filter(keep.min_confidence, None, keep.drop_whole_image, keep.dedupe_iou)
        kept = set(map(id, result))
        found = [(name, each) for name, each in item.found if checked(name) or id(each) in kept]
        return item.keeping(found, "boxes that the filters drop")

    def _picked(self, items: Iterable[Item]) -> Iterator[Item]:
        """Doubt is judged before any filter, as it drops the doubtful boxes. A file's parts stay together."""
        unfiltered = map(self._with_chosen_classes, self.dataset.items(Account()))
        unchecked = (
            each
            for each in unfiltered
            if not each.failed
            and each.checked < max(1, len(each.verdicts.classes))
            and (each.file or not self.dataset.has_images)
        )
        if self.options.sample:
            picks = heapq.nsmallest(self.options.sample, unchecked, key=_lot)
        else:
            picks = most_doubtful(unchecked, self.options.doubtful or 0)
        if not picks:
            raise InputError(
                f"{self.dataset.name} has no image left to review: each is corrected, failed or is missing"
            )
        wanted = {image_id(each.origin) for each in picks}
        ranks = {each.origin.path: -rank for rank, each in enumerate(reversed(picks))}
        picked = [each for each in items if image_id(each.origin) in wanted and not each.failed]
        return iter(sorted(picked, key=lambda each: (ranks[each.origin.path], part_number(each.origin.place))))


def _lot(item: Item) -> bytes:
    """Random, but the same in every export, so that a larger sample holds a smaller one."""
    return hashlib.sha256(ascii(("sample", image_id(item.origin))).encode()).digest()
