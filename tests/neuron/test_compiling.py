import json
import sys

import pytest

from la_neuron import (
    CompileError,
    MissingPackageError,
    NeuronDetector,
    ProfileError,
    SettingsError,
    compile_model,
)
from la_neuron.backends.neuron import export, sdk
from la_neuron.checkpoint.release import RELEASE
from la_neuron.checkpoint.source import Checkpoint
from la_neuron.checkpoint.tensors import tensor_shapes
from la_neuron.compiler.artifact import Artifact
from la_neuron.compiler.memory import check_fits, memory_per_core
from la_neuron.compiler.options import choose_build
from la_neuron.compiler.profile import shipped_profiles
from la_neuron.demo import sample_requests
from la_neuron.diagnosis.verify import verify
from tests.neuron.conftest import FEW_GRAPHS
from tests.support.checkpoints import DOWN_PROJECTION, altered_checkpoint, random_checkpoint
from tests.support.recorded import GENERATIONS, SAMPLE, SHAPES, TINY, request


def build(out, checkpoint=TINY, **options):
    return compile_model(checkpoint, out, "inf2", FEW_GRAPHS, **{"layers": 1, "progress": False} | options)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_recorded_generations_at_each_degree(host, tmp_path, tp):
    buckets = FEW_GRAPHS.model_copy(update={"patches": (256, 1024), "cache_length": (256, 512), "slots": 4})
    out = compile_model(TINY, tmp_path / "model", "inf2", buckets, "float32", tp=tp, progress=False)
    with NeuronDetector(out) as detector:
        results = detector.predict_batch([request(case) for case in GENERATIONS])
        assert [result.token_ids for result in results] == [case["token_ids"] for case in GENERATIONS]
        image, prompt, settings = request(GENERATIONS[2], speculate=False)
        assert detector.predict(image, prompt, **settings).token_ids == GENERATIONS[2]["token_ids"]
        assert all(map(detector.stats.passes_of, ("vision", "context", "copy", "window", "token")))
    artifact, checkpoint = Artifact(out), Checkpoint(TINY)
    assert all(
        artifact.read(name).equal(checkpoint.read(name).to(artifact.read(name)))
        for name in tensor_shapes(artifact.config)
    )


def test_eight_ranks(host, tmp_path):
    checkpoint = random_checkpoint(tmp_path / "checkpoint", heads=8)
    report = verify(build(tmp_path / "model", checkpoint, tp=8, dtype="float32"), checkpoint, sample_requests()[2:])
    assert not report.differing_weights
    assert max(report.errors.values()) < 1e-4


def test_int8_through_the_quantised_layers(host, tmp_path):
    out = build(tmp_path / "model", layers=None, quantize="int8", tp=4)
    assert str(Artifact(out).shard("text", 3)["lm_head.weight"].dtype) == "torch.int8"
    assert verify(out, TINY, sample_requests()).faults == []


@pytest.mark.parametrize(
    ("target", "tp"), [("inf2", 3), ("inf2", 24), ("inf2", 0), ("trn1", 4), ("cpu", 2), ("inf2", 8)]
)
def test_impossible_degrees_are_refused_at_once(tmp_path, target, tp):
    with pytest.raises(SettingsError, match=f"tp = {tp}"):
        compile_model(TINY, tmp_path / "model", target, tp=tp)
    assert not any(tmp_path.iterdir())


def test_flags_logs_and_manifest(compiler, tmp_path):
    out = build(tmp_path / "model", compiler_args="--verbose=info")
    flags = {tag: flags.split() for tag, flags, _ in compiler.runs}
    assert all(
        {"--auto-cast=none", "--model-type=transformer", "--verbose=info"} <= set(each) for each in flags.values()
    )
    assert "-O1" in flags["vision_p1024"] and "-O2" in flags["window_b1_l512"]
    assert "PASS" in (out / "logs" / "window_b2_l512.txt").read_text()
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["dtype"], manifest["tensor_parallel"]) == ("bfloat16", 2)
    assert sdk.sdk_release(manifest["versions"]) == sdk.PINNED
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_failure_is_retried_at_o1_and_then_without_layouts(compiler, tmp_path):
    compiler.complaint = lambda tag, flags, layouts: tag == "token_b1_l512" and layouts and "NCC_IXCG856"
    build(tmp_path / "model", compiler_args="--optlevel=3")
    tries = [(flags.split()[-1], layouts) for tag, flags, layouts in compiler.runs if tag == "token_b1_l512"]
    assert tries == [("-O3", True), ("-O1", True), ("-O1", False)]


def test_a_lasting_failure_names_the_graph_and_keeps_the_finished_part(compiler, tmp_path):
    compiler.complaint = lambda tag, *_: tag == "window_b2_l512" and "[F137] neuronx-cc was forcibly killed"
    with pytest.raises(CompileError, match=r"(?s)window_b2_l512.*F137.*--workers 1") as failure:
        build(tmp_path / "model")
    [log] = [word.rstrip(".") for word in str(failure.value).split() if "log-neuron-cc" in word]
    assert "F137" in (tmp_path / log).read_text()
    assert not (tmp_path / "model").exists()

    compiler.runs, compiler.complaint = [], lambda *_: None
    NeuronDetector(build(tmp_path / "model")).close()
    assert compiler.runs and not any(tag.startswith("vision") for tag, *_ in compiler.runs)


def test_workers_follow_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(export.os, "cpu_count", lambda: 32)
    for gib, workers in ((12, 1), (60, 2), (120, 5)):
        memory = type("Memory", (), {"available": gib * 2**30})
        monkeypatch.setattr(export.psutil, "virtual_memory", memory)
        assert export.worker_count() == workers


def test_reusing_graphs_puts_in_a_fine_tunes_weights(compiler, inf2_artifact, tmp_path):
    tuned = altered_checkpoint(tmp_path / "tuned", lambda tensors: tensors[DOWN_PROJECTION].mul_(0.5))
    out = compile_model(tuned, tmp_path / "model", reuse_graphs=inf2_artifact, progress=False)
    assert compiler.runs == []
    assert Artifact(out).fingerprint != Artifact(inf2_artifact).fingerprint
    assert verify(out, tuned, sample_requests()).faults == []
    with pytest.raises(CompileError, match="differ in tensor_parallel"):
        compile_model(tuned, tmp_path / "other", tp=1, reuse_graphs=inf2_artifact)


def test_an_artifact_is_a_source_for_the_next_sdk(host, inf2_artifact, tmp_path):
    host.install(sdk.SDKS["2.31.1"])
    out = compile_model(inf2_artifact, tmp_path / "model", progress=False)
    assert Artifact(out).manifest.build == Artifact(inf2_artifact).manifest.build
    assert Artifact(out).fingerprint == Artifact(inf2_artifact).fingerprint
    assert len(NeuronDetector(out).detect(SAMPLE, SHAPES)) == 4


def test_compiling_without_the_sdk_says_how_to_get_it(host, tmp_path):
    host.install({"neuronx-cc": "1.0.post1"})
    with pytest.raises(MissingPackageError, match=r"neuronx-cc 1\.0\.post1 is PyPI's placeholder.*extra-index-url"):
        build(tmp_path / "model")
    sys.path.remove(str(host.packages))
    with pytest.raises(MissingPackageError, match="not installed"):
        build(tmp_path / "model")


def test_every_shipped_profile_fits_one_chip_and_an_oversized_one_is_refused():
    for name in shipped_profiles():
        check_fits(choose_build(RELEASE, "inf2", name))
    default = memory_per_core(choose_build(RELEASE, "inf2"))
    assert default.weights == pytest.approx(7.66e9 / 2, rel=0.01)
    assert default.cache == pytest.approx(8 * 4096 * 36 * 1024 / 2, rel=0.02)
    huge = FEW_GRAPHS.model_copy(update={"slots": 64, "cache_length": (16384,)})
    with pytest.raises(ProfileError, match="on each NeuronCore"):
        check_fits(choose_build(RELEASE, "inf2", huge))
