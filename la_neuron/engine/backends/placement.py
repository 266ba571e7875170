"""Where an uncompiled model runs: on which device and back end, in which dtype, and within which limits."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from textwrap import shorten
from typing import Any

import torch

from la_neuron.core.errors import DeviceError, LaNeuronWarning, PassError, SettingsError
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.core.settings import AUTO, FEATURE_CACHE_BYTES
from la_neuron.core.validation import validated
from la_neuron.engine.artifact.manifest import checked_dtype
from la_neuron.engine.backends.base import Backend
from la_neuron.engine.backends.cpu import CpuBackend, fastest_dtype
from la_neuron.engine.backends.cuda import memory
from la_neuron.engine.backends.cuda.card import Card, free_bytes, take_share
from la_neuron.engine.backends.eager import PlainBackend
from la_neuron.engine.checkpoint.config import MAX_SEQUENCE, ModelConfig
from la_neuron.engine.checkpoint.demo import DEMO_PATCHES, is_demo_model
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.profiles import MAX_PATCHES, MAX_WINDOW_ROWS, Profile

CPU_PATCHES = 4096  # the checkpoint's own limit would keep a laptop busy for many minutes a photo
EAGER_CHUNK_ROWS = 512
OLDEST_TUNED = (8, 0)  # flash attention and bfloat16 begin there
OTHER_USERS = "Close other detectors and programs that use the card"


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: str
    quantize: str | None
    limits: Profile
    is_tuned: bool = False  # the CUDA back end, and not plain PyTorch

    @property
    def options(self) -> dict[str, Any]:
        """Those of `NeuronDetector.open` that keep its answers the same, whatever memory is free by then."""
        return {
            "device": self.device,
            "dtype": self.dtype,
            "max_patches": self.limits.patches[-1],
            "quantize": self.quantize,
        }

    def load(self, source: ModelSource) -> Backend:
        try:
            with torch.inference_mode(False):  # the caller's would make tensors that other threads cannot write
                backend = self._backend(source)
        except (torch.OutOfMemoryError, PassError):
            raise DeviceError(
                f"the model does not fit in the memory of {self.device}. {OTHER_USERS}, or try fewer slots, a lower "
                "max_patches, or quantize int8"
            ) from None
        # Free memory sets the slots' length, and must not also change an image's size unrecorded.
        backend.prompt_room = self.limits.model_copy(update={"cache_length": (MAX_SEQUENCE,)}).prompt_room
        return backend

    def _backend(self, source: ModelSource) -> Backend:
        if is_cpu(self.device):
            return CpuBackend(source, self.dtype, self.limits, self.quantize)
        if not self.is_tuned:
            return PlainBackend(source, self.device, self.dtype, self.limits, self.quantize)
        from la_neuron.engine.backends.cuda.backend import CudaBackend  # it imports Triton

        return CudaBackend(source, Card(self.device), self.dtype, self.limits, self.quantize)


def is_cpu(device: object) -> bool:
    """By its name alone: the device may be on another machine."""
    return str(device).partition(":")[0] == "cpu"


def eager_profile(device: str, max_patches: int | None, slots: int | None) -> Profile:
    """For a device whose free memory is not known."""
    on_cpu = is_cpu(device)
    if max_patches is None:
        max_patches = CPU_PATCHES if on_cpu else MAX_PATCHES
    limits = {
        "patches": [max_patches - max_patches % PATCHES_PER_TOKEN if isinstance(max_patches, int) else max_patches],
        "context_rows": [EAGER_CHUNK_ROWS],
        "window_rows": [MAX_WINDOW_ROWS],
        "cache_length": [MAX_SEQUENCE],
        "slots": slots or (8 if on_cpu else 4),  # only the CPU leaves unused slots unpaid for
        "answer_tokens": memory.ANSWER_TOKENS,
    }
    return validated(Profile, limits, SettingsError, "max_patches or slots")


@dataclass(frozen=True)
class Wishes:
    """What the user asked for. None leaves it to the device."""

    dtype: str | None = None
    max_patches: int | None = None
    slots: int | None = None
    quantize: str | None = None
    feature_cache_bytes: int = FEATURE_CACHE_BYTES

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Wishes":
        """From the options of `NeuronDetector.open`."""
        wishes = cls(**{each.name: options[each.name] for each in fields(cls) if each.name in options})
        if wishes.quantize not in (None, "int8"):
            raise SettingsError(f"quantize should be 'int8' or None, not {wishes.quantize!r:.40}")
        return wishes if wishes.dtype is None else replace(wishes, dtype=checked_dtype(wishes.dtype))

    def suited_to(self, config: ModelConfig) -> "Wishes":
        return replace(self, max_patches=DEMO_PATCHES) if self.max_patches is None and is_demo_model(config) else self

    def placed_unseen(self, device: str, config: ModelConfig) -> Placement:
        """Without asking the device anything."""
        limits = eager_profile(device, self.suited_to(config).max_patches, self.slots)
        dtype = self.dtype or (fastest_dtype(config) if is_cpu(device) else "bfloat16")
        return Placement(device, dtype, self.quantize, limits)


def place(config: ModelConfig, device: object, wishes: Wishes) -> Placement:
    """`auto` is the first NVIDIA card that can run the model, and otherwise the CPU."""
    wishes = wishes.suited_to(config)
    if str(device) == AUTO:
        if torch.cuda.is_available():
            with falling_back(AUTO):
                return next(_cards_with_room(config, _all_cards(), wishes))
        device = "cpu"
    placement = wishes.placed_unseen(str(device), config)
    if is_cpu(device) or not (name := usable_device(device)).startswith("cuda"):
        return placement
    if obstacle := tuning_obstacle(name):
        warnings.warn(f"{name} runs plain PyTorch, which is several times slower: {obstacle}", LaNeuronWarning, 2)
    max_patches = None if wishes.max_patches is None else placement.limits.patches[-1]
    footprint = memory.Footprint(
        config, placement.dtype, wishes.quantize, max_patches, wishes.slots, not obstacle, wishes.feature_cache_bytes
    )
    if (fit := footprint.fit(free := free_bytes(name))) is None:
        raise DeviceError(_too_small(name, free, footprint))
    sizes = {"patches": (fit.patches,), "slots": fit.slots, "cache_length": (fit.cache_length,)}
    limits = placement.limits.model_copy(update=sizes | ({} if obstacle else {"context_rows": (memory.CHUNK_ROWS,)}))
    return Placement(name, placement.dtype, wishes.quantize, limits, is_tuned=not obstacle)


def _all_cards() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count() or 1)]


def _cards_with_room(config: ModelConfig, cards: list[str], wishes: Wishes) -> Iterator[Placement]:
    """At its end it warns of the others, or raises if none had room."""
    faults, has_room = [], False
    for card in cards:
        try:
            placement = place(config, card, wishes)
        except DeviceError as fault:
            faults.append(fault)
        else:
            has_room = True
            yield placement
    if not has_room:
        raise faults[0]
    for each in faults:
        warnings.warn(f"a card is left out: {each}", LaNeuronWarning, stacklevel=2)


def load(source: ModelSource, device: object, wishes: Wishes) -> Backend:
    placement = place(source.config, device, wishes)
    with falling_back("cpu" if is_cpu(placement.device) else str(device)):  # the fit was only an estimate
        return placement.load(source)
    return place(source.config, "cpu", wishes).load(source)


@contextmanager
def falling_back(device: str) -> Iterator[None]:
    """With `auto`, a card that cannot run the model is only a warning, and the code after this block takes the CPU."""
    try:
        yield
    except DeviceError as error:
        if device != AUTO:
            raise
        warnings.warn(f"the model runs on the CPU, which is far slower: {error}", LaNeuronWarning, stacklevel=3)


def _too_small(device: str, free: int, footprint: memory.Footprint) -> str:
    """Names the changes that would make it fit. Those that keep the answers come first."""
    fault = (
        f"{device} has {free / memory.GIB:.2f} GiB free, and the model needs about {footprint.least / memory.GIB:.2f}"
    )
    cures: dict[str, dict[str, Any]] = {
        "fewer --slots": {"slots": None},
        "--dtype bfloat16": {"dtype": "bfloat16"},
        "a lower --max-patches": {"max_patches": None},
        "--quantize int8": {"quantize": "int8"},
    }
    flags: list[str] = []
    for flag, change in cures.items():
        if (smaller := replace(footprint, **change)).least < footprint.least:
            footprint, flags = smaller, [*flags, flag]
        if footprint.least <= free:
            return f"{fault}. {OTHER_USERS}, or try {' and '.join(flags)}"
    least = f"Even with --quantize int8 it needs {footprint.least / memory.GIB:.1f}"
    return f"{fault}. {least}. {OTHER_USERS}, or use a larger one or --device cpu"


def share_cards(
    config: ModelConfig, device: str, replicas: int | None, wishes: Wishes
) -> list[tuple[Placement, float]]:
    """Each replica's place, and the share of that card's memory which it may take. By default each card gets one.

    It opens every card, which holds memory there until the process ends.
    """
    cards = [each.device for each in _cards_with_room(config, [device] if ":" in device else _all_cards(), wishes)]
    dealt = Counter(cards[at % len(cards)] for at in range(replicas or len(cards)))
    return [each for card, count in dealt.items() for each in _share_card(config, card, count, wishes, device == AUTO)]


def _share_card(
    config: ModelConfig, card: str, count: int, wishes: Wishes, may_be_fewer: bool
) -> list[tuple[Placement, float]]:
    free, total = torch.cuda.mem_get_info(card)
    for fitting in range(count, 0, -1):
        share = 1.0 if fitting == 1 else max(0, free - (fitting - 1) * memory.CONTEXT_BYTES) / fitting / total
        take_share(card, share)
        with suppress(DeviceError):
            placement = place(config, card, wishes)
            break
    else:
        raise DeviceError(f"{card} no longer has room for the model. {OTHER_USERS}")
    if fitting < count:
        shortage = f"{card} has {free / memory.GIB:.1f} GiB free, which holds only {fitting} of {count} replicas"
        if not may_be_fewer:
            raise DeviceError(f"{shortage}. Ask for fewer")
        warnings.warn(f"{shortage}, so the others are not started", LaNeuronWarning, stacklevel=2)
    return [(placement, share)] * fitting


def usable_device(name: Any) -> str:
    """Its full name, with a card's number."""
    try:
        return str(torch.zeros(1, device=torch.device(name)).add_(1).device)
    except (RuntimeError, AssertionError, ImportError, TypeError) as cause:
        reason = shorten(str(cause).partition("\n")[0], 150, placeholder="..")
        raise DeviceError(
            f"PyTorch cannot use the device {str(name)!r}: {reason}. The usual devices are 'auto', 'cpu', 'cuda' and "
            "a card by its number, such as 'cuda:1'"
        ) from None


def tuning_obstacle(device: str) -> str | None:
    """Why the CUDA back end cannot run on this card, if it cannot."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_TUNED:
        name = torch.cuda.get_device_name(device)
        return f"the fast path needs an NVIDIA card of the Ampere generation or later, not a {name}"
    try:
        _try_triton(device)
    except Exception as cause:  # Triton builds its launchers when they are first used, and fails in many ways
        reason = str(cause).partition("\n")[0][:200]
        return f"Triton does not work ({reason}). It comes with PyTorch on Linux, and needs gcc and Python's headers"
    return None


def _try_triton(device: str) -> None:
    from la_neuron.engine.backends.cuda import kernels

    with torch.cuda.device(device):
        kernels.gate(*torch.zeros(2, 16, device=device))
