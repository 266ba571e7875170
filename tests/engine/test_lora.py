"""Merged weights against the same adapter applied by peft, on modules that are named as the release's."""

import json
import pickle
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from la_neuron import CheckpointError, LaNeuronError, NeuronDetector, RayPool, SettingsError
from la_neuron.datasets.runs.ray_pool import _Worker
from la_neuron.datasets.runs.resume import PendingFile
from la_neuron.datasets.runs.runner import parse_run
from la_neuron.datasets.sources.listing import Listed
from la_neuron.engine.checkpoint.config import read_config
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.checkpoint.tensors import release_name, tensor_shapes
from tests.support.folders import read_records
from tests.support.recorded import FIXTURES, SAMPLE, TINY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ARTIFACT = FIXTURES / "stored" / "artifact-2-cpu"
FEW = ["--temperature", "0", "--max-new-tokens", "32"]
LANGUAGE = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def release_model():
    """Each tensor of the demo model in a layer of its own kind, at the release's path."""
    tensors = {key: tensor.float() for key, tensor in load_file(TINY / "model.safetensors").items()}
    model = nn.Module()
    for key, weight in tensors.items():
        *parents, name, kind = key.split(".")
        if kind == "bias":
            continue
        holder = model
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, nn.Module())
            holder = getattr(holder, parent)
        biased = key.removesuffix("weight") + "bias" in tensors
        if name == "embed_tokens":
            layer = nn.Embedding(*weight.shape)
        elif weight.ndim == 4:
            layer = nn.Conv2d(3, len(weight), 14, 14)
        elif weight.ndim == 2:
            layer = nn.Linear(*weight.shape[::-1], biased)
        else:
            layer = nn.LayerNorm(weight.shape, bias=biased)
        holder.add_module(name, layer)
    model.load_state_dict(tensors)
    return model


def trained(module, **options):
    peft = pytest.importorskip("peft")  # not at the top: it takes seconds, and brings torch-xla with it
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(module, peft.LoraConfig(**{"r": 4, "target_modules": LANGUAGE} | options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return wrapped


def assert_same_weights(checkpoint, model):
    base, expected, changed = Checkpoint(TINY), model.state_dict(), 0
    for name, shape in tensor_shapes(checkpoint.config).items():
        ours = checkpoint.read(name).float()
        torch.testing.assert_close(ours, expected[release_name(name)].reshape(shape), atol=1e-6, rtol=1e-5)
        changed += not torch.equal(ours, base.read(name).float())
    assert changed
    assert checkpoint.fingerprint != base.fingerprint


@pytest.fixture(scope="module")
def saved_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trained(release_model()).save_pretrained(folder)
    return folder


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "adapter")


def edit_config(adapter, changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("root", "options"),
    [
        ("", {"lora_alpha": 12}),
        ("", {"use_rslora": True}),
        ("", {"use_dora": True, "target_modules": [*LANGUAGE, "patch_embed.proj"]}),
        ("", {"rank_pattern": {"q_proj": 1}, "alpha_pattern": {r"layers\.1\..*_proj": 32}}),
        ("", {"modules_to_save": ["mlp1"], "bias": "lora_only"}),
        ("", {"target_modules": ["embed_tokens", "lm_head", "patch_embed.proj", "wqkv"]}),
        ("", {"target_modules": ["q_proj", "fc1"], "lora_bias": True}),
        ("language_model", {"bias": "all"}),
        ("language_model.model", {}),
        ("vision_model", {"target_modules": ["mlp.fc1"]}),
    ],
)
def test_a_merged_adapter_has_the_weights_that_peft_merges(root, options, tmp_path):
    model = release_model()
    wrapped = trained(model.get_submodule(root), **options)
    wrapped.save_pretrained(tmp_path)
    wrapped.merge_and_unload()
    assert_same_weights(Checkpoint(TINY, lora=tmp_path), model)


def test_a_merged_adapter_gives_the_logits_of_qwen2_under_peft(tmp_path):
    from transformers import Qwen2Config, Qwen2ForCausalLM

    def text_weights(checkpoint):
        names = [name for name in tensor_shapes(checkpoint.config) if name.startswith("text.")]
        return {release_name(name).removeprefix("language_model."): checkpoint.read(name).float() for name in names}

    def qwen2(checkpoint):
        config = json.loads((TINY / "config.json").read_text())["text_config"] | {"tie_word_embeddings": False}
        model = Qwen2ForCausalLM(Qwen2Config(**config)).eval()
        model.load_state_dict(text_weights(checkpoint))
        return model

    tokens = torch.arange(100, 140)[None]
    unmerged = trained(qwen2(Checkpoint(TINY)), lora_alpha=16)
    unmerged.save_pretrained(tmp_path)
    merged = qwen2(Checkpoint(TINY, lora=tmp_path))(tokens).logits
    assert (merged - unmerged(tokens).logits).abs().max() < 1e-3
    assert (merged - qwen2(Checkpoint(TINY))(tokens).logits).abs().max() > 0.1


def test_a_save_of_the_official_training_loads_as_it_is(tmp_path):
    model = release_model()
    model.language_model = trained(model.language_model, lora_alpha=8)
    model.vision_model = trained(model.vision_model, r=2, lora_alpha=4, target_modules=["mlp.fc1"])
    folder = shutil.copytree(TINY, tmp_path / "fine-tune")
    save_file(model.state_dict(), folder / "model.safetensors")
    assert "language_model.base_model.model.model.layers.0.mlp.up_proj.lora_A.default.weight" in model.state_dict()
    model.language_model = model.language_model.merge_and_unload()
    model.vision_model = model.vision_model.merge_and_unload()
    assert_same_weights(Checkpoint(folder), model)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An adapter that moves a circle's left edge from 480 to 481, and the whole model that peft makes of it."""
    folder, model = tmp_path_factory.mktemp("tuned"), release_model()
    wrapped = trained(model, target_modules=[*LANGUAGE, "lm_head"], lora_alpha=4)
    head, edge = model.language_model.lm_head, read_config(TINY).coord_start_token_id + 480
    head.lora_B.default.weight.data.zero_()[edge + 1, 0] = 1
    head.lora_A.default.weight.data[0] = 2 * head.weight[edge] - head.weight[edge + 1]
    wrapped.save_pretrained(folder / "adapter")
    wrapped.merge_and_unload()
    save_file(model.state_dict(), shutil.copytree(TINY, folder / "merged") / "model.safetensors")
    return folder / "adapter", folder / "merged"


def circles(detector):
    with detector:
        return detector.detect(SAMPLE, "circle", temperature=0, max_new_tokens=32).answer


def lora_flag(lora):
    return ["--lora", lora] if lora else []


def by_open(model, lora, **_):
    return circles(NeuronDetector.open(model, lora=lora))


def by_detect(model, lora, cli, **_):
    status, printed, errors = cli("detect", model, SAMPLE, "--labels", "circle", "--out", "-", *FEW, *lora_flag(lora))
    assert status == 0, errors
    return json.loads(printed)["answer"]


def by_batch(model, lora, cli, **_):
    status, printed, errors = cli(
        "batch", "--model", model, "--image", SAMPLE, "--query=circle", *FEW, *lora_flag(lora)
    )
    assert status == 0, errors
    return json.loads(printed)["raw_response"]


def by_eval(model, lora, cli, folder, **_):
    line = {"image_path": str(SAMPLE), "categories": ["circle"], "gt": {"circle": [[1, 1, 9, 9]]}}
    (truth := folder / "truth.jsonl").write_text(json.dumps(line | {"dataset_name": "d", "task_name": "t"}))
    status, _, errors = cli("eval", model, truth, "--modes", "hybrid", "--out", folder, *FEW, *lora_flag(lora))
    assert status == 0, errors
    return read_records(folder / "hybrid.jsonl")[0]["raw_response"]


def by_serve(model, lora, cli, monkeypatch, **_):
    """What a replica's process loads."""
    placements = []
    monkeypatch.setattr("la_neuron.serving.app.serve", lambda placement, _: placements.append(placement))
    status, _, errors = cli("serve", model, *lora_flag(lora))
    assert status == 0, errors
    return circles(pickle.loads(pickle.dumps(placements[0].loaders[0]))())


def by_ray(model, lora, monkeypatch, folder, **_):
    """What a worker does, which may start in another folder than the driver."""
    monkeypatch.chdir(lora.parent if lora else folder)
    pool, spec = RayPool(model, 1, lora=lora and lora.name), parse_run("detect", "circle", {"temperature": 0})
    monkeypatch.chdir(folder)
    files = [PendingFile(Listed(SAMPLE.name, str(SAMPLE), None), SAMPLE.name, frozenset())]
    (line,) = _Worker(pool._model, pool._options).detect(spec, files)
    assert pool.weights() == Checkpoint(model, lora).fingerprint
    return line["answer"]


@pytest.mark.parametrize("way", [by_open, by_detect, by_batch, by_eval, by_serve, by_ray])
def test_an_adapter_gives_the_merged_models_answer(way, tuned, cli, monkeypatch, tmp_path_factory):
    adapter, merged = tuned
    ours, expected, base = (
        way(model, lora, cli=cli, monkeypatch=monkeypatch, folder=tmp_path_factory.mktemp("way"))
        for model, lora in [(TINY, adapter), (merged, None), (TINY, None)]
    )
    assert ours == expected
    assert "<box><481>" in ours and "<box><480>" in base


@pytest.mark.parametrize("more", [[], ["--rehearse", "demo"]])
@pytest.mark.slow
def test_bench_times_the_adapter(more, tuned, cli):
    status, printed, errors = cli("bench", TINY, "--lora", tuned[0], "--workloads=picture", "--repeats=1", *FEW, *more)
    assert status == 0 and "model+adapter" in printed, errors


def test_a_run_resumes_only_with_its_own_adapter(tuned, adapter, cli, tmp_path):
    command = ["detect", TINY, SAMPLE, "--labels", "circle", "--out", tmp_path / "r.jsonl", *FEW]
    assert cli(*command, "--lora", adapter)[0] == 0
    written = (tmp_path / "r.jsonl").read_bytes()
    for other in (tuned[0], None):
        status, _, errors = cli(*command, *lora_flag(other))
        assert status == 1 and "other weights" in errors
    assert cli(*command, "--lora", adapter.rename(tmp_path / "moved"))[0] == 0
    assert (tmp_path / "r.jsonl").read_bytes() == written


@pytest.mark.parametrize(
    "command",
    [
        ["detect", ARTIFACT, SAMPLE, "--labels", "circle"],
        ["detect", ARTIFACT, SAMPLE, "--labels", "circle", "--workers", "2"],
        ["serve", ARTIFACT],
        ["bench", ARTIFACT],
        ["batch", "--model", ARTIFACT, "--image", SAMPLE, "--query", "circle"],
    ],
)
def test_a_command_refuses_an_adapter_for_an_artifact(command, cli):
    status, _, errors = cli(*command, "--lora", "tuned")
    assert status == 1 and f"--lora tuned --reuse-graphs {ARTIFACT}" in errors


def test_weights_that_are_fixed_take_no_adapter():
    for load in (NeuronDetector, NeuronDetector.open, NeuronDetector.from_checkpoint, RayPool):
        with pytest.raises(SettingsError, match="is an artifact"):
            load(ARTIFACT, lora="tuned")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "merge_and_unload"),
        ({"an_option_of_tomorrow": True}, "an_option_of_tomorrow"),
        ({"r": 16}, "has rank 4"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"(": 2}}, "regular expression"),
    ],
)
def test_a_config_that_cannot_be_merged_exactly_is_refused(adapter, changes, message):
    edit_config(adapter, changes)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(TINY, lora=adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda key, tensor: None if "q_proj.lora_B" in key else (key, tensor), "only one of the two"),
        (lambda key, tensor: (key.replace("layers.2", "layers.35"), tensor), "another model"),
        (lambda key, tensor: (key, tensor[:, :-1].contiguous()), "has shape"),
        (lambda key, tensor: (key, tensor.to(torch.int8)), "I8"),
        (lambda key, tensor: (key.replace("lora_B", "lora_E"), tensor), "lora_E"),
        (lambda key, tensor: None, "nothing to merge"),
    ],
)
def test_weights_that_do_not_fit_are_refused(adapter, change, message):
    path = adapter / "adapter_model.safetensors"
    save_file(dict(filter(None, (change(key, tensor.clone()) for key, tensor in load_file(path).items()))), path)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(TINY, lora=adapter)


def test_mixing_up_an_adapter_and_a_model_is_explained(adapter):
    with pytest.raises(CheckpointError, match="--lora"):
        Checkpoint(adapter)
    with pytest.raises(CheckpointError, match=r"a whole model.*leave out --lora"):
        Checkpoint(TINY, lora=TINY)
    with pytest.raises(CheckpointError, match="not a PEFT adapter"):
        Checkpoint(TINY, lora=adapter.parent)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="safe_serialization"):
        Checkpoint(TINY, lora=adapter)


def test_a_mangled_config_raises_only_our_errors(adapter):
    path, rng, refused = adapter / "adapter_config.json", random.Random(0), 0
    config = json.loads(path.read_text())
    values = [None, 0, -1, 1e400, 10**400, "", "x", [], [{}], {"*": 1}, {"a": None}, True]
    for _ in range(100):
        path.write_text(json.dumps(config | {rng.choice(list(config)): rng.choice(values)}))
        try:
            Checkpoint(TINY, lora=adapter)
        except LaNeuronError:
            refused += 1
    assert 0 < refused < 100
