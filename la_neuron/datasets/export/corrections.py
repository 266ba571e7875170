"""Adds a labelling tool's export to a data set, as a person's verdicts on the classes that they looked for."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from itertools import filterfalse

from la_neuron.core.errors import InputError
from la_neuron.core.results.boxes import UNMATCHED_LABEL, Detection
from la_neuron.core.results.segmenting import fits
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.pairing import ImageRef, pair
from la_neuron.datasets.formats.truth import TrueImage, TruthSet, class_finder, loose
from la_neuron.datasets.saved.dataset import Dataset
from la_neuron.datasets.saved.items import TEXT_CLASS, Answer, ImageId, Named, Verdict, Verdicts

Members = Mapping[str, Sequence[str]]  # the classes that each new name stands for


def paired(truth: TruthSet, dataset: Dataset) -> dict[ImageId, tuple[TrueImage, tuple[int, int]]]:
    """In the truth's order, each labelled image that the data set has, with the size of its result."""
    sizes = {ImageRef.of(origin): size for origin, size in dataset.sizes()}
    pairs = pair(truth, list(sizes), f"results in {dataset.name}", sizes)
    return {ref.identity: (image, sizes[ref]) for ref, image in pairs.items()}


def add_corrections(dataset: Dataset, truths: list[TruthSet], renamed: Members, exported: list[Members | None]) -> None:
    """Corrections may use the new names of `--classes`: those that they were `exported` with, or else `renamed`."""
    all_pairs, known = [paired(truth, dataset) for truth in truths], list(dataset.classes)
    is_only_text = dataset.classes == {TEXT_CLASS: "detect_text"}  # some sets label a box with what it says
    new_names = {name: renamed[name] for name in filterfalse(class_finder(known), renamed)}
    all_members = [new_names if each is None else each for each in exported]
    new: dict[str, str] = {}
    for truth, pairs, members in () if is_only_text else zip(truths, all_pairs, all_members, strict=True):
        _refuse_unmerging(truth, members, renamed)
        find = class_finder([*known, *members, UNMATCHED_LABEL])
        for label in dict.fromkeys(box.label for image, _ in pairs.values() for box in image.boxes):
            if find(label) is None and loose(label) not in new:
                new[loose(label)] = label
                hint = "".join(f" (did you mean {each!r}?)" for each in get_close_matches(label[:80], known, n=1))
                truth.notes.append(f"{truth.name} adds the class {label!r:.80}{hint}")
    dataset.classes |= dict.fromkeys(new.values(), "detect")
    for truth, pairs, members in zip(truths, all_pairs, all_members, strict=True):
        classes_of = (lambda _: [TEXT_CLASS]) if is_only_text else _expander(members, dataset)
        checked = Verdict(f"{truth.name} (checked by a person)", is_checked=True)
        answers = {key: _answer(*each, checked, classes_of, dataset) for key, each in pairs.items()}
        if is_only_text and not any(each.label for answer in answers.values() for _, each in answer.found):
            truth.notes.append(f"{truth.name} has boxes but no text. From Label Studio, export as JSON")
        covered = {name for answer in answers.values() for name in answer.verdicts.by_class}
        if unchecked := [name for name in known if name not in covered]:
            truth.notes.append(f"{truth.name} says nothing of {listed(unchecked)}, so it corrects no such box")
        dataset.add_checked(answers)
        dataset.notes += truth.notes


def _refuse_unmerging(truth: TruthSet, members: Members, renamed: Members) -> None:
    for name, merged in members.items():
        together = ({*map(loose, merged)} <= {*map(loose, now)} for now in renamed.values())
        if len(merged) > 1 and not any(together):
            raise InputError(
                f"{truth.name} has {listed(merged)} merged into {name!r:.60}, and they cannot be told apart again. "
                "Merge them with --classes here too"
            )


def _expander(members: Members, dataset: Dataset) -> Callable[[str], list[str]]:
    """Gives the data set's classes that a label stands for."""
    find_class, find_name = class_finder(dataset.classes), class_finder(members)
    return lambda label: list(filter(None, map(find_class, members.get(find_name(label) or "", [label]))))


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
        label = text if is_text else name or box.label
        mask = image.mask_on(box, size)
        if mask and len(box.place) == 4 and not fits(mask, box.place):  # the box was corrected, and its outline was not
            mask = None
        found.append((name, Detection(label, box.place, mask=mask, checked=True)))
    return Answer(size, Verdicts([], by_class), found)
