"""The demo model: a 3 MB checkpoint in the release's layout that knows four coloured shapes."""

from pathlib import Path

from PIL import Image

CHECKPOINT = Path(__file__).parent / "model"
SAMPLE_PICTURE = Path(__file__).parent / "sample.png"
LABELS = ("circle", "square", "triangle", "diamond")


def sample_requests() -> list[tuple[Image.Image, tuple[str, ...]]]:
    """(image, labels) pairs of several sizes, two of them on one image."""
    with Image.open(SAMPLE_PICTURE) as file:
        picture = file.convert("RGB")
    wide = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((336, 224))
    return [(picture, LABELS), (picture, LABELS[:1]), (wide, LABELS[::-1])]
