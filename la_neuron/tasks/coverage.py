"""Sees to it that no label is lost: few in each prompt, and a second asking for those that an answer left out."""

from dataclasses import replace

from la_neuron.results.merging import as_boxes, coincides
from la_neuron.tasks.asking import Ask, Reply, Rounds

SAME_BOX = 0.8  # IoU


def label_groups(count: int, labels_per_prompt: int) -> list[list[int]]:
    """As few groups as the limit allows, and of even size. With no labels there is one, empty."""
    groups = max(1, -(-count // labels_per_prompt))
    return [list(range(count * index // groups, count * (index + 1) // groups)) for index in range(groups)]


def ask_until_answered(asks: list[Ask]) -> Rounds[list[Reply]]:
    """A reply for every prompt that was run. Each lists as unanswered only the labels that were given up on."""
    threads: list[list[Reply]] = [[] for _ in asks]  # each first prompt's reply, and those of its second askings
    pending = list(zip(threads, asks, strict=True))
    while pending:
        replies = yield [ask for _, ask in pending]
        asked, pending = pending, []
        for (thread, ask), reply in zip(asked, replies, strict=True):
            again = _groups_to_ask_again(reply)
            thread.append(replace(reply, unanswered=[]) if again else reply)
            pending += [(thread, replace(ask, classes=classes)) for classes in again]
    return [reply for thread in threads for reply in _without_echoes(thread)]


def _groups_to_ask_again(reply: Reply) -> list[list[int]]:
    """Every group is smaller than the one before it, so asking again ends."""
    asked, left = reply.ask.classes, reply.unanswered
    if not left or len(asked) == 1 or reply.stop_reason == "deadline":
        return []
    return [left] if len(left) < len(asked) else [left[:1], left[1:]]


def _without_echoes(thread: list[Reply]) -> list[Reply]:
    """A box that came under a garbled label may come again. The one with a class stays, or else the first."""
    cleaned = []
    for at, reply in enumerate(thread):
        earlier = [each for other in thread[:at] for each in other.detections]
        later = [each for other in thread[at + 1 :] for each in other.detections if each.class_id is not None]
        rivals = as_boxes(earlier + later)
        own = [
            each
            for each in reply.detections
            if each.class_id is not None or not coincides(each, rivals, SAME_BOX).any()
        ]
        cleaned.append(replace(reply, detections=own))
    return cleaned
