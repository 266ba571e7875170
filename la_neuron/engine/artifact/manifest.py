"""manifest.json: what an artifact is, and what each of its files should be. docs/reference/formats.md describes it."""

import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, model_validator

from la_neuron.core.errors import ArtifactError, SettingsError
from la_neuron.core.storage.files import sha256_of
from la_neuron.core.validation import Schema, read_json_object, validated
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.graphs import DTYPE_BYTES, GraphPlan
from la_neuron.engine.hardware import CPU_PASS_COST, SUMMARY_SHARE, TARGETS, Chip, PassCost
from la_neuron.engine.profiles import Profile

MANIFEST = "manifest.json"
UPLOADING = ".la-neuron-uploading"  # in S3, it lists an artifact's files while they have no manifest
FORMAT = "la-neuron-artifact"
FORMAT_VERSION = 3
OLDEST_GRAPHS = 2  # format 1's take inputs that the engine no longer makes. Its weights are enough to make new ones

Dtype = Literal["float32", "bfloat16"]


def checked_dtype(dtype: object) -> Dtype:
    """Takes a name or a torch dtype."""
    name = str(dtype).removeprefix("torch.")
    if name in ("float32", "fp32"):
        return "float32"
    if name in ("bfloat16", "bf16"):
        return "bfloat16"
    if name in ("float16", "fp16", "half"):
        raise SettingsError("float16 is not supported: its range is too narrow for this model. Use bfloat16 or float32")
    raise SettingsError(f"unknown dtype {name!r}. Use bfloat16 or float32")


def _inside(name: str) -> str:
    if name.startswith("/") or "\0" in name or ".." in PurePosixPath(name).parts:
        raise ValueError("a file's name should stay inside the artifact")
    return name


class FileRecord(Schema):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        return cls(size=path.stat().st_size, sha256=sha256_of(path))


class SourceRecord(Schema):
    name: str
    fingerprint: str


class Build(Schema):
    """Everything that decides what the graphs are."""

    target: str
    backend: str
    dtype: Dtype
    tensor_parallel: Literal[1, 2, 4, 8, 16] = 1
    quantize: Literal["int8"] | None = None
    logit_summary: bool = True
    slot_copy: bool = True  # whether there is a graph that copies a prefix from one slot to another
    buckets: Profile
    model: ModelConfig

    @model_validator(mode="before")
    @classmethod
    def _name_the_backend(cls, data: Any) -> Any:
        target = data.get("target")
        if not isinstance(target, str) or target not in TARGETS:
            raise ValueError(f"the target {target!r:.40} is unknown. If a newer la-neuron wrote it, upgrade")
        return {"backend": TARGETS[target].backend} | data

    @property
    def chip(self) -> Chip | None:
        """None if it runs on the host's processor."""
        return TARGETS[self.target].chip

    @property
    def pass_cost(self) -> PassCost:
        if (chip := self.chip) is None:
            return CPU_PASS_COST
        weight_bytes = 1 if self.quantize else DTYPE_BYTES[self.dtype]
        rate = chip.operations_per_second[self.dtype]
        return PassCost(
            free_rows=weight_bytes / chip.bytes_per_second * rate / 2,
            summary_rows=self.logit_summary * SUMMARY_SHARE * rate / chip.elements_per_second,
        )

    @property
    def plan(self) -> GraphPlan:
        return GraphPlan(self.buckets, self.slot_copy)


class Manifest(Build):
    format: Literal["la-neuron-artifact"] = "la-neuron-artifact"
    format_version: Literal[1, 2, 3] = 3
    versions: dict[str, str]
    source: SourceRecord
    files: dict[Annotated[str, AfterValidator(_inside)], FileRecord]

    @property
    def has_current_graphs(self) -> bool:
        """Only those can go into a new artifact."""
        return self.format_version == FORMAT_VERSION

    @property
    def has_runnable_graphs(self) -> bool:
        return self.format_version >= OLDEST_GRAPHS

    @property
    def build(self) -> Build:
        return Build(**{field: getattr(self, field) for field in Build.model_fields})


def is_artifact(folder: Path) -> bool:
    """Also true of one that is damaged or newer, so long as its manifest still starts as ours do."""
    try:
        with (folder / MANIFEST).open("rb") as file:
            return f'"{FORMAT}"'.encode() in file.read(2**24)
    except (OSError, ValueError):
        return False


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / "config.json").exists():
            raise ArtifactError(
                f"{folder} is a checkpoint, not a compiled artifact. Compile it, or use NeuronDetector.from_checkpoint"
            )
        problem = f"{folder} has no {MANIFEST}" if folder.is_dir() else f"there is no folder {folder}"
        raise ArtifactError(f"{problem}. Give the folder that `la-neuron compile` wrote")
    data = read_json_object(path, ArtifactError)
    version = data.get("format_version")
    if data.get("format") != FORMAT:
        raise ArtifactError(f"{path} is not a la-neuron manifest. Give the folder that `la-neuron compile` wrote")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ArtifactError(
            f"{folder} was written by a newer la-neuron: its format version is {version}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade la-neuron, or compile the checkpoint again"
        )
    if version == 1:  # it names no back end
        data["backend"] = "xla" if data.get("target") == "cpu" else "neuron"
    return validated(Manifest, data, ArtifactError, f"{path} is damaged")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    # The format comes first, so that a manifest that is cut short can still be recognised and replaced.
    data = {"format": FORMAT, "format_version": FORMAT_VERSION} | manifest.model_dump(mode="json")
    (folder / MANIFEST).write_text(json.dumps(data, indent=1), encoding="utf-8")
