"""Training examples for the demo model: a scene, a prompt, and its answer both token by token and as windows."""

import random
from dataclasses import dataclass

import numpy as np

from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import MERGE, ModelImage
from la_neuron.core.queries.tasks import parse_query
from la_neuron.core.results.boxes import MAX_COORDINATE
from la_neuron.engine.checkpoint.config import WINDOW, SpecialTokens
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.prompts import PromptBuilder
from scripts.scenes import KINDS, make_scene

STEP = 20  # thousandths: coarse coordinates are what lets so small a model learn in minutes
STEPS = MAX_COORDINATE // STEP + 1
PHRASES = [
    "the big bright red round circle",
    "green square",
    "the blue triangle",
    "the big bright yellow diamond shape",
]
TASK_SHARES = {"detect": 0.6, "ground_multi": 0.18, "ground_single": 0.08, "point": 0.14}
SHAPE_COUNTS = [0, 1, 2, 2, 3, 3, 4, 4, 5]
NONE = -100  # what cross-entropy ignores
BACKGROUND = len(KINDS)


@dataclass(frozen=True)
class Unit:
    """What one window should say."""

    tokens: list[int]
    kind: int = NONE  # the class and the shape that it is about
    shape: int = NONE


@dataclass(frozen=True)
class Row:
    token: int
    position: int
    sees_below: int  # causal rows; a window's rows also see each other
    target: int = NONE
    window: int = 0
    kind: int = NONE
    shape: int = NONE


@dataclass(frozen=True)
class Lesson:
    image: ModelImage
    image_start: int
    rows: list[Row]
    cells: np.ndarray  # [image tokens, 6]: the class, the number and the box (in steps) of the shape there


class LessonMaker:
    def __init__(self, source: ModelSource, rng: random.Random) -> None:
        self._source, self._rng = source, rng
        self._markup = SpecialTokens(source.config)
        self._prompts = PromptBuilder(source.config, source.tokenizer, max_patches=1024, max_tokens=1024)

    def lesson(self, size: tuple[int, int]) -> Lesson:
        scene = make_scene(self._rng, size, self._rng.choice(SHAPE_COUNTS))
        kinds = [KINDS.index(shape.kind) for shape in scene.shapes]
        boxes = np.array([shape.box for shape in scene.shapes]).reshape(-1, 4) / (size * 2)
        task, query, units = self._exercise(kinds, boxes)
        question = parse_query(task, query)
        prompt = self._prompts.build(Picture(scene.image), question.wording(list(range(len(question.labels)))))
        [(start, image)] = prompt.images
        rows = self._rows(prompt.token_ids, [*units, Unit([self._markup.end])])
        return Lesson(image, start, rows, _cells(image.grid, kinds, boxes))

    def _exercise(self, kinds: list[int], boxes: np.ndarray) -> tuple[str, object, list[Unit]]:
        rng = self._rng
        [task] = rng.choices(list(TASK_SHARES), list(TASK_SHARES.values()))
        if task == "detect":
            asked = rng.sample(range(len(KINDS)), rng.randint(1, len(KINDS)))
            units = [unit for kind in asked for unit in self._label(KINDS[kind]) + self._places(kind, kinds, boxes)]
            return task, [KINDS[kind] for kind in asked], units
        kind = rng.choice(kinds if kinds and rng.random() < 0.85 else range(len(KINDS)))
        phrase = rng.choice([KINDS[kind], PHRASES[kind]])
        places = self._places(kind, kinds, (boxes[:, :2] + boxes[:, 2:]) / 2 if task == "point" else boxes)
        return task, phrase, self._label(phrase) + (places[:1] if task == "ground_single" else places)

    def _label(self, phrase: str) -> list[Unit]:
        tokens = [self._markup.ref, *self._source.tokenizer.encode(phrase), self._markup.ref_end]
        return [Unit(tokens[start : start + WINDOW]) for start in range(0, len(tokens), WINDOW)]

    def _places(self, kind: int, kinds: list[int], places: np.ndarray) -> list[Unit]:
        markup = self._markup
        units = [
            Unit([markup.box, *(markup.coordinates[STEP * at] for at in _in_steps(place)), markup.box_end], kind, shape)
            for shape, place in enumerate(places)
            if kinds[shape] == kind
        ]
        return units or [Unit([markup.box, markup.none, markup.box_end], kind)]

    def _rows(self, prompt: list[int], units: list[Unit]) -> list[Row]:
        causal = [Row(token, at, at + 1) for at, token in enumerate(prompt[:-1])]
        windows, last, earlier_kind = [], prompt[-1], NONE
        masks = [self._source.config.text_config.text_mask_token_id] * (WINDOW - 1)
        for number, unit in enumerate(units, 1):
            start, kind = len(causal), max(unit.kind, earlier_kind)  # whether another box follows is about the last
            targets = unit.tokens + [self._markup.null] * (WINDOW - len(unit.tokens))
            for at, (token, target) in enumerate(zip([last, *masks], targets, strict=True), start):
                windows.append(Row(token, at, start, target, number, kind, unit.shape))
            for at, target in enumerate(unit.tokens, start):
                causal.append(Row(last, at, at + 1, target, 0, kind if at == start else unit.kind, unit.shape))
                last = target
            earlier_kind = unit.kind
        return causal + windows


def _in_steps(shares: np.ndarray) -> list[int]:
    return (shares * (STEPS - 1)).round().astype(int).tolist()


def _cells(grid: tuple[int, int], kinds: list[int], boxes: np.ndarray) -> np.ndarray:
    counts = np.array(grid[::-1]) // MERGE
    centres = (np.indices(counts[::-1])[::-1].reshape(2, -1).T + 0.5) / counts
    cells = np.full((len(centres), 6), NONE)
    cells[:, 0] = BACKGROUND
    for shape, (kind, box) in enumerate(zip(kinds, boxes, strict=True)):
        reach = 1 / (7 * counts)  # a shape a little narrower than a cell must still own one
        cells[((centres > box[:2] - reach) & (centres < box[2:] + reach)).all(axis=1)] = [kind, shape, *_in_steps(box)]
    return cells
