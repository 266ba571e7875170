"""The classes of an export: which there are, what each is made of, and their ids."""

from collections.abc import Mapping
from dataclasses import replace

from la_neuron.core.errors import InputError
from la_neuron.core.queries.labels import Category
from la_neuron.core.results.boxes import found_twice
from la_neuron.core.results.result import numbered
from la_neuron.core.validation import suggestion
from la_neuron.datasets.formats.selection import Classes
from la_neuron.datasets.formats.truth import class_finder
from la_neuron.datasets.saved.dataset import Dataset
from la_neuron.datasets.saved.items import Item, Verdicts, weakest


class ChosenClasses:
    """`--classes`, written as labels are. A class's phrases are the data set's classes that go into it."""

    def __init__(self, categories: tuple[Category, ...], dataset: Dataset) -> None:
        self.categories, self._dataset = categories, dataset
        self._find = class_finder(dataset.classes)
        self.members = {each.name: list(map(self._known, each.phrases)) for each in categories if each.phrases}
        self._targets = {member: name for name, members in self.members.items() for member in members}

    def _known(self, label: str) -> str:
        if (name := self._find(label)) is None:
            hint = suggestion(label, list(self._dataset.classes))
            raise InputError(f"--classes names {label!r:.60}, which is no class of {self._dataset.name}: {hint:.200}")
        return name

    def applied(self, item: Item) -> Item:
        """A merged class is known only where all its members are."""
        targets, known, by_class = self._targets, item.verdicts.by_class, {}
        for name, members in self.members.items():
            if parts := [known[each] for each in members if each in known]:
                verdict = weakest(parts)
                by_class[name] = verdict if len(parts) == len(members) else verdict._replace(is_answered=False)
        wanted = [(name, each) for name, each in item.found if not name or name in targets]
        chosen = item.keeping(wanted, "boxes of other classes")
        found = [
            (name and targets[name], replace(each, label=targets[name]) if name and each.label == name else each)
            for name, each in chosen.found
        ]
        members_of = {each: member for (_, each), (member, _) in zip(found, chosen.found, strict=True) if member}
        twice = found_twice(members_of, item.size)
        once = [(name, each) for name, each in dict.fromkeys(found) if each not in twice]
        merged = replace(chosen, verdicts=Verdicts(list(self.members), by_class), found=found)
        return merged.keeping(once, "boxes given twice")


def export_classes(
    dataset: Dataset, chosen: ChosenClasses | None, further: list[str], earlier: Mapping[str, int]
) -> Classes:
    """Ids that the user gave come first, and then those of the `earlier` export to this place."""
    if chosen:
        tasks = {name: dataset.classes[members[0]] for name, members in chosen.members.items()}
        ids = {at if each.id is None else each.id: each for at, each in enumerate(chosen.categories)}
        given = {each.name: id_ for id_, each in ids.items() if each.phrases}
        spare = {id_: each.name for id_, each in ids.items() if not each.phrases and each.id is not None}
        are_own = any(each.id is not None for each in chosen.categories)
    else:
        tasks, (given, spare) = dict(dataset.classes), _given_ids(dataset)
        are_own = bool(given)
    names = [*tasks, *further]
    kept = {} if earlier.keys().isdisjoint(tasks) else dict(earlier)
    if given:
        taken = {*given.values(), *spare}
        kept = {name: kept[name] for name in names if name in kept and kept[name] not in taken}
    kept |= given
    ids_by_name = numbered([*kept, *names], list(kept.values()), spare)
    return Classes({name: ids_by_name[name] for name in names}, tasks, spare, are_own, ids_by_name)


def runs_ids(dataset: Dataset) -> dict[str, int]:
    """What the ids of a YOLO set mean, if it names no classes. Runs that disagree about them give none."""
    try:
        return export_classes(dataset, None, [], {}).ids
    except InputError:
        return {}


def _given_ids(dataset: Dataset) -> tuple[dict[str, int], dict[int, str]]:
    ids: dict[str, int] = {}
    names: dict[int, str] = {}
    for question in dataset.questions:
        for name, id_ in question.ids.items():
            if (ids.setdefault(name, id_), names.setdefault(id_, name)) != (id_, name):
                raise InputError(
                    f"the runs of {dataset.name} disagree about the id of {name!r:.60}. Give the ids with --classes"
                )
    spare = {id_: name for each in dataset.questions for id_, name in each.spare_categories.items()}
    return ids, {id_: name for id_, name in spare.items() if id_ not in names}
