"""Inferentia2 and Trainium1, from AWS's documentation. The two chips have the same cores and memory."""

from dataclasses import dataclass

CORES_PER_CHIP = 2
CORE_MEMORY_BYTES = 16 * 2**30
CORE_BYTES_PER_SECOND = 410 * 2**30
CORE_OPERATIONS_PER_SECOND = {"bfloat16": 95e12, "float32": 23.75e12}
TENSOR_PARALLEL_DEGREES = {"cpu": (1,), "inf2": (1, 2, 4, 8), "trn1": (1, 2, 8)}


@dataclass(frozen=True)
class Instance:
    chip: str
    cores: int
    host_gib: int
    dollars_per_hour: float  # EC2 on demand, undated; prices differ by region, and SageMaker's are higher


INSTANCES = {
    "inf2.xlarge": Instance("inf2", 2, 16, 0.76),
    "inf2.8xlarge": Instance("inf2", 2, 128, 1.97),
    "inf2.24xlarge": Instance("inf2", 12, 384, 6.49),
    "inf2.48xlarge": Instance("inf2", 24, 768, 12.98),
    "trn1.2xlarge": Instance("trn1", 2, 32, 1.34),
    "trn1.32xlarge": Instance("trn1", 32, 512, 21.50),
}
