"""Adds a labelling tool's export to a data set, as a person's verdicts on the classes that they looked for."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches

from la_neuron.core.results.boxes import Detection
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.pairing import ImageRef, pair
from la_neuron.datasets.formats.truth import UNMATCHED_LABEL, TrueImage, TruthSet, class_finder, loose
from la_neuron.datasets.saved.dataset import Dataset
from la_neuron.datasets.saved.items import TEXT_CLASS, Answer, ImageId, Named, Verdict, Verdicts


def paired(truth: TruthSet, dataset: Dataset) -> dict[ImageId, tuple[TrueImage, tuple[int, int]]]:
    """In the truth's order, each labelled image that the data set has, with the size of its result."""
    sizes = {ImageRef.of(origin): size for origin, size in dataset.sizes()}
    pairs = pair(truth, list(sizes), f"results in {dataset.name}", sizes)
    return {ref.identity: (image, sizes[ref]) for ref, image in pairs.items()}


def add_corrections(dataset: Dataset, truths: list[TruthSet], renamed: Mapping[str, Sequence[str]]) -> None:
    """`renamed` gives the classes that each new name of `--classes` stands for, as corrections may use that name."""
    all_pairs, known = [paired(truth, dataset) for truth in truths], list(dataset.classes)
    is_only_text = dataset.classes == {TEXT_CLASS: "detect_text"}  # some sets label a box with what it says
    find, new = class_finder([*known, *renamed, UNMATCHED_LABEL]), dict[str, str]()
    for truth, pairs in () if is_only_text else zip(truths, all_pairs, strict=True):
        for label in dict.fromkeys(box.label for image, _ in pairs.values() for box in image.boxes):
            if find(label) is None and loose(label) not in new:
                new[loose(label)] = label
                hint = "".join(f" (did you mean {each!r}?)" for each in get_close_matches(label[:80], known, n=1))
                truth.notes.append(f"{truth.name} adds the class {label!r:.80}{hint}")
    dataset.classes |= dict.fromkeys(new.values(), "detect")
    find_class, find_new_name = class_finder(dataset.classes), class_finder(renamed)

    def classes_of(label: str) -> list[str]:
        spellings = [label] if find_class(label) else renamed.get(find_new_name(label) or "", [])
        return [TEXT_CLASS] if is_only_text else list(filter(None, map(find_class, spellings)))

    for truth, pairs in zip(truths, all_pairs, strict=True):
        checked = Verdict(f"{truth.name} (checked by a person)", is_checked=True)
        answers = {key: _answer(*each, checked, classes_of, dataset) for key, each in pairs.items()}
        if is_only_text and not any(each.label for answer in answers.values() for _, each in answer.found):
            truth.notes.append(f"{truth.name} has boxes but no text. From Label Studio, export as JSON")
        covered = {name for answer in answers.values() for name in answer.verdicts.by_class}
        if unchecked := [name for name in known if name not in covered]:
            truth.notes.append(f"{truth.name} says nothing of {listed(unchecked)}, so it corrects no such box")
        dataset.add_checked(answers)
        dataset.notes += truth.notes


def _answer(
    image: TrueImage, size: tuple[int, int], checked: Verdict, classes_of: Callable[[str], list[str]], dataset: Dataset
) -> Answer:
    """A class with a crowd is not answered, as those objects have no boxes."""
    partly_boxed = [*image.not_exhaustive, *(box.label for box in image.boxes if box.is_crowd)]
    by_class = {name: checked for label in sorted(image.judged or [""]) for name in classes_of(label)}
    by_class |= {name: checked._replace(is_answered=False) for label in partly_boxed for name in classes_of(label)}
    found: list[Named] = []
    for box in (each for each in image.boxes_on(size) if not each.is_crowd):
        name = next(iter(classes_of(box.label)), None)
        text = box.text or ("" if box.label == TEXT_CLASS else box.label)
        is_text = dataset.classes.get(name or "") == "detect_text"
        found.append((name, Detection(text if is_text else name or box.label, box.place)))
    return Answer(size, Verdicts([], by_class), found)
