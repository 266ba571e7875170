"""One thing found."""

from dataclasses import dataclass, replace

WHOLE_IMAGE_SHARE = 0.85  # of the area; the published false boxes cover from this much to all of it


@dataclass(frozen=True)
class Detection:
    label: str  # the class asked for, or else the model's own words
    coordinates: tuple[float, ...]  # pixels: x1, y1, x2, y2 of a box, or x, y of a point
    confidence: float | None = None  # None where the probabilities are unknown, as for a parsed string
    class_id: int | None = None
    spelling: str = ""  # the label as the model wrote it
    whole_image: bool = False  # the model often gives such a box when it should have said None

    @property
    def is_point(self) -> bool:
        return len(self.coordinates) == 2

    @property
    def centre(self) -> tuple[float, float]:
        return (self.coordinates[0] + self.coordinates[-2]) / 2, (self.coordinates[1] + self.coordinates[-1]) / 2

    def moved(self, right: float, down: float) -> "Detection":
        shifts = (right, down) * (len(self.coordinates) // 2)
        return replace(self, coordinates=tuple(at + shift for at, shift in zip(self.coordinates, shifts, strict=True)))


@dataclass(frozen=True)
class TokenDetail:
    """A token's probability before penalty, temperature and truncation, and its best rivals."""

    token_id: int
    text: str
    probability: float
    alternatives: tuple["TokenDetail", ...] = ()
