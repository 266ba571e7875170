"""One prompt of a call, and the detections that its answer stands for."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from la_neuron.core.images.sizing import Region, Size, size_of
from la_neuron.core.queries.tasks import TASKS, TaskSpec
from la_neuron.core.results.boxes import Detection, TokenDetail
from la_neuron.core.results.matching import matching_phrases, repeated_phrases
from la_neuron.core.results.parsing import AnswerParser
from la_neuron.core.stats import Stats, StopReason
from la_neuron.engine.checkpoint.config import SpecialTokens
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.decoding.sequence import Committed
from la_neuron.engine.loop.request import EngineRequest


@dataclass(frozen=True)
class SubPrompt:
    """Some of a call's labels, asked about the whole image or its `region`, a tile or a crop. It holds no pixels."""

    region: Region  # in the whole image's pixels
    view: Literal["overview", "tile", "crop"]
    labels: list[int]  # indices into `TaskSpec.labels`

    @property
    def size(self) -> Size:
        return size_of(self.region)


@dataclass(frozen=True)
class Completion:
    prompt: SubPrompt
    stop_reason: StopReason
    unanswered: list[int]
    detections: list[Detection] = field(default_factory=list)  # in the whole image's pixels
    strays: list[Detection] = field(default_factory=list)  # boxes that cannot be what the task asks for
    lists: dict[Detection, int] = field(default_factory=dict)  # see `AnswerParser.lists`
    answer: str = ""
    token_ids: list[int] = field(default_factory=list)
    tokens: list[TokenDetail] = field(default_factory=list)
    steps: list[tuple[bool, int]] = field(default_factory=list)  # see `Sequence.steps`
    shrunk_to: Size | None = None
    patches: int = 0  # of the image as the model saw it
    stats: Stats | None = None
    span: tuple[float, float] = (0, 0)  # from getting a slot to the end, on the clock of time.monotonic

    @classmethod
    def not_run(cls, prompt: SubPrompt) -> "Completion":
        return cls(prompt, "deadline", prompt.labels)


_Outcome = TypeVar("_Outcome")
Pipeline = Generator[list[SubPrompt], list[Completion], _Outcome]


class AnswerReader:
    """Reads tokens, not text, so a label that spells a special token cannot pass for one."""

    def __init__(self, prompt: SubPrompt, spec: TaskSpec, source: ModelSource, guards: bool = True) -> None:
        special = SpecialTokens(source.config)
        self._prompt, self._spec, self._tokenizer = prompt, spec, source.tokenizer
        self._markup_ids, self._coordinates = set(special.structural) - {special.none}, special.coordinates
        self._parser = AnswerParser(prompt.size)
        self._text: list[int] = []  # decoded together, as one character may span tokens
        self._given: set[tuple[str, tuple[float, ...]]] = set()
        self._lists: dict[Detection, int] = {}
        self._task, self._guards = TASKS[spec.task], guards
        self._strays: list[Detection] = []

    def read(self, tokens: list[Committed]) -> list[Detection]:
        """The detections that these further tokens complete."""
        known = len(self._parser.detections)
        for each in tokens:
            if each.token not in self._markup_ids and each.token not in self._coordinates:
                self._text.append(each.token)
                continue
            if self._text:
                self._parser.text(self._tokenizer.decode(self._text))
                self._text = []
            self._parser.markup(self._tokenizer.decode([each.token]), each.support, each.sharpness)
        found = self._parser.detections[known:]
        classes = {spelling: self._class_fields(spelling) for spelling in {each.spelling for each in found}}
        new: list[Detection] = []
        for detection, number in zip(found, self._parser.lists[known:], strict=True):
            placed = replace(detection, **classes[detection.spelling]).moved(*self._prompt.region[:2])
            if (placed.label, placed.coordinates) not in self._given:
                self._given.add((placed.label, placed.coordinates))
                self._lists[placed] = number
                (self._strays if self._is_stray(placed) else new).append(placed)
        return new

    def completion(self, request: EngineRequest) -> Completion:
        """Call it on a fresh reader: the loop guard may have taken back tokens that were streamed."""
        sequence, image = request.sequence, request.prompt.images[0][1]
        assert sequence.stop_reason and request.ended_at
        detections, token_ids = self.read(sequence.answer), [each.token for each in sequence.answer]
        answered = {index for spelling in self._parser.answered for index in self._labels_meant(spelling)}
        detections = detections or [each for each in self._strays if not each.whole_image]  # better boxes than nothing
        detailed = [(e.token, e.probability, e.alternatives) for e in sequence.answer if e.probability is not None]
        return Completion(
            self._prompt,
            sequence.stop_reason,
            unanswered=[index for index in self._prompt.labels if index not in answered],
            detections=detections,
            strays=[each for each in self._strays if each not in detections],
            lists=self._lists,
            answer=self._tokenizer.decode(token_ids),
            token_ids=token_ids,
            tokens=[self._detail(*each) for each in detailed],
            steps=sequence.steps,
            shrunk_to=(image.pixels.shape[1], image.pixels.shape[0]) if image.shrunk else None,
            patches=image.patches,
            stats=sequence.stats,
            span=(request.started_at or request.ended_at, request.ended_at),
        )

    def _labels_meant(self, spelling: str) -> list[int]:
        """Of this prompt's labels. They are all one class's, or there is none."""
        asked, labels = self._prompt.labels, self._spec.labels
        if self._task.query != "labels":  # one phrase has every box, whatever the model calls it
            return asked
        meant = [asked[at] for at in matching_phrases(spelling, [labels[index].phrase for index in asked])]
        return meant if len({labels[index].class_id for index in meant}) == 1 else []

    def _class_fields(self, spelling: str) -> dict[str, Any]:
        """Of the detections under this spelling."""
        if not (meant := [self._spec.labels[index] for index in self._labels_meant(spelling)]):
            return {}
        class_id, is_repeated = meant[0].class_id, repeated_phrases(spelling, [each.phrase for each in meant])
        return {"label": self._spec.classes[class_id].name, "class_id": class_id, "guessed": not is_repeated}

    def _is_stray(self, found: Detection) -> bool:
        is_stray = (self._task.points and not found.is_point) or (self._task.on_screen and found.whole_image)
        return self._guards and is_stray

    def _detail(self, token: int, probability: float, others: tuple[tuple[int, float], ...] = ()) -> TokenDetail:
        alternatives = tuple(self._detail(*other) for other in others)
        return TokenDetail(token, self._tokenizer.decode([token]), probability, alternatives)
