"""A compiled artifact's folder: reading it, and writing it so that a kill leaves the old one or the new."""

from __future__ import annotations

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from la_neuron.core.errors import ArtifactError, LaNeuronWarning
from la_neuron.core.storage.cache import S3Folder, naming_addresses
from la_neuron.core.storage.files import flush_folder, remove_folder, swap_folder
from la_neuron.core.storage.s3 import s3_address
from la_neuron.engine.artifact.manifest import (
    MANIFEST,
    UPLOADING,
    Build,
    FileRecord,
    Manifest,
    SourceRecord,
    is_artifact,
    read_manifest,
    write_manifest,
)
from la_neuron.engine.artifact.weights import (
    arrangement,
    checkpoint_tensor,
    is_key_or_value,
    joined,
    rank_name,
    scale_name,
)
from la_neuron.engine.checkpoint.demo import is_demo_model
from la_neuron.engine.checkpoint.hub import model_in_s3
from la_neuron.engine.checkpoint.source import LICENCE_FILES, LICENCE_NOTICE, ModelSource, PathLike
from la_neuron.engine.checkpoint.tensors import (
    EMBEDDING,
    POSITION_TABLE,
    Shape,
    StoredTensor,
    list_tensors,
    tensor_shapes,
)
from la_neuron.engine.checkpoint.tokenizer import Tokenizer
from la_neuron.engine.graphs import Part

if TYPE_CHECKING:
    import torch

GRAPHS = "graphs"
WEIGHTS = "weights"
TOKENIZER = "tokenizer.json"
POSITIONS = "position_table.safetensors"
WEIGHT_FILE_BYTES = 2**30  # a file is held in memory while it is written
HASHING_THREADS = 4


class Artifact(ModelSource):
    """Opening one reads only the manifest. Every file is checked against it before its first use.

    For an s3:// address, `folder` is in the cache, and a file is downloaded into it on its first use.
    """

    @naming_addresses()
    def __init__(self, folder: PathLike) -> None:
        address = s3_address(folder)
        self._remote = _finished_upload(address) if address else None
        if self._remote:  # config.json tells a checkpoint
            folder = self._remote.fetch_matching([MANIFEST, "config.json"])
        self.folder = Path(folder).expanduser().absolute()
        self.location = address or str(self.folder)  # for messages
        self.manifest = read_manifest(self.folder)
        self.config = self.manifest.model
        self.name = self.manifest.source.name
        self._checked: set[str] = set()

    def file(self, name: str) -> Path:
        path = self.folder / name
        if name in self._checked:
            return path
        record = self.manifest.files.get(name)
        if not (self._remote and record):
            self._check(name, record)
        elif not self._remote.fetch_hashed(name, record.size, record.sha256):
            raise self._damaged(f"{name} is missing or has changed, unless the artifact is being replaced just now")
        self._checked.add(name)
        return path

    def _check(self, name: str, record: FileRecord | None) -> None:
        path = self.folder / name
        try:
            if record is None or not path.is_file():
                raise self._damaged(f"{name} is missing")
            if path.stat().st_size != record.size:
                raise self._damaged(f"{name} has {path.stat().st_size} bytes, not {record.size}")
            if FileRecord.of(path) != record:
                raise self._damaged(f"{name} has changed since it was compiled")
        except OSError as cause:
            raise ArtifactError(f"cannot read {path}: {cause.strerror}") from None

    def files(self, prefix: str = "") -> list[Path]:
        with ThreadPoolExecutor(HASHING_THREADS) as pool:
            return list(pool.map(self.file, [name for name in self.manifest.files if name.startswith(prefix)]))

    def licence_files(self) -> list[Path]:
        for name in self.manifest.files if self._remote else ():
            if any(fnmatchcase(name, pattern) for pattern in LICENCE_FILES):
                self.file(name)
        return super().licence_files()

    def _damaged(self, fault: str) -> ArtifactError:
        return ArtifactError(f"the artifact {self.location} is damaged: {fault}. Copy it again, or compile it again")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file(TOKENIZER).read_text(encoding="utf-8"))

    @property
    def fingerprint(self) -> str:
        return self.manifest.source.fingerprint

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        return list_tensors(self.files(f"{WEIGHTS}/"))

    def stored(self, key: str) -> torch.Tensor:
        """A tensor just as the weight files hold it."""
        if key not in self._tensors:
            raise self._damaged(f"it has no tensor {key}")
        return self._tensors[key].read()

    def shard(self, part: Part, rank: int) -> dict[str, torch.Tensor]:
        """One rank's weights of a Neuron artifact, by their paths in that part's module."""
        from safetensors.torch import load_file

        prefix = rank_name(f"{part}.", rank)
        files = self.files(f"{WEIGHTS}/{part}-rank{rank}-")
        return {key.removeprefix(prefix): tensor for path in files for key, tensor in load_file(path).items()}

    def read(self, name: str) -> torch.Tensor:
        if name == POSITION_TABLE:
            return list_tensors([self.file(POSITIONS)])[name].read()
        if rank_name(EMBEDDING, 0) not in self._tensors:
            return self._dequantized(name)
        if self.manifest.format_version == 1:
            return self._joined_format_1(name)
        return checkpoint_tensor(name, self._joined, self.config, self.manifest.tensor_parallel)

    def _shards(self, name: str) -> list[torch.Tensor]:
        return [self._dequantized(rank_name(name, rank)) for rank in range(self.manifest.tensor_parallel)]

    def _joined(self, name: str) -> torch.Tensor:
        arranged = arrangement(name, self.config, self.manifest.tensor_parallel)
        return joined(name, self._shards(name), arranged.rows.shape if arranged else self._shapes[name])

    def _joined_format_1(self, name: str) -> torch.Tensor:
        """Its shards have the checkpoint's form, but for repeated key heads and a few rows that pad the head."""
        shards, shape = self._shards(name), self._shapes[name]
        if is_key_or_value(name):
            shards = shards[:: max(1, len(shards) // self.config.text_config.num_key_value_heads)]
        return joined(name, shards, shape)[: shape[0]]

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        return tensor_shapes(self.config)

    def _dequantized(self, key: str) -> torch.Tensor:
        tensor = self.stored(key)
        return tensor if tensor.is_floating_point() else tensor * self.stored(scale_name(key))


def _finished_upload(address: str) -> S3Folder:
    remote = model_in_s3(address, ArtifactError)
    if UPLOADING in remote.names and MANIFEST not in remote.names:
        raise ArtifactError(f"the upload of {address} has not finished. Wait for it, or run that compile again")
    return remote


def neuron_graphs_file(part: Part) -> str:
    return f"{GRAPHS}/{part}.pt"


def write_weights(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], stem: str) -> None:
    from safetensors.torch import save_file

    (folder / WEIGHTS).mkdir(exist_ok=True)
    held: dict[str, torch.Tensor] = {}
    written = 0
    for name, tensor in tensors:
        if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > WEIGHT_FILE_BYTES:
            save_file(held, folder / WEIGHTS / f"{stem}-{written:03}.safetensors")
            held, written = {}, written + 1
        held[name] = tensor.contiguous()
    save_file(held, folder / WEIGHTS / f"{stem}-{written:03}.safetensors")


def finish_artifact(folder: Path, source: ModelSource, build: Build, versions: dict[str, str]) -> None:
    """Adds to the graphs and weights in `folder` what the host needs, and last the manifest."""
    from safetensors.torch import save_file

    save_file({POSITION_TABLE: source.read(POSITION_TABLE).contiguous()}, folder / POSITIONS)
    (folder / TOKENIZER).write_text(source.tokenizer.definition, encoding="utf-8")
    licences = source.licence_files()
    for path in licences:
        shutil.copyfile(path, folder / path.name)
    if not licences and not is_demo_model(build.model):
        (folder / "NOTICE").write_text(LICENCE_NOTICE + "\n", encoding="utf-8")
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in paths:
        shutil.copymode(folder / TOKENIZER, path)  # safetensors writes files that only their owner can read
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        records = pool.map(FileRecord.of, paths)
        files = {path.relative_to(folder).as_posix(): record for path, record in zip(paths, records, strict=True)}
    origin = SourceRecord(name=source.name, fingerprint=source.fingerprint)
    write_manifest(folder, Manifest(**dict(build), versions=versions, source=origin, files=files))


@dataclass(frozen=True)
class Stage:
    folder: Path  # becomes the artifact
    work: Path  # outlives a failed compile, for the next one to reuse; removed after a good one


@contextmanager
def staged(out: Path) -> Iterator[Stage]:
    from safetensors import SafetensorError

    out = out.expanduser().resolve()
    _refuse_foreign(out)
    home = out.with_name(f".{out.name}.compiling")
    stage, previous = Stage(home / "artifact", home / "work"), home / "previous"
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock", timeout=0):
            if previous.exists() and not out.exists():  # killed between the two renames of `swap_folder`
                previous.rename(out)
            remove_folder(previous)
            remove_folder(stage.folder)
            stage.folder.mkdir()
            try:
                yield stage
                flush_folder(stage.folder)
                _refuse_foreign(out)
                _set_aside_strangers(out)
                swap_folder(stage.folder, out, previous)
            except BaseException:
                remove_folder(stage.folder if stage.work.exists() or previous.exists() else home)
                raise
            remove_folder(home)
    except Timeout:
        raise ArtifactError(f"another compile is writing {out}. Wait for it, or choose another folder") from None
    except (OSError, SafetensorError) as cause:
        raise ArtifactError(f"cannot write the artifact {out}: {cause}") from None


def _refuse_foreign(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise ArtifactError(f"{out} is a file. Choose a new or empty folder for the artifact")
    if out.is_dir() and any(out.iterdir()) and not is_artifact(out):
        raise ArtifactError(f"{out} is not empty and is not an earlier artifact. Choose a new or empty folder")
    if os.path.ismount(out) or out == Path.cwd():
        raise ArtifactError(
            f"{out} is a mount point or the current folder, so it cannot be replaced whole. Choose a folder inside it"
        )


def _set_aside_strangers(out: Path) -> None:
    """Files that someone put inside the earlier artifact are not ours to delete."""
    try:
        ours = {MANIFEST, *read_manifest(out).files}
    except ArtifactError:
        return
    files = [path.relative_to(out) for path in out.rglob("*") if not path.is_dir()]
    strangers = [name for name in files if name.as_posix() not in ours]
    if not strangers:
        return
    kept = Path(tempfile.mkdtemp(prefix=f"{out.name}.kept-", dir=out.parent))
    for name in strangers:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(out / name, kept / name, follow_symlinks=False)
    warnings.warn(
        f"{out} held files that were not part of the artifact. They have been moved to {kept}",
        LaNeuronWarning,
        stacklevel=5,
    )
