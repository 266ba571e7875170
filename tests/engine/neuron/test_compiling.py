import json
import os
import re
import shlex
import sys
from functools import wraps
from pathlib import Path

import pytest

from la_neuron import (
    ArtifactError,
    CompileError,
    LaNeuronWarning,
    MissingPackageError,
    NeuronDetector,
    ProfileError,
    SettingsError,
    compile_model,
)
from la_neuron.cli.tools.verify import verify
from la_neuron.engine.artifact.hlo import parse_hlo
from la_neuron.engine.artifact.options import check_fits, choose_build, memory_per_core
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.neuron import export, sdk
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.checkpoint.tensors import tensor_shapes
from la_neuron.engine.model.decoder import Decoder
from la_neuron.engine.profiles import shipped_profiles
from tests.engine.neuron.conftest import FEW_GRAPHS
from tests.support.checkpoints import DOWN_PROJECTION, altered_checkpoint, edit_json, random_checkpoint
from tests.support.recorded import FIXTURES, GENERATIONS, SAMPLE, SHAPES, TINY, request


def build(out, checkpoint=TINY, **options):
    return compile_model(checkpoint, out, "inf2", **{"buckets": FEW_GRAPHS, "layers": 1, "progress": False} | options)


@pytest.mark.parametrize(("tp", "slots"), [(1, 32), (2, 4), (4, 4)])
def test_recorded_generations_at_each_degree(host, tmp_path, tp, slots):
    buckets = FEW_GRAPHS.model_copy(update={"patches": (256, 1024), "cache_length": (256, 512), "slots": slots})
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
    report = verify(build(tmp_path / "model", checkpoint, tp=8, dtype="float32"), checkpoint)
    assert report.faults == []


def test_int8_through_the_quantised_layers(host, tmp_path):
    out = build(tmp_path / "model", layers=None, quantize="int8", tp=4)
    assert str(Artifact(out).shard("text", 3)["lm_head.weight"].dtype) == "torch.int8"
    assert verify(out, TINY).faults == []


@pytest.mark.parametrize(
    ("target", "tp"), [("inf2", 3), ("inf2", 24), ("inf2", 0), ("trn1", 4), ("cpu", 2), ("inf2", 8)]
)
def test_impossible_degrees_are_refused_at_once(tmp_path, target, tp):
    with pytest.raises(SettingsError, match=f"tp = {tp}"):
        compile_model(TINY, tmp_path / "model", target, tp=tp)
    assert not any(tmp_path.iterdir())


def test_flags_logs_and_manifest(compiler, tmp_path):
    folders = []
    compiler.complaint = lambda *_: folders.append(Path.cwd())
    out = build(tmp_path / "model", compiler_args="--verbose=info")
    flags = {tag: shlex.split(flags) for tag, flags, _ in compiler.runs if tag != "layout_opt"}
    common = {"--auto-cast=none", "--internal-hlo2tensorizer-options=--verify-hlo=true", "--lnc=1", "--verbose=info"}
    assert all(common <= set(each) and "--vectorize-strided-dma" in " ".join(each) for each in flags.values())
    assert {"-O1", export.VISION_FLAGS} <= set(flags["vision_p1024"]) and "-O2" in flags["window_b1_l512"]
    assert all(folder.is_relative_to(tmp_path) for folder in folders) and not Path.cwd().is_relative_to(tmp_path)
    assert "PASS" in (out / "logs" / "window_b2_l512.txt").read_text()
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["backend"], manifest["dtype"], manifest["tensor_parallel"]) == ("neuron", "bfloat16", 2)
    assert sdk.sdk_release(manifest["versions"]) == sdk.PINNED
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_ranks_are_summed_in_bfloat16(host, inf2_artifact):
    from la_neuron.engine.backends.xla.calls import hlo_text

    for part, graph in (("vision", "vision_p1024"), ("text", "window_b1_l512")):
        hlo = hlo_text(sdk.import_nxd().NxDModel.load(inf2_artifact / "graphs" / f"{part}.pt").get_hlo(graph))
        sums = [each for each in parse_hlo(hlo).entry.instructions.values() if each.opcode == "all-reduce"]
        assert {each.results[0].dtype for each in sums} == {"bf16"}


def test_no_rank_gathers_or_summarises_the_logits_of_another(host, inf2_artifact):
    from la_neuron.engine.backends.xla.calls import hlo_text

    hlo = hlo_text(sdk.import_nxd().NxDModel.load(inf2_artifact / "graphs" / "text.pt").get_hlo("window_b2_l512"))
    shapes = {each.results[0].shape for each in parse_hlo(hlo).entry.instructions.values()}
    assert (2, 12, 64, 16) in shapes and not shapes & {(2, 12, 128, 16), (24, 2048), (12, 2048)}


def tries(compiler, graph):
    return [(re.search(r" (-O\d)", flags)[1], layouts) for tag, flags, layouts in compiler.runs if tag == graph]


def test_a_graph_is_retried_alone_at_the_other_level(compiler, tmp_path):
    failing = {"vision_p1024": "-O1", "context_r128_l512": "-O1", "window_b2_l512": "-O2"}
    compiler.complaint = lambda tag, flags, _: failing.get(tag, "never") in flags and "NCC_ITEN404"
    NeuronDetector(build(tmp_path / "model")).close()
    assert {graph: tries(compiler, graph) for graph in (*failing, "window_b1_l512")} == {
        "vision_p1024": [("-O1", False), ("-O2", False)],
        "context_r128_l512": [("-O1", True), ("-O2", True)],
        "window_b2_l512": [("-O2", True), ("-O1", True)],
        "window_b1_l512": [("-O2", True)],
    }


@pytest.mark.parametrize("graph", ["token_b1_l512", "window_b2_l512", "layout_opt"])
def test_if_only_the_plain_layout_compiles_every_graph_takes_it(compiler, tmp_path, graph):
    compiler.complaint = lambda tag, flags, layouts: tag == graph and layouts and "NCC_IXCG856"
    with pytest.warns(LaNeuronWarning, match=r"(?s)NCC_IXCG856.*plain layout"):
        out = build(tmp_path / "model", compiler_args="--optlevel=3")
    NeuronDetector(out).close()  # loading refuses mixed layouts
    assert "NCC_IXCG856" in next((out / "logs").glob("*-failed-1.txt")).read_text()
    if graph != "layout_opt":
        assert tries(compiler, graph) == [("-O3", True), ("-O2", True), ("-O1", True), ("-O3", False)]
    assert tries(compiler, "window_b1_l512")[-1] == ("-O3", False)


def test_lasting_failures_are_each_named_and_no_other_graph_is_compiled_twice(compiler, tmp_path):
    complaints = {"window_b2_l512": "[F137] neuronx-cc was forcibly killed", "vision_p1024": "NCC_EBVF030"}
    compiler.complaint = lambda tag, flags, _: complaints.get(tag) or ("context" in tag and "-O1" in flags)
    with pytest.raises(CompileError, match=r"(?s)vision_p1024.*higher --tp.*window_b2_l512.*larger host") as failure:
        build(tmp_path / "model")
    logs = [Path(word) for word in str(failure.value).split() if "log-neuron-cc" in word]
    assert "F137" in logs[1].read_text() and len(tries(compiler, "window_b1_l512")) == 1
    assert not (tmp_path / "model").exists()

    compiler.runs, compiler.complaint = [], lambda *_: None
    other_vision = FEW_GRAPHS.model_copy(update={"patches": (512,)})
    NeuronDetector(compile_model(TINY, tmp_path / "model", "inf2", other_vision, layers=1, progress=False)).close()
    assert sorted(tag for tag, *_ in compiler.runs) == ["vision_p512", "window_b2_l512"]


@pytest.mark.parametrize(("workers", "levels"), [(2, ["-O2", "-O2"]), (1, ["-O2", "-O1"])])
def test_a_graph_that_is_killed_beside_others_is_first_tried_alone(compiler, tmp_path, workers, levels):
    graph = "window_b1_l512"
    compiler.complaint = lambda tag, *_: tag == graph and len(tries(compiler, graph)) == 1 and "[F137] killed"
    build(tmp_path / "model", workers=workers)
    assert [level for level, _ in tries(compiler, graph)] == levels and compiler.runs[-1][0] == graph


def test_saved_graphs_keep_only_the_shapes_of_their_examples(host, inf2_artifact):
    model = sdk.import_nxd().NxDModel.load(inf2_artifact / "graphs" / "text.pt")
    examples = [*model.reserved_example_inputs["window_b2_l512"], *model.reserved_example_outputs["window_b2_l512"]]
    assert (12, 1024) in [each.shape for each in examples]  # one rank's logits
    assert all(each.untyped_storage().nbytes() == each.element_size() for each in examples)


@pytest.mark.parametrize(
    ("change", "again"),
    [
        ({"layers": 2}, 7),
        ({"dtype": "float32"}, 7),
        ({"tp": 1}, 7),
        ({"quantize": "int8"}, 6),
        ({"logit_summary": False}, 6),
        ({"buckets": FEW_GRAPHS.model_copy(update={"context_rows": (128, 256)})}, 7),  # the cache's spare room grows
        ({"code": "another release"}, 7),
    ],
)
def test_a_kept_graph_is_not_used_for_another_model(compiler, monkeypatch, tmp_path, change, again):
    compiler.complaint = lambda tag, *_: tag == "window_b2_l512" and "NCC_ITEN404"
    with pytest.raises(CompileError):
        build(tmp_path / "model")
    compiler.runs, compiler.complaint = [], lambda *_: None
    if "code" in change:
        monkeypatch.setattr(export, "_code_digest", lambda: change["code"])
    build(tmp_path / "model", **{name: value for name, value in change.items() if name != "code"})
    assert len(compiler.runs) == again


def test_a_build_whose_copy_graph_fails_works_without_it(compiler, eager, tmp_path):
    compiler.complaint = lambda tag, *_: tag.startswith("copy") and "NCC_ITEN404"
    with pytest.warns(LaNeuronWarning, match=r"(?s)copy_l512.*works without"):
        out = build(tmp_path / "model", layers=None, dtype="float32")
    requests = [(SAMPLE, [label]) for label in SHAPES]
    with NeuronDetector(out) as detector:
        results = detector.detect_batch(requests)
    assert [each.token_ids for each in results] == [each.token_ids for each in eager.detect_batch(requests)]
    assert (detector.stats.passes_of("copy"), detector.stats.passes_of("vision")) == (0, 1)
    assert detector.stats.prefix_tokens_saved > 256  # a finished request's slot still serves the next
    assert not Artifact(compile_model(TINY, tmp_path / "same", reuse_graphs=out, progress=False)).manifest.slot_copy
    compiler.complaint = lambda *_: None
    assert Artifact(compile_model(out, tmp_path / "again", layers=1, slot_copy=True, progress=False)).manifest.slot_copy


def test_trn2(compiler, host, tmp_path):
    out = compile_model(TINY, tmp_path / "model", "trn2", FEW_GRAPHS, progress=False)
    assert all("--lnc=2" in flags for _, flags, _ in compiler.runs) and len(compiler.runs) == 7
    assert (os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"], Artifact(out).manifest.tensor_parallel) == ("trn2", 4)
    host.write("sys/devices/virtual/dmi/id/product_name", "trn2.48xlarge")
    del os.environ["NEURON_LOGICAL_NC_CONFIG"]
    assert len(NeuronDetector(out, cores="20-23").detect(SAMPLE, SHAPES)) == 4  # six chips of four cores
    assert os.environ["NEURON_LOGICAL_NC_CONFIG"] == "2"


def test_an_artifact_of_format_1_says_how_to_migrate_and_does(host, cli, tmp_path):
    stored = FIXTURES / "stored" / "artifact-1-inf2"
    with pytest.raises(ArtifactError, match=f"la-neuron compile {stored} --out NEW"):
        NeuronDetector(stored)
    assert "FAIL  format" in cli("doctor", stored)[1]
    assert cli("compile", stored, "--out", tmp_path / "new")[0] == 0
    assert Artifact(tmp_path / "new").manifest.build == Artifact(stored).manifest.build
    report = verify(tmp_path / "new", FIXTURES / "stored" / "artifact-1-cpu")
    assert not report.differing_weights and not any(any(each.faults(report.limits)) for each in report.graphs.values())


def test_graphs_of_format_2_which_gather_their_logits_run_as_they_are(host, eager, monkeypatch, tmp_path):
    forward, mappings = Decoder.forward, sdk.import_nxd("parallel_layers.mappings")

    @wraps(forward)
    def gathering(self, **inputs):
        *logits, last = forward(self, **inputs)
        return (*map(mappings.gather_from_tensor_model_parallel_region, logits), last)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "forward", gathering)
        out = build(tmp_path / "model", layers=None, dtype="float32")
    edit_json(out / "manifest.json", lambda manifest: manifest.update(format_version=2))
    assert verify(out, TINY).faults == []
    with pytest.warns(LaNeuronWarning, match="earlier format"):
        again = compile_model(TINY, tmp_path / "again", reuse_graphs=out, progress=False)
    assert NeuronDetector(again).detect(SAMPLE, SHAPES).token_ids == eager.detect(SAMPLE, SHAPES).token_ids


def test_without_the_summary_the_host_joins_the_ranks_logits(host, eager, tmp_path):
    out = build(tmp_path / "model", layers=None, dtype="float32", tp=4, logit_summary=False)
    assert NeuronDetector(out).detect(SAMPLE, SHAPES).token_ids == eager.detect(SAMPLE, SHAPES).token_ids


def test_no_check_reads_no_hlo(host, monkeypatch, tmp_path):
    monkeypatch.setattr(export, "check_graph", lambda *_: pytest.fail("it was checked"))
    sdk.import_nxd()  # the stand-in keeps the real function
    monkeypatch.setattr("la_neuron.engine.backends.xla.calls.hlo_text", lambda _: pytest.fail("it was read"))
    assert (build(tmp_path / "model", check=False) / "graphs" / "text.pt").exists()


def test_a_path_that_the_sdk_would_split_is_refused_at_once(host, tmp_path):
    with pytest.raises(SettingsError, match="a space or a quote"):
        build(tmp_path / "my models" / "model")
    assert not any(tmp_path.iterdir())


def test_workers_follow_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(export.os, "cpu_count", lambda: 32)
    for gib, workers in ((12, 1), (60, 2), (120, 5)):
        memory = type("Memory", (), {"available": gib * 2**30})
        monkeypatch.setattr(export.psutil, "virtual_memory", memory)
        assert export.worker_count() == workers


def test_reusing_graphs_puts_in_a_fine_tunes_weights(compiler, inf2_artifact, tmp_path, monkeypatch):
    """Its config has the trainer's none token, for which 7 stands here."""
    none_tokens = Artifact(inf2_artifact).config.none_token_id, 7
    monkeypatch.setattr("la_neuron.engine.checkpoint.config.NONE_TOKENS", none_tokens)
    tuned = altered_checkpoint(
        tmp_path / "tuned",
        lambda tensors: tensors[DOWN_PROJECTION].mul_(0.5),
        lambda config: config.update(none_token_id=7),
    )
    out = compile_model(tuned, tmp_path / "model", reuse_graphs=inf2_artifact, progress=False)
    assert compiler.runs == []
    assert Artifact(out).fingerprint != Artifact(inf2_artifact).fingerprint
    assert verify(out, tuned).faults == []
    with pytest.raises(CompileError, match="differ in tensor_parallel"):
        compile_model(tuned, tmp_path / "other", tp=1, reuse_graphs=inf2_artifact)
    other = altered_checkpoint(tmp_path / "respelt", config=lambda config: config.update(none_token_id=8))
    with pytest.raises(CompileError, match="token ids"):
        compile_model(other, tmp_path / "other", reuse_graphs=inf2_artifact)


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
