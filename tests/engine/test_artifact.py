"""Writing, moving and replacing an artifact, and reading checkpoints as they come."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from la_neuron import ArtifactError, LaNeuronWarning, NeuronDetector, compile_model
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.profiles import Profile, profile_text
from tests.support.checkpoints import altered_checkpoint
from tests.support.recorded import ROOT, SAMPLE, SHAPES, TINY

FOUR_GRAPHS = Profile(patches=(1024,), context_rows=(320,), cache_length=(512,), answer_tokens=128)
# Runs `la-neuron` with one function replaced, once everything heavy has been imported.
SABOTAGE = """
import errno, os, sys
import la_neuron.engine.backends.xla.export
from la_neuron.cli.main import main

def kill(*_, **__):
    os.kill(os.getpid(), 9)

def fill(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

for line in sys.stdin:
    fault, module, name = line.split()
    if os.fork() == 0:
        setattr(sys.modules["la_neuron.engine." + module], name, globals()[fault])
        os._exit(main(sys.argv[1:]))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
STAGES = [
    "backends.xla write_weights",
    "backends.xla.export _signature",
    "artifact.store write_manifest",
    "artifact.store flush_folder",
    "artifact.store swap_folder",
]


def build(out, checkpoint=TINY, **options):
    return compile_model(checkpoint, out, buckets=FOUR_GRAPHS, progress=False, **options)


@pytest.fixture(scope="module")
def shallow(needs_xla, tmp_path_factory):
    return build(tmp_path_factory.mktemp("shallow") / "model", layers=1)


def test_it_works_moved_and_read_only_with_no_checkpoint_and_no_model_code(needs_xla, eager, tmp_path):
    checkpoint = altered_checkpoint(tmp_path / "checkpoint")
    moved = build(tmp_path / "new" / "folders" / "model", checkpoint).rename(tmp_path / "elsewhere")
    shutil.rmtree(checkpoint)
    for path in [moved, *moved.rglob("*")]:
        path.chmod(0o555)
    written = {path: path.stat().st_mtime_ns for path in [moved, *moved.rglob("*")]}
    program = (
        "import sys, la_neuron; print(la_neuron.NeuronDetector(sys.argv[1]).detect(sys.argv[2], sys.argv[3:]).answer)\n"
        "assert not {'la_neuron.engine.model.decoder', 'la_neuron.engine.model.vision', 'transformers'}"
        " & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, moved, SAMPLE, *SHAPES], text=True)
    assert printed.strip() == eager.detect(SAMPLE, SHAPES).answer
    assert written == {path: path.stat().st_mtime_ns for path in [moved, *moved.rglob("*")]}


def test_a_kill_or_a_full_disk_at_any_stage_leaves_the_earlier_artifact_whole(shallow, tmp_path):
    out = shutil.copytree(shallow, tmp_path / "out" / "model")
    (tmp_path / "four.toml").write_text(profile_text(FOUR_GRAPHS))
    arguments = ["compile", TINY, "--out", out, "--buckets", tmp_path / "four.toml", "--layers", "2"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-c", SABOTAGE, *arguments], -1, None, subprocess.PIPE, subprocess.PIPE, log, text=True
        ) as runs,
    ):

        def status(order):
            print(order, file=runs.stdin, flush=True)
            return int(runs.stdout.readline())

        for stage in STAGES:
            assert (status(f"kill {stage}"), status(f"fill {stage}")) == (-9, 1), stage
            assert Artifact(out).manifest == Artifact(shallow).manifest and Artifact(out).files()
    assert (tmp_path / "log").read_text().count("No space left on device") == len(STAGES)
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert Artifact(build(out, layers=2)).config.text_config.num_hidden_layers == 2
    assert [path.name for path in out.parent.iterdir()] == ["model"]


def test_a_folder_that_is_not_an_artifact_is_left_alone(needs_xla, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(ArtifactError, match="not empty"):
        build(tmp_path)
    with pytest.raises(ArtifactError, match="is a file"):
        build(tmp_path / "manifest.json")
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_a_file_put_into_an_artifact_outlives_its_replacement(shallow, tmp_path):
    out = shutil.copytree(shallow, tmp_path / "model")
    (out / "notes.txt").write_text("mine")
    with pytest.warns(LaNeuronWarning, match="model.kept-"):
        compile_model(out, out, progress=False)
    assert [path.read_text() for path in tmp_path.rglob("notes.txt")] == ["mine"]
    assert Artifact(out).manifest == Artifact(shallow).manifest


def test_a_sharded_checkpoint_is_the_same_model_and_its_code_is_never_run(eager, tmp_path):
    folder = altered_checkpoint(tmp_path / "sharded", config=lambda c: c.update(auto_map={"AutoModel": "trap.Model"}))
    (folder / "trap.py").write_text("raise SystemExit('remote code was run')")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert Checkpoint(folder).fingerprint == Checkpoint(TINY).fingerprint
    assert NeuronDetector.from_checkpoint(folder).detect(SAMPLE, SHAPES).answer == eager.detect(SAMPLE, SHAPES).answer


def test_a_hub_id_downloads_no_code(monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: asked.append((*a, k)) or str(TINY))
    assert Checkpoint("someone/fine-tune@v2").name == "someone/fine-tune@v2"
    assert {(name, options["revision"]) for name, options in asked} == {("someone/fine-tune", "v2")}
    assert not any(pattern.endswith((".py", "/*")) for _, options in asked for pattern in options["allow_patterns"])


def test_the_demo_and_compile_py(needs_xla, cli, tmp_path):
    status, out, _ = cli("demo", "--out", tmp_path / "demo.png")
    assert status == 0 and "diamond" in out and (tmp_path / "demo.png").exists()
    usage = subprocess.check_output([sys.executable, ROOT / "compile" / "compile.py", "--help"], text=True)
    assert "--reuse-graphs" in usage


def test_without_torch_xla_the_demo_says_so_and_runs_eagerly(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("la_neuron.cli.commands.demo.find_spec", lambda name: None)
    status, out, _ = cli("demo", "--out", tmp_path / "demo.png")
    assert status == 0 and "runs eagerly" in out and "diamond" in out
