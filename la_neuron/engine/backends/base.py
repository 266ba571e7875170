"""All that the engine knows of a device. The engine says what to compute, and the back end decides the layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from la_neuron.core.errors import DeviceError, PassError
from la_neuron.core.images.sizing import ModelImage
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.decoding.sequence import Step
from la_neuron.engine.graphs import Graph
from la_neuron.engine.hardware import PassCost
from la_neuron.engine.profiles import Profile

# A pass touches the device only inside its turn, which begins when the pass before it has left its own. It makes its
# inputs before the turn, and if the device has a queue, it waits for its outputs after it.
Turn = AbstractContextManager[None]
ANY_TIME: Turn = nullcontext()


class Features(Protocol):
    """A handle to an image's features, [tokens, width]. They stay where the back end that made them keeps them."""

    @property
    def nbytes(self) -> int: ...


class Entry(NamedTuple):
    """One request's part in a decoder pass."""

    slot: int
    step: Step
    temperature: float = 1.0
    is_prefill: bool = False
    images: Sequence[tuple[int, Features]] = ()  # each one that the step touches, with the position of its first token


class SlotCopy(NamedTuple):
    source: int
    slot: int
    length: int


class Timed(NamedTuple):
    graph: Graph
    seconds: float  # on the device


@dataclass
class VisionOutput:
    ran: Timed
    features: list[Features]
    non_finite: list[int]  # the images, by number, whose features hold NaN or infinity


@dataclass
class DecoderOutput:
    ran: Timed
    copies: list[Timed]
    logits: np.ndarray  # the summary of each entry's logit rows, one entry after another
    fetch_row: Callable[[int], np.ndarray] | None  # one of those rows in full. None if `logits` are full already
    non_finite: list[int]  # the entries, by number, whose logits hold NaN or infinity


class Backend(ABC):
    """A `DeviceError` means a dead device. Any other error fails one pass."""

    survives_fork = False  # whether a process that is forked before the first pass can use it
    quantize: str | None = None  # as it is loaded; an artifact's weights may be stored so besides
    pass_cost = PassCost(free_rows=200)  # of an accelerator whose rates are not known
    takes_any_image = False  # whether the profile's largest image is only a default
    passes_in_flight = 1  # with more, each is run from a thread of its own
    # Whether each entry reads its own slot. Otherwise prompts share a pass only if they go on from the same prefix.
    is_ragged = False

    def __init__(self, name: str, source: ModelSource, profile: Profile, dtype: str = "float32") -> None:
        self.name = name
        self.source = source
        self.profile = profile
        self.dtype = dtype
        self.prompt_room = profile.prompt_room  # images are scaled down to keep a prompt within it

    @property
    def copies_slots(self) -> bool:
        return True

    @property
    def batch_widths(self) -> list[int]:
        """A decode pass is cheaper if all its slots are below one of these."""
        return [self.profile.slots]

    def vision_share(self, image: ModelImage) -> float:
        """How much of a vision pass the image takes. Images share a pass for as long as that adds up to at most 1."""
        return 1.0

    @abstractmethod
    def cost(self, entries: Sequence[Entry]) -> float | None:
        """Of one pass, in the units of `pass_cost`. None if no graph holds these together."""

    @abstractmethod
    def run_vision(self, images: Sequence[ModelImage], turn: Turn = ANY_TIME) -> VisionOutput: ...

    @abstractmethod
    def run_decoder(
        self, entries: Sequence[Entry], copies: Sequence[SlotCopy] = (), turn: Turn = ANY_TIME
    ) -> DecoderOutput:
        """The copies come first, in order. An entry may spoil its slot from the end of its step on."""

    @abstractmethod
    def read_features(self, features: Features) -> np.ndarray:
        """Brings them to the host, as float32. An entry takes such an array in place of the handle."""

    @abstractmethod
    def clear_cache(self) -> None:
        """Zeroes the KV cache, as a NaN spreads even from an entry that is masked. No pass may be in flight."""

    def release(self) -> None:  # noqa: B027
        """Gives a shared device's memory back now. Nothing runs after this."""


@contextmanager
def on_device() -> Iterator[None]:
    """Only what a device's own library raises can mean that it is dead."""
    try:
        yield
    except (PassError, DeviceError):
        raise
    except Exception as cause:
        raise DeviceError(str(cause)) from cause
