"""Whether saved lines are of this run, and how they gain the classes that have been added since."""

from dataclasses import dataclass, replace
from typing import get_args

from la_neuron.core.errors import InputError
from la_neuron.core.queries.tasks import TaskSpec
from la_neuron.core.results.record import Variant
from la_neuron.core.results.result import Result
from la_neuron.core.stats import StopReason
from la_neuron.core.validation import listed
from la_neuron.datasets.saved.index import Question
from la_neuron.datasets.saved.result_file import Line, Origin, Plan, RunIdentity, short_hash


@dataclass(frozen=True)
class Run:
    """All that decides the answers. `labels` is the query, if that is a list of classes."""

    identity: RunIdentity
    variant: Variant
    labels: TaskSpec | None

    def stamped(self, line: Line, plan: Plan | None, saved_in: str | None) -> Line:
        stamp = {"run": self.identity, "model_variant": self.variant, "run_plan": plan, "saved_in": saved_in}
        return replace(line, origin=line.origin.model_copy(update=stamp))

    def lacking(self, saved: Question, name: str) -> list[str]:
        """The classes that such a line was not asked about. Any other difference is refused."""
        if saved.identity is None:
            raise InputError(
                f"{name} does not say how it was made, so it cannot be resumed. Choose another output file"
            )
        changes = saved.differences(Question(self.identity, self.variant))
        ids = {each.name: each.id for each in self.labels.classes} if self.labels else {}
        is_other_query = saved.identity.query != self.identity.query
        if is_other_query and not self._extends(saved, saved.identity.query):
            dropped = [each for each in saved.classes if each not in ids] if ids else []
            hint = f" (it has {listed(dropped)}, and classes can be added but not dropped)" if dropped else ""
            is_reordered = saved.classes != list(ids) and set(saved.classes) == ids.keys()
            changes.append("the labels in another order" if is_reordered else f"other labels or another prompt{hint}")
        elif saved.variant and any(saved.ids.get(each) != ids.get(each) for each in saved.classes):
            changes.append("other ids for the classes")
        if not self.identity.paging.covers(paging := saved.identity.paging):
            now = self.identity.paging.range_in_words()
            was = paging.range_in_words() or "every page and frame"
            changes.append(f"{was}, some of which {now} leaves out (a range can be widened but not narrowed)")
        if changes:
            raise InputError(
                f"{name} was made with {' and '.join(changes)}. "
                "Resume it with what it was made with, choose another output file, or delete it to start again"
            )
        answered = set(saved.classes)
        return [each for each in ids if each not in answered] if answered and is_other_query else []

    def _extends(self, saved: Question, query: str) -> bool:
        """A line keeps its phrases only as a hash, which today's phrases for its classes must give again."""
        if self.labels is None or not saved.classes:
            return self.labels is not None  # a line that failed holds no answer to anything
        phrases, real = self.labels.phrases, {each.name for each in self.labels.classes}
        spare = saved.spare_categories
        by_id = sorted((*zip(saved.category_ids, saved.classes, strict=False), *spare.items()))
        in_place = [name for name in phrases if name in saved.classes or name in spare.values()]
        # Placeholders are in the hash too, and a line does not say where they stood.
        orders = (saved.classes, [name for _, name in by_id], in_place, [*saved.classes, *phrases.keys() - real])
        hashes = (short_hash({name: phrases.get(name, name) for name in order}) for order in orders)
        return real > set(saved.classes) and query in hashes


def lacking_from(earlier: Line, labels: TaskSpec) -> TaskSpec:
    assert earlier.result is not None
    answered = set(earlier.result.classes)
    return TaskSpec(labels.task, tuple(each for each in labels.categories if each.name not in answered))


def extended(earlier: Line, origin: Origin, added: Result, labels: TaskSpec) -> Line:
    """One line for all the labels, as if they had been split over several prompts."""
    first, classes = earlier.result, [each.name for each in labels.classes]
    assert first is not None
    places = {name: place for place, name in enumerate(classes)}
    spare = {each.id: each.name for each in labels.categories if each.id is not None and not each.phrases}
    found = (
        each if each.class_id is None else replace(each, class_id=places[part.classes[each.class_id]])
        for part in (first, added)
        for each in part
    )
    result = replace(
        added,
        detections=tuple(found),
        classes=classes,
        category_ids=[each.id for each in labels.classes if each.id is not None],
        spare_categories=spare,
        stop_reason=max(first.stop_reason, added.stop_reason, key=get_args(StopReason).index),
        notices=list(dict.fromkeys(first.notices + added.notices)),
        **{
            name: getattr(first, name) + getattr(added, name)
            for name in ("answer", "token_ids", "tokens", "unanswered", "stats")
        },
    )
    uncut = [
        *(earlier.origin.uncut or []),
        *(name for each in (first, added) if not each.cut_off for name in each.classes),
    ]
    return Line(origin.model_copy(update={"uncut": uncut if result.cut_off else None}), result, earlier.users_keys)
