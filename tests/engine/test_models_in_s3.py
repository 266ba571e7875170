"""Artifacts, checkpoints and adapters at s3:// addresses."""

import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from uuid import uuid4

import pytest
import torch
from safetensors.torch import save_file

from la_neuron import ArtifactError, CheckpointError, NeuronDetector, RayPool, StorageError, compile_model
from la_neuron.compat import LocateAnythingWorker
from la_neuron.core.storage import s3
from la_neuron.core.storage.cache import S3Folder, cache_folder
from la_neuron.core.storage.files import exclusive
from la_neuron.core.storage.s3 import upload_folder
from la_neuron.datasets.runs.ray_pool import _Worker
from la_neuron.datasets.runs.runner import parse_run
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.profiles import Profile
from la_neuron.serving.replicas import place_replicas
from tests.support.checkpoints import DOWN_PROJECTION, altered_checkpoint
from tests.support.recorded import SAMPLE, TINY

FOUR_GRAPHS = Profile(patches=(1024,), context_rows=(320,), cache_length=(512,), answer_tokens=128)
CHECKPOINT, ARTIFACT = "s3://models/checkpoint", "s3://models/artifact"
WEIGHTS = "model.safetensors"
KILLED_MIDWAY = """
import os, sys
from la_neuron.core.storage import cache, s3

def get_file(address, path):
    open(path, "wb").write(b"half of it")
    os.kill(os.getpid(), 9)

s3.get_file = get_file
cache.S3Folder(sys.argv[1]).fetch_matching(["*.safetensors"])
"""


@pytest.fixture(scope="module")
def bucket(s3_server):
    bucket = s3_server.create_bucket(Bucket="models")
    upload_folder(TINY, CHECKPOINT)
    for key in ("", "optimizer.pt", "checkpoint-500/model.safetensors"):
        bucket.put_object(Key=f"checkpoint/{key}", Body=b"")
    return bucket


@pytest.fixture(scope="module")
def built(needs_xla, bucket, tmp_path_factory):
    """The artifact, which is at ARTIFACT too."""
    folder = compile_model(TINY, tmp_path_factory.mktemp("built") / "artifact", buckets=FOUR_GRAPHS, progress=False)
    upload_folder(folder, ARTIFACT)
    return folder


@pytest.fixture(autouse=True)
def fetched(bucket, tmp_path, monkeypatch):
    """The names that are downloaded, into an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    names = []
    after(monkeypatch, "get_file", lambda address, _: names.append(address.split("/", 4)[4]))
    return names


def after(monkeypatch, name, then):
    def call(*arguments):
        transfer(*arguments)
        then(*arguments)

    transfer = getattr(s3, name)
    monkeypatch.setattr(s3, name, call)


@pytest.fixture
def prefix():
    return f"s3://models/{uuid4().hex}"


def key(address):
    return address.removeprefix("s3://models/")


def contents(bucket, prefix):
    start = f"{key(prefix)}/"
    return {each.key.removeprefix(start): each.e_tag for each in bucket.objects.filter(Prefix=start)}


def fine_tune(folder):
    return altered_checkpoint(folder, tensors=lambda tensors: tensors[DOWN_PROJECTION].mul_(2))


def rebuild(checkpoint, out, donor=ARTIFACT):
    return compile_model(checkpoint, out, reuse_graphs=donor, progress=False)


def answer(detector):
    with detector:
        return detector.detect(SAMPLE, "circle", temperature=0).answer


def test_a_checkpoint_is_fetched_once_and_without_what_the_trainer_leaves(eager, fetched):
    expected = eager.detect(SAMPLE, "circle", temperature=0).answer
    assert answer(NeuronDetector.from_checkpoint(f"{CHECKPOINT}/")) == expected
    assert answer(NeuronDetector.open(Path(CHECKPOINT))) == expected  # which pathlib spells s3:/models
    assert answer(LocateAnythingWorker(CHECKPOINT, "cpu", "float32").detector) == expected
    assert answer(pickle.loads(pickle.dumps(place_replicas(CHECKPOINT, 1, {}).loaders[0]))()) == expected
    assert sorted(fetched) == sorted(path.name for path in TINY.iterdir())


def test_compiling_from_s3_to_s3_with_an_adapter_and_borrowed_graphs(built, prefix, bucket, fetched, cli, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1}))
    rows, columns = Checkpoint(TINY).read("text.layers.1.mlp.down_proj.weight").shape
    module = DOWN_PROJECTION.removesuffix("weight")
    factors = {
        f"{module}lora_A.weight": torch.ones(1, columns) / 99,
        f"{module}lora_B.weight": torch.ones(rows, 1) / 99,
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    upload_folder(adapter, lora := f"{prefix}-adapter")
    status, printed, errors = cli("compile", CHECKPOINT, "--lora", lora, "--reuse-graphs", ARTIFACT, "--out", prefix)
    assert status == 0 and f"detect {prefix} IMAGE" in printed, errors
    assert not [name for name in fetched if name.startswith("weights/")]
    assert set(contents(bucket, prefix)) == {"manifest.json", *Artifact(prefix).manifest.files}
    assert Artifact(prefix).fingerprint == Checkpoint(TINY, adapter).fingerprint != Artifact(built).fingerprint
    assert not list((cache_folder() / "compiling").iterdir()) and not Path("s3:").exists()

    command = ["detect", prefix, SAMPLE, "--labels", "circle", "--temperature", 0, "--out", "r.jsonl"]
    assert cli(*command)[0] == 0
    assert json.loads(Path("r.jsonl").read_text())["answer"] == answer(NeuronDetector.open(TINY, lora=adapter))
    shutil.rmtree(cache_folder())
    fetched.clear()
    assert cli(*command)[0] == 0
    assert fetched == ["manifest.json"]  # the run was finished


@pytest.mark.parametrize(
    ("command", "status", "needed"),
    [
        (["plan", ARTIFACT, "--quick", "--target", "inf2", "--images", "5M"], 0, {"manifest.json"}),
        (["plan", CHECKPOINT, "--quick"], 0, {"config.json", "preprocessor_config.json"}),
        (["tune", ARTIFACT, "64x64", "--labels", "a", "--out", "a.toml"], 0, {"manifest.json", "tokenizer.json"}),
        (["compile", CHECKPOINT, "--tp", 2, "--out", "new"], 1, {"config.json", "preprocessor_config.json"}),
        (["detect", ARTIFACT, SAMPLE, "--labels", "a", "--lora", "x", "--out", "r.jsonl"], 1, set()),
    ],
)
def test_no_weights_are_fetched_where_none_are_needed(command, status, needed, built, fetched, cli):
    assert cli(*command)[0] == status
    assert set(fetched) == needed


def test_the_other_commands_take_addresses(built, cli):
    line = {"image_path": str(SAMPLE), "categories": ["circle"], "gt": {"circle": [[1, 1, 9, 9]]}}
    Path("truth.jsonl").write_text(json.dumps(line | {"dataset_name": "d", "task_name": "t"}))
    for command, sign in [
        (["doctor", ARTIFACT], "as they were compiled"),
        (["verify", ARTIFACT, CHECKPOINT, SAMPLE], "PASSED"),
        (["batch", "--model", CHECKPOINT, "--image", SAMPLE, "--query", "circle"], "<box>"),
        (["eval", CHECKPOINT, "truth.jsonl", "--modes", "hybrid"], "hybrid"),
        (["bench", CHECKPOINT, "--workloads", "picture", "--repeats", 1], CHECKPOINT),
    ]:
        status, printed, errors = cli(*command)
        assert status == 0 and sign in printed, errors


def test_a_checkpoint_that_was_replaced_is_fetched_anew_and_stops_a_late_worker(prefix, fetched, tmp_path):
    upload_folder(TINY, prefix)
    pool, early = RayPool(Path(prefix), 1), Checkpoint(prefix)
    assert pool.weights() == Checkpoint(TINY).fingerprint
    upload_folder(tuned := fine_tune(tmp_path / "tuned"), prefix)
    fetched.clear()
    assert Checkpoint(prefix).fingerprint == Checkpoint(tuned).fingerprint != early.fingerprint
    assert fetched == [WEIGHTS]
    (error,) = _Worker(pool._model, {}, pool._weights_in_s3).detect(parse_run("detect", "circle", {}), [])
    assert "replaced during the run" in str(error)


def test_weights_that_are_replaced_after_their_config_was_read_are_not_used(prefix, bucket, monkeypatch, tmp_path):
    upload_folder(TINY, prefix)
    weights = (fine_tune(tmp_path / "tuned") / WEIGHTS).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="replaced while"):
        after(patch, "get_file", lambda *_: bucket.put_object(Key=f"{key(prefix)}/{WEIGHTS}", Body=weights))
        Checkpoint(prefix)
    upload_folder(TINY, prefix)
    assert Checkpoint(prefix).fingerprint == Checkpoint(TINY).fingerprint


def test_a_killed_download_is_done_again_and_once_by_all_who_need_it(fetched, monkeypatch):
    def all_at_once(path, wait):
        together.wait(60)
        return exclusive(path, wait)

    together = Barrier(4)
    monkeypatch.setattr("la_neuron.core.storage.cache.exclusive", all_at_once)
    assert subprocess.run([sys.executable, "-c", KILLED_MIDWAY, CHECKPOINT]).returncode == -9
    assert list(cache_folder().glob("blobs/*.partial"))
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: S3Folder(CHECKPOINT).fetch_matching([WEIGHTS]), range(4)))
    assert (folder / WEIGHTS).read_bytes() == (TINY / WEIGHTS).read_bytes()
    assert fetched == [WEIGHTS] and not list(cache_folder().glob("blobs/*.partial"))


def test_a_damaged_cache_is_mended_and_a_damaged_artifact_is_refused(built, prefix, bucket):
    whole = (built / "tokenizer.json").read_bytes()
    Artifact(ARTIFACT).file("tokenizer.json").write_bytes(whole[::-1])
    assert Artifact(ARTIFACT).file("tokenizer.json").read_bytes() == whole
    shutil.rmtree(cache_folder())
    upload_folder(built, prefix)
    bucket.put_object(Key=f"{key(prefix)}/tokenizer.json", Body=whole[::-1])
    bucket.Object(f"{key(prefix)}/position_table.safetensors").delete()
    for name in ("tokenizer.json", "position_table.safetensors"):
        with pytest.raises(ArtifactError, match=f"{prefix} is damaged: {name}"):
            Artifact(prefix).file(name)


def test_a_licence_travels_from_an_artifact_in_s3(built, prefix, tmp_path):
    (shutil.copytree(TINY, tmp_path / "licensed") / "LICENSE").write_text("terms")
    rebuild(tmp_path / "licensed", prefix)
    assert (rebuild(prefix, tmp_path / "copy") / "LICENSE").read_text() == "terms"


@pytest.mark.parametrize("failing", ["tokenizer.json", "weights/"])
def test_an_interrupted_upload_is_no_artifact_and_can_be_finished(failing, built, prefix, bucket, cli, monkeypatch):
    def fail(address, _):
        if failing in address:
            raise ConnectionError("the network is gone")

    (shutil.copytree(TINY, Path("licensed")) / "LICENSE").write_text("terms")
    rebuild("licensed", prefix)
    bucket.put_object(Key=f"{key(prefix)}/notes.txt", Body=b"mine")
    tuned = fine_tune(Path("tuned"))
    with monkeypatch.context() as patch, pytest.raises(ArtifactError, match="network is gone") as failure:
        after(patch, "put_file", fail)
        rebuild(tuned, prefix)
    with pytest.raises(ArtifactError, match="has not finished"):
        NeuronDetector.open(prefix)
    assert cli(*str(failure.value).partition(": la-neuron ")[2].split())[0] == 0
    artifact = Artifact(prefix)
    assert artifact.fingerprint == Checkpoint(tuned).fingerprint and artifact.files()
    assert set(contents(bucket, prefix)) == {"manifest.json", "notes.txt", *artifact.manifest.files} - {"LICENSE"}


@pytest.mark.parametrize(
    ("name", "message"), [("/deep/photo.jpg", "not empty"), ("/manifest.json", "not empty"), ("", "is a file")]
)
def test_what_is_no_artifact_is_not_compiled_over(name, message, built, prefix, bucket, fetched):
    bucket.put_object(Key=key(prefix) + name, Body=b"{}")
    with pytest.raises(ArtifactError, match=message):
        rebuild(CHECKPOINT, prefix)
    assert [each.key for each in bucket.objects.filter(Prefix=key(prefix))] == [key(prefix) + name]
    assert WEIGHTS not in fetched


def test_a_users_file_inside_an_artifact_is_not_written_over(built, prefix, bucket, tmp_path):
    upload_folder(built, prefix)
    bucket.put_object(Key=f"{key(prefix)}/LICENSE", Body=b"mine")
    before = contents(bucket, prefix)
    (shutil.copytree(TINY, tmp_path / "licensed") / "LICENSE").write_text("terms")
    with pytest.raises(ArtifactError, match="Move them away: 'LICENSE'"):
        rebuild(tmp_path / "licensed", prefix)
    assert contents(bucket, prefix) == before


@pytest.mark.parametrize(
    ("opener", "address", "error", "message"),
    [
        (NeuronDetector, CHECKPOINT, ArtifactError, f"{CHECKPOINT} is a checkpoint"),
        (NeuronDetector, "s3://models/none", ArtifactError, "no files directly under s3://models/none/"),
        (NeuronDetector.open, f"{CHECKPOINT}/{WEIGHTS}", CheckpointError, "is a file"),
        (NeuronDetector.open, f"{CHECKPOINT}/checkpoint-500", CheckpointError, "/checkpoint-500 has no config.json"),
        (NeuronDetector.open, "s3://absent/model", StorageError, "bucket does not exist"),
        (NeuronDetector.open, "s3://", StorageError, "Check the address"),
    ],
)
def test_a_wrong_address_is_named(opener, address, error, message):
    with pytest.raises(error, match=message):
        opener(address)


@pytest.mark.parametrize(
    "command",
    [["tune", TINY, "9x9", "--out"], ["bench", TINY, "--json"], ["batch", "--out"], ["demo", "--out"]],
)
def test_an_output_that_must_be_local_does_not_become_a_folder_named_s3(command, cli):
    status, _, errors = cli(*command, "s3://models/a.toml")
    assert status == 1 and "on this machine, not an S3 address such as s3://models/a.toml" in errors
