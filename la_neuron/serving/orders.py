"""One image and its queries: checked in the front, and run by one replica."""

from dataclasses import dataclass, field

from la_neuron.inputs.images import opened
from la_neuron.inputs.pages import DEFAULT_DPI, SNIFFED_BYTES, kind_of
from la_neuron.inputs.resizing import Size
from la_neuron.inputs.tiles import tile_count
from la_neuron.serving.schema import HuggingFaceParameters
from la_neuron.tasks.inquiry import prompt_count
from la_neuron.tasks.question import Question
from la_neuron.tasks.settings import Settings

BYTES_PER_PIXEL = 4  # Pillow pads RGB
TILE_BYTES_PER_PIXEL = 7  # the crop, and the model's copy of it
MAX_CALLS_AT_ONCE = 4


@dataclass(frozen=True)
class Query:
    question: Question  # a visual prompt's is made in the replica, as its examples need decoding
    settings: Settings
    examples: list[bytes] = field(default_factory=list, repr=False)
    box: tuple[float, float, float, float] | None = None


@dataclass(frozen=True)
class Order:
    image: bytes = field(repr=False)
    queries: list[Query]
    listed: bool = False  # the request had `queries`, so its reply is a list however short
    stream: bool = False
    id: int | str | None = None
    dpi: float = DEFAULT_DPI
    hugging_face: HuggingFaceParameters | None = None

    @property
    def is_document(self) -> bool:
        """A TIFF may have pages too. The Hugging Face reply has no place for them, so there it is one image."""
        return kind_of(self.image[:SNIFFED_BYTES]) in ("pdf", "tiff") and not self.hugging_face


@dataclass(frozen=True)
class Cost:
    prompts: int
    decoded_bytes: int


def image_size(image: bytes, name: str = "the image") -> Size:
    with opened(image, name) as header:
        return header.size


def cost_of(order: Order, size: Size, pages: int = 1) -> Cost:
    """From headers alone. `size` is the image's, or the largest page's."""
    prompts = pages * sum(prompt_count(size, query.question, query.settings) for query in order.queries)
    pictures = BYTES_PER_PIXEL * size[0] * size[1] * min(pages, MAX_CALLS_AT_ONCE)
    calls = sorted([_own_bytes(query, size) for query in order.queries] * min(pages, MAX_CALLS_AT_ONCE))
    return Cost(prompts, pictures + sum(calls[-MAX_CALLS_AT_ONCE:]))


def _own_bytes(query: Query, size: Size) -> int:
    sizes = [image_size(example, "an example") for example in query.examples] + ([size] if query.box else [])
    held = BYTES_PER_PIXEL * sum(width * height for width, height in sizes)
    if tile := query.settings.tile:
        tiles = tile_count(size, tile, query.settings.tile_overlap)
        held += TILE_BYTES_PER_PIXEL * tiles * min(tile, size[0]) * min(tile, size[1])
    return held


def calls_at_once(slots: int) -> int:
    """For one request. The engine shares slots fairly between calls, so this keeps it fair between requests."""
    return min(max(1, slots // 2), MAX_CALLS_AT_ONCE)
