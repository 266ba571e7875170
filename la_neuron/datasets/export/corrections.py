"""Adds a labelling tool's export to a data set, as a person's verdicts on the classes that they looked for."""

from difflib import get_close_matches

from la_neuron.core.results.boxes import Detection
from la_neuron.core.storage.locations import Location
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.pairing import ImageRef, pair
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.truth import UNMATCHED_LABEL, TrueImage, TruthSet, class_finder, loose
from la_neuron.datasets.saved.dataset import Dataset
from la_neuron.datasets.saved.items import TEXT_CLASS, UNANSWERED, Answer, ImageId, Named, Verdict


def paired(truth: TruthSet, dataset: Dataset) -> dict[ImageId, tuple[TrueImage, tuple[int, int]]]:
    """In the truth's order, each labelled image that the data set has, with the size of its result."""
    sizes = {ImageRef.of(origin): size for origin, size in dataset.sizes()}
    pairs = pair(truth, list(sizes), f"results in {dataset.name}", sizes)
    return {ref.identity: (image, sizes[ref]) for ref, image in pairs.items()}


def add_corrections(dataset: Dataset, file: Location, class_ids: dict[str, int]) -> None:
    truth = read_truth(file, class_ids)
    pairs = paired(truth, dataset)
    known, reads_text = list(dataset.classes), dataset.classes.get(TEXT_CLASS) == "detect_text"
    labels = dict.fromkeys(box.label for image, _ in pairs.values() for box in image.boxes)
    is_only_text = reads_text and len(known) == 1  # some sets label a box with what it says
    find, new = class_finder([*known, UNMATCHED_LABEL]), dict[str, str]()
    for label in () if is_only_text else labels:
        if find(label) is None and new.setdefault(loose(label), label) == label:
            hint = "".join(f" (did you mean {each!r}?)" for each in get_close_matches(label[:80], known, n=1))
            truth.notes.append(f"{truth.name} adds the class {label!r:.80}{hint}")
    find = (lambda _: TEXT_CLASS) if is_only_text else class_finder([*known, *new.values()])
    checked, answers, covered = Verdict(f"{truth.name} (checked by a person)", is_checked=True), {}, set[str]()
    for key, (image, size) in pairs.items():
        looked_for = [*sorted(image.judged or ()), *(box.label for box in image.boxes)]
        verdicts = {name: checked for label in looked_for if (name := find(label))}
        verdicts |= {TEXT_CLASS: checked} if is_only_text else {}
        found: list[Named] = []
        partly_boxed = {*image.not_exhaustive, *(box.label for box in image.boxes if box.is_crowd)}
        for box in (each for each in image.boxes_on(size) if not each.is_crowd):
            name = find(box.label)
            text = box.text or ("" if box.label == TEXT_CLASS else box.label)
            found.append((name, Detection(text if reads_text and name == TEXT_CLASS else name or box.label, box.place)))
        verdicts |= {name: checked._replace(fault=UNANSWERED) for label in partly_boxed if (name := find(label))}
        answers[key] = Answer(size, verdicts, found)
        covered |= verdicts.keys()
    if is_only_text and not any(each.label for answer in answers.values() for _, each in answer.found):
        truth.notes.append(f"{truth.name} has boxes but no text. From Label Studio, export as JSON")
    if unchecked := [name for name in known if name not in covered]:
        truth.notes.append(f"{truth.name} says nothing of {listed(unchecked)}, so it corrects no such box")
    dataset.add_checked(answers, list(new.values()))
    dataset.notes += truth.notes
