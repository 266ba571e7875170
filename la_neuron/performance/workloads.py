"""The requests that `bench` times. They are made from the sample picture, so every model has something to find."""

from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import Image

from la_neuron.demo import LABELS, SAMPLE_PICTURE
from la_neuron.inputs.picture import Picture

COLOURED = ("red circle", "green square", "blue triangle", "yellow diamond")
PHOTO_SIZES = ((640, 480), (448, 448), (500, 375), (320, 240), (427, 640), (640, 360), (224, 224), (800, 600))
ABSENT = (
    ("apple", "bottle", "bridge", "camera", "chair", "cloud", "door", "guitar", "hammer", "horse"),
    ("kettle", "ladder", "lamp", "pencil", "shoe", "spoon", "tent", "violin", "window"),
)

Request = tuple[Image.Image, list[str]]


@dataclass(frozen=True)
class Workload:
    requests: list[Request]  # all arrive at once
    earlier: list[Request] = field(default_factory=list)  # answered before the clock starts


def _picture() -> Image.Image:
    return Picture(SAMPLE_PICTURE).upright


def _screen() -> Image.Image:
    screen = Image.new("RGB", (1920, 1080), "white")
    screen.paste(_picture().resize((1080, 1080)), (420, 0))
    return screen


def _prompts() -> Workload:
    picture = _picture()
    return Workload([(picture, [label]) for label in LABELS + COLOURED])


def _queue() -> Workload:
    turns = (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.TRANSPOSE)
    return Workload([(_picture().transpose(turn).resize(size), list(LABELS)) for turn in turns for size in PHOTO_SIZES])


def _labels() -> Workload:
    absent = [f"{kind}{name}" for kind in ("", "toy ", "broken ", "wooden ") for names in ABSENT for name in names]
    return Workload([(_picture(), [*LABELS, *absent])])


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "picture": lambda: Workload([(_picture(), list(LABELS))]),
    "prompts": _prompts,
    "queue": _queue,
    "screen": lambda: Workload([(_screen(), ["circle"])]),
    "screen-again": lambda: Workload([(_screen(), ["square"])], earlier=[(_screen(), ["circle"])]),
    "labels": _labels,
}
