"""The demo model: a 3 MB checkpoint in the release's layout that knows four coloured shapes."""

from functools import cache
from pathlib import Path

from PIL import Image

from la_neuron.checkpoint.config import ModelConfig, read_config

CHECKPOINT = Path(__file__).parent / "model"
SAMPLE_PICTURE = Path(__file__).parent / "sample.png"
LABELS = ("circle", "square", "triangle", "diamond")


def sample_requests() -> list[tuple[Image.Image, tuple[str, ...]]]:
    """(image, labels) pairs of several sizes, two of them on one image."""
    with Image.open(SAMPLE_PICTURE) as file:
        picture = file.convert("RGB")
    wide = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((336, 224))
    return [(picture, LABELS), (picture, LABELS[:1]), (wide, LABELS[::-1])]


@cache
def _demo_config() -> ModelConfig:
    return read_config(CHECKPOINT)


def is_demo_model(config: ModelConfig) -> bool:
    """True of a shallow build of it too."""
    return config.with_layers(1) == _demo_config().with_layers(1)


def notices(config: ModelConfig, labels: list[str]) -> list[str]:
    unknown = [label for label in labels if not any(known in label for known in LABELS)]
    if not unknown or not is_demo_model(config):
        return []
    return [
        f"the demo model knows only {', '.join(LABELS)}, so its answer for {', '.join(map(repr, unknown[:5]))} means "
        "nothing. For other things, use nvidia/LocateAnything-3B"
    ]
