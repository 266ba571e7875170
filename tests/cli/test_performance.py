"""`plan`, `tune` and `bench`. No test here asserts a time."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from la_neuron import NeuronDetector
from la_neuron.cli.commands.bench import _agree
from la_neuron.cli.tools.bench import USUAL_WORKLOADS, WORKLOADS, fuse_vision_attention
from la_neuron.cli.tools.cost import AT_BEST, LeastCost, graph_named, pass_seconds, prompt_graphs
from la_neuron.cli.tools.tune import AXES, Tuner, sampled_requests
from la_neuron.core.queries.tasks import parse_query
from la_neuron.demo import LABELS
from la_neuron.engine.artifact.options import choose_build
from la_neuron.engine.backends.eager import EagerBackend
from la_neuron.engine.backends.placement import eager_profile
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.graphs import Graph, GraphPlan
from la_neuron.engine.model.attention import Segment, attend
from la_neuron.engine.profiles import load_profile, profile_text
from tests.support.recorded import SAMPLE, SHAPES, TINY
from tests.support.scripted import box, tiny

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


def rows_of(out, start):
    return [re.split(r" {2,}", line) for line in out.splitlines() if re.match(start, line)]


def test_plan_lists_a_profiles_graphs_and_scales_its_estimate_with_the_chips(needs_xla, cli):
    status, out, _ = cli("plan", TINY, "--buckets", "small", "--target", "inf2")
    graphs = GraphPlan(load_profile("small")).graphs()
    assert status == 0 and "Estimate, not measured on a device" in out
    assert [row[0] for row in rows_of(out, r"(vision|context|window|token|copy)_")] == [each.name for each in graphs]
    rates = {int(row[1]): float(row[3].split()[0].replace(",", "")) for row in rows_of(out, r"inf2\.\d*xlarge  ")}
    assert rates[12] == pytest.approx(12 * rates[1], rel=0.02)


def test_plan_prints_in_an_ascii_locale():
    environment = os.environ | {"PYTHONIOENCODING": "ascii:surrogateescape"}  # what the C locale gives
    assert b"900\\xd7900" in subprocess.check_output(
        [sys.executable, "-m", "la_neuron", "plan", "--quick"], env=environment
    )


def test_the_cost_model_counts_what_pytorch_counts_in_a_real_pass():
    detector, counted = NeuronDetector(EagerBackend(tiny()[0], "float32", eager_profile("cpu", None, 1))), {}
    backend, least = detector.engine.backend, LeastCost(choose_build(tiny()[0].config, "cpu"))
    start = backend._start

    def counting(graph, tensors):
        with FlopCounterMode(display=False) as counter:
            fetch = start(graph, tensors)
        counted[graph] = counter.get_total_flops()
        return fetch

    backend._start = counting
    detector.detect(SAMPLE, SHAPES)
    for family, margin in (("vision", 0.02), ("window", 0.1)):  # the demo model's small head is a third padding
        graph = next(graph for graph in counted if graph.family == family)
        assert least.of(graph).operations == pytest.approx(counted[graph], rel=margin), family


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
    assert pass_seconds(graph, LeastCost(build).of(graph), build, AT_BEST) == pytest.approx(measured, rel=0.03)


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
    assert tuner.seconds(profile) < tuner.seconds(load_profile("default"))


def test_tune_writes_a_profile_that_holds_its_sample(cli, tmp_path):
    status, out, _ = cli(
        "tune", TINY, SAMPLE, "224x112", "--labels", "circle", "--graphs", "8", "--out", tmp_path / "a.toml"
    )
    profile = load_profile(tmp_path / "a.toml")
    assert (
        status == 0 and profile.patches[-1] == 1024 and len(GraphPlan(profile).graphs()) <= 8 and "Padding adds" in out
    )
    assert "of its time with the default profile's 29" in out
    assert (
        "need at least"
        in cli("tune", TINY, SAMPLE, "--labels", "circle", "--graphs", "2", "--out", tmp_path / "a.toml")[2]
    )


@pytest.mark.slow
def test_bench_runs_the_usual_workloads(cli, tmp_path):
    flags = ["--repeats", "1", "--max-patches", "256", "--max-new-tokens", "12", "--json", tmp_path / "figures.json"]
    status, out, _ = cli("bench", TINY, *flags)
    figures = json.loads((tmp_path / "figures.json").read_text())["workloads"]
    assert status == 0 and "latency p95" in out and list(figures) == [f"{name}:hybrid" for name in USUAL_WORKLOADS]
    assert figures["screen:hybrid"]["vision, s"] > figures["screen-again:hybrid"]["vision, s"] == 0
    assert 0 < figures["queue:hybrid"]["device busy, %"] <= 100 and figures["queue:hybrid"]["images a second"] > 0
    assert 0 < figures["picture:hybrid"]["first box, s"] <= figures["picture:hybrid"]["latency p50, s"]


@pytest.mark.slow
def test_bench_prices_the_passes_that_an_inf2_would_run(cli, tmp_path):
    def estimate(*flags):
        given = ["--workloads", "picture", "--repeats", "1", "--rehearse", "demo", "--json", tmp_path / "out.json"]
        assert cli("bench", TINY, *given, *flags)[0] == 0
        figures = json.loads((tmp_path / "out.json").read_text())["workloads"]["picture:hybrid"]
        return figures["decoder passes"], figures["real model on an inf2, ms (estimate)"]

    (passes, plain), (fewer, ahead) = estimate("--draft-rows", "0"), estimate("--dtype", "fp32")
    build, step = choose_build(RELEASE, "inf2"), Graph("window", 12, 512)
    each = 1000 * pass_seconds(step, LeastCost(build).of(step), build)
    assert fewer < passes and plain - ahead == pytest.approx((passes - fewer) * each, rel=0.25)


def test_plan_counts_lookahead(cli, tmp_path):
    def slowest(profile):
        (tmp_path / "a.toml").write_text(profile_text(profile))
        out = cli("plan", "--target", "inf2", "--quick", "--buckets", tmp_path / "a.toml")[1]
        return int(rows_of(out, r"inf2\.xlarge  ")[0][2].split()[-1])

    default = load_profile("default")
    assert slowest(default) < slowest(default.model_copy(update={"window_rows": (12,)})) - 2 * 26  # two passes' ms


@pytest.mark.parametrize("name", ["default", "throughput"])
def test_a_graph_is_found_again_by_its_name(name):
    plan = GraphPlan(load_profile(name))
    assert [graph_named(plan, graph.name) for graph in plan.graphs()] == plan.graphs()


CARRIED_CODE = """
import torch
from transformers import BatchFeature, PretrainedConfig, PreTrainedModel

class Config(PretrainedConfig):
    model_type = "carried"

class Processor:
    tokenizer = None
    register_for_auto_class = classmethod(lambda cls: None)
    from_pretrained = classmethod(lambda cls, *_, **__: cls())

    def py_apply_chat_template(self, turns, **_):
        return turns[0]["content"][1]["text"]

    def __call__(self, text, images, return_tensors):
        return BatchFeature({"pixel_values": torch.zeros(images[0].size), "text": torch.tensor([*text[0].encode()])})

class Model(PreTrainedModel):
    config_class = Config
    from_pretrained = classmethod(lambda cls, *_, config, **__: cls(config))

    def generate(self, pixel_values, text, generation_mode, temperature, **_):
        asked = [bytes(text.tolist()).decode(), generation_mode, temperature]
        return self.config.answer if asked == self.config.asked else "another answer"
"""


@pytest.mark.parametrize(("mode", "status"), [("slow", 0), ("fast", 1)])
@pytest.mark.slow
def test_bench_runs_a_checkpoints_own_code_and_compares_the_answers(eager, cli, monkeypatch, tmp_path, mode, status):
    """NVIDIA's code cannot be held here. This code has its interface, and knows the answer to one prompt."""
    prompt = "Locate all the instances that matches the following description: " + "</c>".join(LABELS) + "."
    answer = eager.predict(SAMPLE, prompt, generation_mode="slow", temperature=0).answer
    classes = {f"Auto{name}": f"code.{name}" for name in ("Config", "Model", "Processor")}
    config = {"model_type": "carried", "auto_map": classes, "asked": [prompt, "slow", 0], "answer": answer}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(CARRIED_CODE)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    if status:  # the other case starts the measuring processes, which spend their time on imports
        monkeypatch.setattr("la_neuron.cli.commands.bench.in_own_process", lambda measure, *given: measure(*given))
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.setattr(sys, "path", [*sys.path])
    found, out, _ = cli("bench", TINY, "--baseline", tmp_path, "--repeats", "1", "--workloads", f"picture:{mode}")
    assert found == status and ("The answers differ" in out) == bool(status)


def test_the_scenes_are_all_different():
    assert len({image.tobytes() for image, _ in WORKLOADS["scenes"]().requests}) == 256


def test_on_a_gpu_the_baselines_vision_attention_is_fused_and_its_boxes_are_compared(monkeypatch):
    official = SimpleNamespace(VL_VISION_ATTENTION_FUNCTIONS={"sdpa": None})
    monkeypatch.setitem(sys.modules, "official_vit", official)
    fuse_vision_attention(SimpleNamespace(vision_model=type("Encoder", (), {"__module__": "official_vit"})()))
    given = torch.randn(3, 20, 4, 16)
    queries, keys, values = given.transpose(1, 2)
    expected = attend(queries / 4, Segment(keys, values, torch.ones(1, 1, 20, dtype=torch.bool)))
    fused = official.VL_VISION_ATTENTION_FUNCTIONS["sdpa"](*given, q_cu_seqlens=None, k_cu_seqlens=None)
    torch.testing.assert_close(fused, expected.transpose(0, 1).flatten(1))

    ours, close, far = ([f"<ref>cat</ref>{box(left, 0, 500, 500)}"] for left in (0, 5, 300))
    assert _agree(ours, close, "cuda:0") and not _agree(ours, far, "cuda:0") and not _agree(ours, close, "cpu")
