"""A checkpoint, in a folder, in S3 or on the Hugging Face hub: its tokenizer and its weights."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from la_neuron.core.errors import CheckpointError, require_engine
from la_neuron.core.storage.cache import naming_addresses
from la_neuron.core.storage.s3 import s3_address
from la_neuron.core.validation import read_json_object
from la_neuron.engine.checkpoint.config import WEIGHT_INDEX, ModelConfig, read_config, refuse_mlx
from la_neuron.engine.checkpoint.hub import PathLike, locate
from la_neuron.engine.checkpoint.lora import ADAPTER_CONFIG, open_adapter, unwrapped, with_adapter
from la_neuron.engine.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    PATCH_PROJECTION,
    Shape,
    StoredTensor,
    list_tensors,
    release_name,
    tensor_shapes,
)

if TYPE_CHECKING:
    import torch
from la_neuron.engine.checkpoint.tokenizer import Tokenizer, read_tokenizer

CONFIG_FILES = ["config.json", "preprocessor_config.json", WEIGHT_INDEX]
LICENCE_FILES = ["LICENSE*", "LICENCE*", "NOTICE*"]
MODEL_FILES = ["*.json", "merges.txt", "model*.safetensors", *LICENCE_FILES]
LICENCE_NOTICE = (
    "NVIDIA's LocateAnything-3B weights, and what is compiled or fine-tuned from them, "
    "are for non-commercial use (research or evaluation) only."
)


class ModelSource(ABC):
    """Where a model is read from: a checkpoint, or an artifact compiled from one."""

    name: str
    folder: Path
    config: ModelConfig

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the checkpoint's weights, however they are split into files."""

    @abstractmethod
    def read(self, name: str) -> torch.Tensor:
        """One tensor of `tensor_shapes`, in the dtype that it is stored in."""

    def licence_files(self) -> list[Path]:
        return sorted(path for pattern in LICENCE_FILES for path in self.folder.glob(pattern) if path.is_file())


class Checkpoint(ModelSource):
    @naming_addresses()
    def __init__(self, location: PathLike, lora: PathLike | None = None) -> None:
        """`lora` is a PEFT adapter, wherever a checkpoint may be. Tensors that LoRA changes are read in float32."""
        require_engine()
        # The configs come first, so that another model or a bad adapter is refused before the weights are downloaded.
        config_folder = locate(location, [*CONFIG_FILES, ADAPTER_CONFIG])
        self.config = _config_of(config_folder)
        adapter = None if lora is None else open_adapter(lora)
        self.folder = locate(location, MODEL_FILES, beside=config_folder)
        self.name = "+".join(_name_of(each) for each in (location, lora) if each is not None)
        self._shapes = tensor_shapes(self.config)
        weights = unwrapped(list_tensors(_weight_files(self.folder)))
        refuse_mlx(self.folder, weights.tensors)
        if self.config.text_config.tie_word_embeddings and release_name(EMBEDDING) in weights.tensors:
            weights.tensors.setdefault(release_name(HEAD), weights.tensors[release_name(EMBEDDING)])
        if adapter:
            weights = with_adapter(weights, *adapter)
        self._tensors = {name: self._checked(weights.tensors, name, shape) for name, shape in self._shapes.items()}
        self._updates = weights.updates

    def _checked(self, stored: dict[str, StoredTensor], name: str, shape: Shape) -> StoredTensor:
        tensor = stored.get(release_name(name))
        if tensor is None:
            raise CheckpointError(
                f"the tensor {release_name(name)} is missing from the weights in {self.folder}. Download or save the "
                "whole checkpoint again"
            )
        if name == PATCH_PROJECTION:  # stored as a convolution
            side = self.config.vision_config.patch_size
            shape = (shape[0], 3, side, side)
        if tensor.shape != shape:
            raise CheckpointError(
                f"the tensor {tensor.key} in {tensor.path} has shape {list(tensor.shape)}, but config.json asks for "
                f"{list(shape)}. Use the config.json that was saved with these weights"
            )
        if tensor.dtype not in ("BF16", "F32"):
            kind = "float16" if tensor.dtype == "F16" else tensor.dtype
            raise CheckpointError(
                f"the tensor {tensor.key} in {tensor.path} is {kind}. Use weights saved in bfloat16 or float32"
            )
        return tensor

    @cached_property
    @naming_addresses()
    def tokenizer(self) -> Tokenizer:
        tokenizer = read_tokenizer(self.folder)
        if tokenizer.special("<box>") != self.config.box_start_token_id:
            raise CheckpointError(
                f"the tokenizer in {self.folder} disagrees with config.json on the id of <box>. Use the tokenizer "
                "files that were saved with this model"
            )
        return tokenizer

    @cached_property
    def fingerprint(self) -> str:
        import torch

        digest = hashlib.sha256()
        for name in self._shapes:
            digest.update(self.read(name).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def read(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name].read().reshape(self._shapes[name])
        for update in self._updates.get(release_name(name), []):
            tensor = update.applied_to(tensor)
        return tensor


def _config_of(folder: Path) -> ModelConfig:
    if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        raise CheckpointError(
            f"{folder} is a LoRA adapter, not a whole model. Give its base model, and add --lora {folder}"
        )
    return read_config(folder)


def _name_of(location: PathLike) -> str:
    path = Path(location).expanduser()
    return path.resolve().name if path.is_dir() else s3_address(location) or str(location)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / WEIGHT_INDEX
    if not index.exists():
        return sorted(folder.glob("model*.safetensors")) or [folder / "model.safetensors"]
    shards = read_json_object(index, CheckpointError).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise CheckpointError(f"{index} is damaged: its weight_map should name files in the same folder")
    return [folder / name for name in sorted(set(shards.values()))]
