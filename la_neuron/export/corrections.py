"""Boxes that a person has corrected, which take the place of the model's."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from la_neuron.datasets.result_file import Origin
from la_neuron.datasets.saved_run import TEXT_CLASS, SavedRun, reads_text
from la_neuron.datasets.storage import Location
from la_neuron.results.boxes import Detection, without_repeats
from la_neuron.results.result import Result
from la_neuron.truth.pairing import ImageRef, pair_with_run
from la_neuron.truth.reading import read_truth
from la_neuron.truth.truth_set import UNMATCHED_LABEL, TrueBox, TrueImage, class_finder
from la_neuron.validation import listed


class Corrections:
    def __init__(self, files: Iterable[Location], run: SavedRun) -> None:
        """Of two files that hold an image, the later counts."""
        self.notes: list[str] = []
        self._images: dict[ImageRef, TrueImage] = {}
        known = list(run.class_ids())
        for file in files:
            truth = read_truth(file, run.class_ids())
            self._images |= pair_with_run(truth, run)
            covered = set(map(class_finder(known), truth.classes or known))
            if lacking := [name for name in known if name not in covered and not run.reads_text]:
                self.notes.append(f"{truth.name} has no class {listed(lacking)}, so its images now have no such box")
        boxes = [box for image in self._images.values() for box in image.boxes]
        self.is_ascii = all((box.label + box.text).isascii() for box in boxes)
        labels = dict.fromkeys(box.label for box in boxes)
        find = class_finder([*known, UNMATCHED_LABEL])
        self.new_classes = [] if run.reads_text else [label for label in labels if find(label) is None]
        if self.new_classes:
            self.notes.append(
                f"the corrections add the class {listed(self.new_classes)}, which was not looked for in other images"
            )
        self._find = class_finder([*known, *self.new_classes])
        self._classes = {name: at for at, name in enumerate([*run.asked, *self.new_classes] if run.asked else [])}

    def __contains__(self, origin: Origin) -> bool:
        return bool(self._images) and ImageRef.of(origin) in self._images

    def corrected(self, origin: Origin, result: Result, left_out: Counter[str]) -> Result:
        """A whole answer about every class, whatever the model's was."""
        boxes = self._images[ImageRef.of(origin)].boxes_on(result.image_size)
        left_out["corrections that mark a crowd or a difficult object"] += sum(box.is_crowd for box in boxes)
        found = without_repeats(self._detection(box, reads_text(origin)) for box in boxes if not box.is_crowd)
        return replace(result, detections=tuple(found), classes=list(self._classes), unanswered=[], stop_reason="end")

    def _detection(self, box: TrueBox, is_text: bool) -> Detection:
        if is_text:
            return Detection(box.text or ("" if box.label == TEXT_CLASS else box.label), box.place)
        label = self._find(box.label) or box.label
        return Detection(label, box.place, class_id=self._classes.get(label))
