"""`plan`, `tune` and `bench`. No test here asserts a time."""

import json
import os
import re
import subprocess
import sys

import pytest

from la_neuron import NeuronDetector
from la_neuron.artifact.options import choose_build
from la_neuron.checkpoint.config import RELEASE
from la_neuron.graphs import Graph, GraphPlan
from la_neuron.profiles import load_profile
from la_neuron.tasks.spec import parse_query
from la_neuron.tools.bench import WORKLOADS
from la_neuron.tools.cost import LeastCost, pass_seconds, prompt_graphs, seconds_at_limit
from la_neuron.tools.tune import AXES, Tuner, sampled_requests
from tests.support.recorded import SAMPLE, SHAPES, TINY
from tests.support.scripted import tiny

PHOTOS = [
    (640, 480),
    (480, 640),
    (640, 427),
    (500, 375),
    (800, 600),
    (1024, 768),
    (1280, 720),
    (1920, 1080),
    (4032, 3024),
]


def test_plan_traces_a_profile_and_marks_its_estimate(needs_xla, cli):
    status, out, _ = cli("plan", TINY, "--buckets", "small", "--target", "inf2")
    assert status == 0 and "5 graphs" in out and "GFLOP/least" in out and "memory on each core" in out
    assert "Estimate, not measured on a device" in out and re.search(r"inf2\.48xlarge +12 ", out)


def test_plan_prints_in_an_ascii_locale():
    environment = os.environ | {"PYTHONIOENCODING": "ascii:surrogateescape"}  # what the C locale gives
    assert b"900\\xd7900" in subprocess.check_output(
        [sys.executable, "-m", "la_neuron", "plan", "--quick"], env=environment
    )


def test_the_cost_model_agrees_with_the_chips_published_floor():
    build = choose_build(RELEASE, "inf2")
    assert seconds_at_limit(LeastCost(build).of(Graph("window", 12, 1024)), build) == pytest.approx(0.007, rel=0.02)


@pytest.mark.parametrize(
    ("sizes", "patches", "tp", "measured"),
    [
        ((1152, 4304, 27), 1024, 1, 0.0355),
        *(((1024, 4096, 24), 4096, *each) for each in ((1, 0.308), (2, 0.198), (4, 0.101))),
    ],
)
def test_the_vision_estimate_fits_the_encoders_that_were_measured_on_a_trn2(sizes, patches, tp, measured):
    tower = dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers"), sizes, strict=True))
    model = RELEASE.model_copy(update={"vision_config": RELEASE.vision_config.model_copy(update=tower)})
    build, graph = choose_build(model, "trn2", tp=tp), Graph("vision", patches)
    assert pass_seconds(graph, LeastCost(build).of(graph), build) == pytest.approx(measured, rel=0.03)


def test_plan_for_a_chip_with_no_known_price(cli):
    status, out, _ = cli("plan", "--target", "trn2", "--quick")
    assert status == 0 and "(of 24 GiB)" in out and re.search(r"trn2\.48xlarge +16 .*no known price", out)


def test_the_cost_model_predicts_the_engines_passes(compiled):
    compiled.clear_caches()
    stats = compiled.predict(SAMPLE, "Look" + "!" * 60).stats
    predicted = [graph.name for graph in prompt_graphs(compiled.engine.backend.plan, stats.prompt_tokens)]
    assert len(predicted) == 2 and predicted == [name for name in stats.passes if name.startswith("context")]


def test_a_tuned_profile_pads_ordinary_photos_little():
    build = choose_build(RELEASE, "inf2")
    tuner = Tuner(build, sampled_requests(build, tiny()[0].tokenizer, PHOTOS, [parse_query("detect", SHAPES)]))
    profile = tuner.best_profile(budget=20, slots=8, answer_tokens=2048)
    assert len(GraphPlan(profile).graphs()) <= 20 and tuner.fits(profile)
    assert not any(size % 128 for axis in AXES for size in getattr(profile, axis))
    assert tuner.padding(profile) <= 0.15 < tuner.padding(load_profile("default"))


def test_tune_writes_a_profile_that_holds_its_sample(cli, tmp_path):
    status, out, _ = cli(
        "tune", TINY, SAMPLE, "224x112", "--labels", "circle", "--graphs", "8", "--out", tmp_path / "a.toml"
    )
    profile = load_profile(tmp_path / "a.toml")
    assert (
        status == 0 and profile.patches[-1] == 1024 and len(GraphPlan(profile).graphs()) <= 8 and "Padding adds" in out
    )
    assert (
        "need at least"
        in cli("tune", TINY, SAMPLE, "--labels", "circle", "--graphs", "2", "--out", tmp_path / "a.toml")[2]
    )


def test_bench_runs_every_workload(cli, tmp_path):
    flags = ["--repeats", "1", "--max-patches", "256", "--max-new-tokens", "12", "--json", tmp_path / "figures.json"]
    status, out, _ = cli("bench", TINY, *flags)
    figures = json.loads((tmp_path / "figures.json").read_text())["workloads"]
    assert status == 0 and "latency p95" in out and list(figures) == [f"{name}:hybrid" for name in WORKLOADS]
    assert figures["screen:hybrid"]["vision, s"] > figures["screen-again:hybrid"]["vision, s"] == 0
    assert 0 < figures["picture:hybrid"]["first box, s"] <= figures["picture:hybrid"]["latency p50, s"]


@pytest.mark.parametrize(("suffix", "status"), [("", 0), ("<box>None</box>", 1)])
def test_bench_checks_that_the_baseline_gives_the_same_answers(cli, monkeypatch, suffix, status):
    class OwnCode:
        def __init__(self, checkpoint, dtype, device):
            self.detector = NeuronDetector.from_checkpoint(checkpoint)

        def answer(self, request, settings):
            return self.detector.detect(*request, **settings).answer + suffix

    monkeypatch.setattr("la_neuron.tools.bench.OwnCode", OwnCode)
    monkeypatch.setattr("la_neuron.cli.checking._in_own_process", lambda measure, *arguments: measure(*arguments))
    found, out, _ = cli("bench", TINY, "--baseline", TINY, "--repeats", "1", "--workloads", "picture:slow")
    assert found == status and ("The answers differ" in out) == bool(status)
