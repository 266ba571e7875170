"""Altered copies of the demo model and of artifacts."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from la_neuron.engine.artifact.manifest import FileRecord
from la_neuron.engine.checkpoint.config import read_config
from la_neuron.engine.checkpoint.tensors import PATCH_PROJECTION, release_name, tensor_shapes
from tests.support.recorded import TINY

DOWN_PROJECTION = "language_model.model.layers.1.mlp.down_proj.weight"


def edit_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def altered_checkpoint(folder, tensors=None, config=None):
    shutil.copytree(TINY, folder)
    if tensors:
        edit_tensors(folder / "model.safetensors", tensors)
    if config:
        edit_json(folder / "config.json", config)
    return folder


def random_checkpoint(folder, heads):
    """As many heads as eight ranks need, with weights that mean nothing."""

    def set_heads(config):
        config["text_config"].update(num_attention_heads=heads, num_hidden_layers=1)
        config["vision_config"].update(num_attention_heads=heads, num_hidden_layers=1)

    altered_checkpoint(folder, config=set_heads)
    torch.manual_seed(0)
    shapes = tensor_shapes(read_config(folder)) | {PATCH_PROJECTION: (96, 3, 14, 14)}
    save_file(
        {release_name(name): 0.2 * torch.randn(shape) for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    return folder


def spoil_weights(artifact, file, key):
    """Reverses one matrix's rows and mends the manifest, so that only the numbers can tell."""
    edit_tensors(artifact / file, lambda tensors: tensors.update({key: tensors[key].flip(0)}))
    record = FileRecord.of(artifact / file).model_dump()
    edit_json(artifact / "manifest.json", lambda manifest: manifest["files"].update({file: record}))
