"""Boxes that a person has corrected, which take the place of the model's."""

from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches

from la_neuron.core.results.boxes import Detection, without_repeats
from la_neuron.core.results.result import Result
from la_neuron.core.storage.locations import Location
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.pairing import ImageRef, pair_with_run
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.truth import UNMATCHED_LABEL, TrueBox, TrueImage, TruthSet, class_finder, loose
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.saved.saved_run import TEXT_CLASS, SavedRun, reads_text


class Corrections:
    def __init__(self, files: Iterable[Location], run: SavedRun) -> None:
        """Of two files that hold an image, the later counts."""
        self.notes: list[str] = []
        self._images: dict[ImageRef, tuple[TrueImage, set[str]]] = {}  # with the classes that its file knows
        self._asked, known = list(run.asked), list(run.class_ids())
        for file in files:
            truth = read_truth(file, run.class_ids())
            offered = set(map(loose, truth.all_classes()))
            self._images |= {ref: (image, offered) for ref, image in pair_with_run(truth, run).items()}
            self._note_gaps(truth, run)
        boxes = [box for image, _ in self._images.values() for box in image.boxes]
        self.is_ascii = all((box.label + box.text).isascii() for box in boxes)
        find, new = class_finder([*known, UNMATCHED_LABEL]), dict[str, str]()
        for label in dict.fromkeys(box.label for box in boxes):
            if not run.reads_text and find(label) is None and new.setdefault(loose(label), label) == label:
                hint = "".join(f" (did you mean {each!r}?)" for each in get_close_matches(label[:80], known, n=1))
                self.notes.append(
                    f"the corrections add the class {label!r:.80}{hint}, which other images may show with no box"
                )
        self.new_classes = list(new.values())
        self._find = class_finder([*known, *self.new_classes])

    def _note_gaps(self, truth: TruthSet, run: SavedRun) -> None:
        if run.reads_text:
            if not any(_text_of(box) for image in truth.images for box in image.boxes):
                self.notes.append(f"{truth.name} has boxes but no text. From Label Studio, export as JSON")
        elif truth.classes:
            covered = set(map(class_finder(run.class_ids()), truth.classes))
            if lacking := [name for name in run.class_ids() if name not in covered]:
                self.notes.append(
                    f"{truth.name} has no class {listed(lacking)}, so the images that it corrects now have no such box"
                )

    def __contains__(self, origin: Origin) -> bool:
        return bool(self._images) and ImageRef.of(origin) in self._images

    def corrected(self, origin: Origin, result: Result) -> Result:
        """A whole answer, whatever the model's was, but for a class with a crowd: its objects have no boxes."""
        image, offered = self._images[ImageRef.of(origin)]
        classes = self._asked and [*self._asked, *(name for name in self.new_classes if loose(name) in offered)]
        ids = {name: at for at, name in enumerate(classes)}
        found, crowds = [], set()
        for box in image.boxes_on(result.image_size):
            label = _text_of(box) if reads_text(origin) else self._find(box.label) or box.label
            if box.is_crowd:
                crowds.add(label)
            else:
                found.append(Detection(label, box.place, class_id=ids.get(label)))
        unanswered = [name for name in classes if name in crowds]
        detections = tuple(without_repeats(found))
        return replace(result, detections=detections, classes=classes, unanswered=unanswered, stop_reason="end")


def _text_of(box: TrueBox) -> str:
    return box.text or ("" if box.label == TEXT_CLASS else box.label)
