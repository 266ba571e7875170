"""One prompt about one view of an image, and the reading of its answer."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import TypeVar

from la_neuron.checkpoint.config import Markup
from la_neuron.checkpoint.tokenizer import Tokenizer
from la_neuron.decoding.sequence import Committed
from la_neuron.inputs.picture import Picture
from la_neuron.inputs.tiles import Region
from la_neuron.records import Stats, StopReason
from la_neuron.results.detection import Detection, TokenDetail
from la_neuron.results.matching import match_label
from la_neuron.results.parsing import AnswerParser
from la_neuron.tasks.question import Question


@dataclass(frozen=True, eq=False)
class View:
    """The whole image, a tile or a crop."""

    picture: Picture
    region: Region  # in the whole image's pixels
    is_part: bool = False

    @classmethod
    def of(cls, whole: Picture, region: Region) -> "View":
        return cls(whole.crop(region), region, is_part=True)


@dataclass(frozen=True)
class Ask:
    view: View
    question: Question
    classes: list[int]  # indices into the question's labels


@dataclass(frozen=True)
class Reply:
    ask: Ask
    detections: list[Detection]  # in the whole image's pixels
    unanswered: list[int]
    answer: str
    token_ids: list[int]
    tokens: list[TokenDetail]
    stop_reason: StopReason
    shrunk_to: tuple[int, int] | None
    stats: Stats


_Outcome = TypeVar("_Outcome")
Rounds = Generator[list[Ask], list[Reply], _Outcome]  # yields prompts that run side by side, and is sent their replies


class AnswerReader:
    """Reads tokens, not text, so a label that spells a special token cannot pass for one."""

    def __init__(self, ask: Ask, tokenizer: Tokenizer, markup: Markup) -> None:
        self._ask = ask
        self._tokenizer = tokenizer
        self._markup_ids = set(markup.structural) - {markup.none}
        self._coordinates = markup.coordinates
        self._parser = AnswerParser(ask.view.picture.size)
        self._read = 0
        self._text: list[int] = []  # decoded together, as one character may span tokens

    def read_on(self, answer: list[Committed]) -> list[Detection]:
        """The detections that the tokens since the last call complete."""
        known = len(self._parser.detections)
        for each in answer[self._read :]:
            if each.token not in self._markup_ids and each.token not in self._coordinates:
                self._text.append(each.token)
                continue
            if self._text:
                self._parser.text(self._tokenizer.decode(self._text))
                self._text = []
            self._parser.markup(self._tokenizer.decode([each.token]), each.support)
        self._read = len(answer)
        found = self._parser.detections[known:]
        classes = {spelling: self._class_of(spelling) for spelling in {each.spelling for each in found}}
        return [self._placed(each, classes[each.spelling]) for each in found]

    def reply(
        self, answer: list[Committed], stop_reason: StopReason, shrunk_to: tuple[int, int] | None, stats: Stats
    ) -> Reply:
        detections = self.read_on(answer)
        answered = {self._class_of(spelling) for spelling in self._parser.answered}
        token_ids = [each.token for each in answer]
        return Reply(
            self._ask,
            detections,
            unanswered=[index for index in self._ask.classes if index not in answered],
            answer=self._tokenizer.decode(token_ids),
            token_ids=token_ids,
            tokens=[self._detail(e.token, e.probability, e.alternatives) for e in answer if e.probability is not None],
            stop_reason=stop_reason,
            shrunk_to=shrunk_to,
            stats=stats,
        )

    def _class_of(self, spelling: str) -> int | None:
        classes, labels = self._ask.classes, self._ask.question.labels
        found = match_label(spelling, [labels[index].phrase for index in classes]) if classes else None
        return None if found is None else classes[found]

    def _placed(self, detection: Detection, class_id: int | None) -> Detection:
        if class_id is not None:
            detection = replace(detection, label=self._ask.question.labels[class_id].name, class_id=class_id)
        return detection.moved(*self._ask.view.region[:2])

    def _detail(self, token: int, probability: float, others: tuple[tuple[int, float], ...] = ()) -> TokenDetail:
        alternatives = tuple(self._detail(*other) for other in others)
        return TokenDetail(token, self._tokenizer.decode([token]), probability, alternatives)
