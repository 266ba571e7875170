"""`doctor` on a machine with NVIDIA's driver: which cards can run the model, and whether their answers are right."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from la_neuron import demo
from la_neuron.cli.tools.doctor import Finding
from la_neuron.cli.tools.verify import LIMITS, SETTINGS, mean_box_iou
from la_neuron.core.errors import DeviceError, LaNeuronError, LaNeuronWarning
from la_neuron.core.results.result import Result
from la_neuron.engine.backends.cuda.card import free_bytes
from la_neuron.engine.backends.cuda.memory import GIB
from la_neuron.engine.backends.eager import EagerBackend
from la_neuron.engine.backends.placement import Wishes, eager_profile, place, tuning_obstacle, usable_device
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.detector import NeuronDetector

SELF_TESTS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
}


def examine_cards(with_self_test: bool) -> Iterator[Finding]:
    if not torch.cuda.is_available():
        cure = "Check `nvidia-smi`, CUDA_VISIBLE_DEVICES and the driver's age. A container needs --gpus all"
        if not torch.version.cuda:
            cure = "It was built without CUDA: install PyTorch's CUDA build"
        yield Finding(
            "FAIL", "GPU", f"NVIDIA's driver is installed, but PyTorch {torch.__version__} sees no card. {cure}"
        )
    for index in range(torch.cuda.device_count()):
        try:
            card = usable_device(f"cuda:{index}")
        except DeviceError as error:
            yield Finding("FAIL", f"cuda:{index}", str(error))
            continue
        yield Finding("ok", card, f"{torch.cuda.get_device_name(card)}, with {free_bytes(card) / GIB:.1f} GiB free")
        if obstacle := tuning_obstacle(card):
            yield Finding("note", card, f"it runs plain PyTorch, which is several times slower: {obstacle}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LaNeuronWarning)
            findings = [_examine_memory(card), *([self_test(card)] if with_self_test else [])]
        yield from findings


def _examine_memory(card: str) -> Finding:
    try:
        limits = place(RELEASE, card, Wishes()).limits
    except DeviceError as error:
        return Finding("note", "memory", f"for the real model, {error}")
    patches = min(limits.patches[-1], RELEASE.preprocessor.in_token_limit)
    return Finding("ok", "memory", f"the real model gets {limits.slots} slots, and images of up to {patches:,} patches")


def self_test(card: str) -> Finding:
    """The demo model as that card runs it, against the plain modules in float32 on the CPU."""
    plain = EagerBackend(Checkpoint(demo.CHECKPOINT), "float32", eager_profile("cpu", None, None))
    expected, overlaps = _answers(NeuronDetector(plain)), {}
    for name, options in SELF_TESTS.items():
        try:
            found = _answers(
                NeuronDetector.from_checkpoint(demo.CHECKPOINT, card, max_patches=4096, slots=8, **options)
            )
        except LaNeuronError as error:
            return Finding("FAIL", "self-test", f"in {name}, {error}")
        overlaps[name] = mean_box_iou(found, expected)
        has_other_tokens = name == "float32" and [each.token_ids for each in found] != [
            each.token_ids for each in expected
        ]
        if has_other_tokens or overlaps[name] < LIMITS[name].box_iou:
            fault = f"in {name}, {card} gives other answers than plain PyTorch, with a box IoU of {overlaps[name]:.3f}"
            return Finding("FAIL", "self-test", f"{fault}. Please report this, and meanwhile use --device cpu")
    listed = ", ".join(f"{overlap:.3f} in {name}" for name, overlap in overlaps.items())
    return Finding("ok", "self-test", f"the demo model's boxes have an IoU with plain PyTorch's of {listed}")


def _answers(detector: NeuronDetector) -> list[Result]:
    """Each image is asked about twice, so that a slot is copied too."""
    requests = [(image, some) for image, labels in demo.sample_requests() for some in (labels, labels[::-1])]
    with detector:
        return detector.detect_batch(requests, progress=False, **SETTINGS)
