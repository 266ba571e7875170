"""Checkpoints from the hub: what is downloaded, and what is refused before the weights are."""

import errno
import json
import os

import pytest

from la_neuron import CheckpointError
from la_neuron.engine.backends.registry import read_model_config
from la_neuron.engine.checkpoint.config import read_config
from la_neuron.engine.checkpoint.source import Checkpoint
from tests.support.checkpoints import altered_checkpoint
from tests.support.hub import REPOSITORY, standin_hub
from tests.support.recorded import TINY


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with standin_hub(monkeypatch, tmp_path / "cache") as standin:
        yield standin


def assert_refused_before_the_weights(hub, message):
    for read in (Checkpoint, read_model_config):
        with pytest.raises(CheckpointError, match=message):
            read(REPOSITORY)
    assert "config.json" in hub.downloaded and "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("text_config", {"causal_attn": True}, "trained with causal_attn"),
        ("text_config", {"architectures": ["Qwen3ForCausalLM"]}, "another language model.*Qwen3ForCausalLM"),
        ("text_config", {"architectures": None, "model_type": "llama"}, "another language model.*llama"),
        ("text_config", {"block_size": 4}, "block_size of 4.*--block_size 6"),
        ("text_config", {"quantization_config": {"bits": 4}}, "a quantized copy.*nvidia/LocateAnything-3B"),
        (None, {"quantization_config": {"quant_method": "awq"}}, "a quantized copy.*nvidia/LocateAnything-3B"),
        (None, {"quantization": {"bits": 4, "group_size": 64}}, "quantized MLX copy.*nvidia/LocateAnything-3B"),
    ],
)
def test_a_config_that_computes_something_else(hub, tmp_path, section, change, message):
    hub.push(altered_checkpoint(tmp_path / "model", config=lambda config: config.get(section, config).update(change)))
    assert_refused_before_the_weights(hub, message)


def test_an_mlx_copy_is_known_by_its_tensors_names(hub, tmp_path):
    name = "vision_tower.patch_embed.proj.weight"
    folder = altered_checkpoint(tmp_path / "model", lambda t: t.update({name: t.pop(name.replace("tower", "model"))}))
    with pytest.raises(CheckpointError, match="an MLX copy"):
        Checkpoint(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: "model.safetensors"}}))
    hub.push(folder)
    assert_refused_before_the_weights(hub, r"an MLX copy.*nvidia/LocateAnything-3B")


def test_an_empty_quantization_config_is_none(tmp_path):
    folder = altered_checkpoint(tmp_path / "model", config=lambda config: config.update(quantization_config=None))
    assert read_config(folder) == read_config(TINY)


def test_nothing_comes_from_subfolders(hub, tmp_path):
    folder = altered_checkpoint(tmp_path / "model")
    for name in ("data/train.json", "models/old/model.safetensors", "LICENSES/other.txt"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(name)
    hub.push(folder)
    Checkpoint(REPOSITORY)
    assert sorted(hub.downloaded) == sorted(path.name for path in TINY.iterdir())


def test_a_push_during_the_download_does_not_mix_two_commits(hub, tmp_path):
    later = altered_checkpoint(tmp_path / "later", lambda tensors: tensors["mlp1.3.weight"].zero_())
    hub.push(TINY)
    hub.on_download = lambda name: name == "config.json" and hub.push(later)
    assert Checkpoint(REPOSITORY).fingerprint == Checkpoint(TINY).fingerprint != Checkpoint(REPOSITORY).fingerprint


def test_a_downloaded_model_opens_offline(hub, monkeypatch):
    hub.push(TINY)
    folder = Checkpoint(REPOSITORY).folder
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Checkpoint(REPOSITORY).folder == folder


def test_each_refusal_of_the_hub_has_its_own_words(hub):
    hub.push(TINY)
    hub.gated = True
    for location, message in [
        (REPOSITORY, f"^{REPOSITORY} is a gated repository. Ask for access at http.*HF_TOKEN"),
        (f"{REPOSITORY}@v9", f"^{REPOSITORY} has no revision 'v9'"),
        ("someone/else", "^there is no folder someone/else, and the Hugging Face hub did not give"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Checkpoint(location)


@pytest.mark.parametrize(
    "fault",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError(f"Data processing error: IO Error: {os.strerror(errno.EDQUOT)} (os error {errno.EDQUOT})"),
    ],
)
def test_a_full_disk(monkeypatch, fault):
    def download(*_, **__):
        raise fault

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(CheckpointError, match=r"^the disk is full.*set HF_HUB_CACHE"):
        Checkpoint(REPOSITORY)
