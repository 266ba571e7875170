"""What can be compiled for: the targets, their chips and their instances, from AWS's documentation."""

import ctypes
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    """The figures are one core's, as a program sees it: a Trainium2 core is a logical one, made of two."""

    platform: str  # the compiler's name for it
    cores: int
    core_memory_bytes: int
    bytes_per_second: float
    operations_per_second: dict[str, float]
    elements_per_second: float  # through its vector engine, in float32
    physical_per_logical_core: int = 1


@dataclass(frozen=True)
class Target:
    backend: str  # the one that new builds get
    chip: Chip | None  # None: the host's own processor
    dtype: str  # the default
    degrees: tuple[int, ...]  # of tensor parallelism, that the runtime allows and that divide the model's 16 heads


NEURON_CORE_V2 = Chip("trn1", 2, 16 * 2**30, 410 * 2**30, {"bfloat16": 95e12, "float32": 23.75e12}, 128 * 1.12e9)
TRAINIUM2 = Chip("trn2", 4, 24 * 2**30, 725e9, {"bfloat16": 166.75e12, "float32": 45.25e12}, 2 * 256 * 0.96e9, 2)
TARGETS = {
    "cpu": Target("xla", None, "float32", (1,)),
    "inf2": Target("neuron", NEURON_CORE_V2, "bfloat16", (1, 2, 4, 8)),
    "trn1": Target("neuron", NEURON_CORE_V2, "bfloat16", (1, 2, 8)),
    "trn2": Target("neuron", TRAINIUM2, "bfloat16", (1, 2, 4, 8, 16)),
}
DEFAULT_TARGET, DEFAULT_NEURON_TARGET = "cpu", "inf2"
CHIPS = {name: target.chip for name, target in TARGETS.items() if target.chip}

# For each operation of a row in the real model's layers: the head's operations, and the summary's swept logits.
# The second is the cost model's 22 sweeps of 153,600 logits, over two operations for each of 2.77 billion weights.
HEAD_SHARE, SUMMARY_SHARE = 0.11, 6.1e-4


@dataclass(frozen=True)
class PassCost:
    """Roughly, the time of a decoder pass, in units of the time that the arithmetic of one row takes."""

    fixed_rows: float = 0  # a CPU reads the weights and then computes, so every pass pays for the reading
    free_rows: float = 0  # an accelerator computes this many rows while it reads the weights
    summary_rows: float = 0  # for each row of logits. The summary starts when the head has ended, so nothing hides it

    def __call__(self, rows: float, logit_rows: float = 0) -> float:
        return self.fixed_rows + max(self.free_rows, rows + HEAD_SHARE * logit_rows) + self.summary_rows * logit_rows


CPU_PASS_COST = PassCost(fixed_rows=16)  # in any dtype
GPU_PASS_COST = PassCost(fixed_rows=100, free_rows=128)  # fitted to the decoder's matrix products alone, on an H200


def has_nvidia_driver() -> bool:
    """One whose cards are all hidden does not count. It needs no torch, which takes seconds to import."""
    try:
        return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@dataclass(frozen=True)
class Instance:
    chip: str
    cores: int
    dollars_per_hour: float | None  # on EC2
    sagemaker_dollars_per_hour: float | None = None


# On-demand prices, from fmbench/configs/pricing_fallback.yml in aws-samples/foundation-model-benchmarking-tool. That
# has none for trn1.2xlarge, whose price is an undated one from optimum-neuron's notebooks. Prices differ by region.
PRICES_DATED = "January 2025"
HOURS_PER_MONTH = 730
INSTANCES = {
    "inf2.xlarge": Instance("inf2", 2, 0.76, 0.99),
    "inf2.8xlarge": Instance("inf2", 2, 1.97, 2.36),
    "inf2.24xlarge": Instance("inf2", 12, 6.49, 7.79),
    "inf2.48xlarge": Instance("inf2", 24, 12.98, 15.58),
    "trn1.2xlarge": Instance("trn1", 2, 1.34),
    "trn1.32xlarge": Instance("trn1", 32, 21.50, 28.50),
    "trn2.3xlarge": Instance("trn2", 4, None),
    "trn2.48xlarge": Instance("trn2", 64, None),
}
