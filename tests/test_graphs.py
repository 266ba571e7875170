"""What the traced graphs hold: nothing that Neuron refuses, and no waste."""

import re
from functools import cache

import pytest
import torch

from la_neuron import CompileError, compile_model
from la_neuron.checkpoint.release import RELEASE
from la_neuron.compiler.hlo import parse_hlo
from la_neuron.compiler.lint import check_graph, faults
from la_neuron.compiler.options import choose_build
from la_neuron.compiler.plan import GraphPlan
from la_neuron.compiler.profile import shipped_profiles
from la_neuron.performance.cost import LeastCost, hlo_cost, traced_modules
from la_neuron.shapes import Graph
from tests.support.recorded import ROOT, TINY

pytestmark = pytest.mark.usefixtures("needs_xla")

FLOATS, INTEGERS = ((4, 8), torch.float32), ((4, 8), torch.int32)


def traced(function, spec):
    from la_neuron.backends.xla import calls

    return parse_hlo(calls.hlo_text(calls.trace(lambda given: [function(given["x"])], {"x": spec}).hlo))


@pytest.mark.parametrize(
    ("function", "spec", "fault"),
    [
        (lambda x: x.sort().values, FLOATS, "operation sort"),
        (lambda x: x.topk(2).values, FLOATS, "operation sort|custom call TopK"),
        (lambda x: x.flip(0), FLOATS, "operation reverse"),
        (lambda x: x.fmod(3), INTEGERS, "operation remainder"),
        (lambda x: x @ x.T, INTEGERS, "integer dot"),
        (lambda x: x.double().exp().float(), FLOATS, "type f64"),
        (lambda x: x.long(), INTEGERS, "64-bit integer"),
        (lambda x: x**x, FLOATS, "power with an exponent"),
        (lambda x: x @ x.T, ((40_000, 8), torch.float32), "tensor of 6.0 GiB"),
    ],
)
def test_the_check_refuses(function, spec, fault):
    with pytest.raises(CompileError, match=f"the graph g has .*({fault})"):
        check_graph("g", traced(function, spec))


def test_compile_runs_the_check(monkeypatch, tmp_path):
    monkeypatch.setattr("la_neuron.model.vision.rotate_pairs", lambda x, cos, sin: x.flip(0))
    with pytest.raises(CompileError, match=r"vision_p256.*reverse"):
        compile_model(TINY, tmp_path / "model", progress=False)


def test_the_model_never_splits_or_chunks():
    """Under Neuron's settings torch-xla gets both wrong, in HLO that looks legal."""
    sources = list((ROOT / "la_neuron" / "model").glob("*.py"))
    assert sources and not [path for path in sources if re.search(r"\.(split|chunk)\(", path.read_text())]


@pytest.mark.parametrize("name", shipped_profiles())
def test_every_shipped_profile_at_full_width(name):
    """Layers are all alike, so two of them have every operation and shape."""
    modules = traced_modules(choose_build(RELEASE, "inf2", name, layers=2))
    assert {graph.name: list(faults(module)) for graph, module in modules.items()} == {g.name: [] for g in modules}


@cache
def full_size(graph, quantize=None):
    build = choose_build(RELEASE, "inf2", quantize=quantize)
    module = traced_modules(build, [graph])[graph]
    return module, hlo_cost(module), LeastCost(build).of(graph)


DEFAULT = GraphPlan(choose_build(RELEASE, "inf2").buckets)
STEPS = [DEFAULT.step([0], 12, 1024), DEFAULT.step(range(8), 12, 2048)]


@pytest.mark.parametrize(("graph", "quantize"), [(STEPS[0], None), (STEPS[1], None), (STEPS[0], "int8")])
def test_a_window_reads_the_weights_and_its_cache_bucket_once(graph, quantize):
    module, cost, least = full_size(graph, quantize)
    assert least.bytes <= cost.bytes <= 1.05 * least.bytes
    assert least.bytes == pytest.approx(3.1e9 if quantize else 6.2e9, rel=0.11)
    assert not list(faults(module))


@pytest.mark.parametrize("graph", [Graph("vision", 1024), DEFAULT.context(512, 1024)])
def test_vision_and_context_do_no_needless_arithmetic(graph):
    _, cost, least = full_size(graph)
    assert 0.99 * least.operations <= cost.operations <= 1.05 * least.operations


@pytest.mark.parametrize("graph", [*STEPS, Graph("vision", 1024), DEFAULT.context(512, 1024)])
def test_no_graph_copies_or_transposes_a_weight_or_the_cache(graph):
    instructions = full_size(graph)[0].entry.instructions.values()
    inputs = {shape for shape, _ in graph.inputs(RELEASE).values()}
    held = {
        each.name
        for each in instructions
        if each.opcode in ("parameter", "scatter") and each.bytes > 2**19 and each.results[0].shape not in inputs
    }
    uses = {each.opcode for each in instructions if held & set(each.operands)}
    assert len(held) > 100 and uses <= {"dot", "gather", "slice", "scatter", "tuple"}
