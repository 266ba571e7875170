"""Generated pictures of coloured shapes with known boxes: what the demo model learns from and is measured on."""

import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

COLOURS = {"circle": (220, 40, 40), "square": (40, 170, 60), "triangle": (40, 70, 220), "diamond": (235, 200, 30)}
KINDS = list(COLOURS)
SIDE_SHARES = (0.16, 0.38)  # of the picture's side, unless a scene asks for one size
GAP_SHARE = 0.02
TRIES_PER_SHAPE = 6

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Shape:
    kind: str
    box: Box  # pixels: x1, y1, x2, y2


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    shapes: list[Shape]  # by left edge, which is the order that the model names them in


def make_scene(rng: random.Random, size: tuple[int, int], count: int, side: int | None = None) -> Scene:
    """Up to `count` shapes that do not touch, on a pale ground. With `side`, each is that many pixels across."""
    gap = (side / 10, side / 10) if side else (GAP_SHARE * size[0], GAP_SHARE * size[1])
    shapes: list[Shape] = []
    for _ in range(count * TRIES_PER_SHAPE):
        width, height = (side or rng.uniform(*SIDE_SHARES) * length for length in size)
        left, top = rng.uniform(0, size[0] - width), rng.uniform(0, size[1] - height)
        box = (left, top, left + width, top + height)
        if len(shapes) < count and not any(_touch(box, other.box, gap) for other in shapes):
            shapes.append(Shape(rng.choice(KINDS), box))
    return draw_scene(rng, size, shapes)


def draw_scene(rng: random.Random, size: tuple[int, int], shapes: list[Shape]) -> Scene:
    grey = rng.randint(170, 255)
    image = Image.new("RGB", size, _varied(rng, (grey, grey, grey), 12))
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        _draw(pen, shape, _varied(rng, COLOURS[shape.kind], 25))
    return Scene(image, sorted(shapes, key=lambda shape: shape.box))


def _touch(first: Box, second: Box, gap: tuple[float, float]) -> bool:
    return all(first[at] < second[at + 2] + gap[at] and second[at] < first[at + 2] + gap[at] for at in (0, 1))


def _varied(rng: random.Random, colour: tuple[int, int, int], spread: int) -> tuple[int, ...]:
    return tuple(min(255, max(0, channel + rng.randint(-spread, spread))) for channel in colour)


def _draw(pen: ImageDraw.ImageDraw, shape: Shape, fill: tuple[int, ...]) -> None:
    left, top, right, bottom = shape.box
    right, bottom = right - 1, bottom - 1  # Pillow includes the last pixel
    x, y = (left + right) / 2, (top + bottom) / 2
    if shape.kind == "circle":
        pen.ellipse((left, top, right, bottom), fill)
    elif shape.kind == "square":
        pen.rectangle((left, top, right, bottom), fill)
    elif shape.kind == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (x, top)], fill)
    else:
        pen.polygon([(left, y), (x, top), (right, y), (x, bottom)], fill)
