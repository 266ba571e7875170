"""What the traced graphs hold: nothing that Neuron refuses, and no waste."""

import math
import re
from functools import cache

import pytest
import torch

from la_neuron import CompileError, LaNeuronWarning, compile_model
from la_neuron.cli.tools.cost import AT_BEST, LeastCost, hlo_cost, pass_seconds, traced_modules
from la_neuron.cli.tools.tune import AXES
from la_neuron.engine.artifact.hlo import check_graph, faults
from la_neuron.engine.artifact.options import choose_build
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.graphs import Graph, GraphPlan
from la_neuron.engine.profiles import shipped_profiles
from tests.support.recorded import ROOT, TINY

pytestmark = pytest.mark.usefixtures("needs_xla")

FLOATS, INTEGERS = ((4, 8), torch.float32), ((4, 8), torch.int32)


def traced(function, spec):
    from la_neuron.engine.backends.xla import calls

    return calls.hlo_text(calls.trace(lambda given: [function(given["x"])], {"x": spec}).hlo)


@pytest.mark.parametrize(
    ("function", "spec", "fault"),
    [
        (lambda x: x.sort().values, FLOATS, "operation sort"),
        (lambda x: x.topk(2).values, FLOATS, "operation sort|custom call TopK"),
        (lambda x: x @ x.T, INTEGERS, "integer dot"),
        (lambda x: x.double().exp().float(), FLOATS, "type f64"),
        (lambda x: x @ x.T, ((40_000, 8), torch.float32), "tensor of 6.0 GiB"),
    ],
)
def test_the_check_refuses_what_the_compiler_is_known_to(function, spec, fault):
    with pytest.raises(CompileError, match=f"the graph g contains .*({fault})"):
        check_graph("g", traced(function, spec))


@pytest.mark.parametrize(
    ("function", "spec", "fault"),
    [
        (lambda x: x.flip(0), FLOATS, "operation reverse"),
        (lambda x: x.fmod(3), INTEGERS, "operation remainder"),
        (lambda x: x.long(), INTEGERS, "64-bit integer"),
        (lambda x: x**x, FLOATS, "power with an exponent"),
    ],
)
def test_the_check_only_warns_of_the_rest(function, spec, fault):
    with pytest.warns(LaNeuronWarning, match=f"the graph g contains .*{fault}"):
        check_graph("g", traced(function, spec))


def with_line(line):
    return f"""HloModule m, entry_computation_layout={{(f32[4]{{0}}, s32[])->f32[4]{{0}}}}

ENTRY %main (x: f32[4], at: s32[]) -> f32[4] {{
  %x = f32[4]{{0}} parameter(0)
  %at = s32[] parameter(1)
  {line}
  ROOT %y = f32[4]{{0}} negate(f32[4]{{0}} %x)
}}
"""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "line",
    [
        "%u = f32[4]{0} dynamic-update-slice(f32[4]{0} %x, f32[4]{0} %x, s32[] %at)",
        "%number = s64[] parameter(2)",
        '%u = f32[4]{0} custom-call(f32[4]{0} %x), custom_call_target="AwsNeuronCustomNativeKernel"',
    ],
)
def test_the_check_passes_what_awss_ports_compile(line):
    assert check_graph("g", with_line(line)) is None


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (with_line("%s = f32[4]{0} sort(f32[4]{0} %x), control-predecessors={%x}, dimensions={0}"), "operation sort"),
        (with_line("%s := sort %x"), "cannot be parsed: '%s := sort %x'. --no-check"),
        (with_line("").replace(" {\n", "\n"), "cannot be parsed"),
        ("", "no entry computation"),
    ],
)
def test_the_check_skips_no_line(text, fault):
    with pytest.raises(CompileError, match=fault):
        check_graph("g", text)


def test_compile_runs_the_check(monkeypatch, tmp_path):
    monkeypatch.setattr("la_neuron.engine.model.vision.rotate", lambda x, *_: x.sort().values)
    with pytest.raises(CompileError, match=r"vision_p256.*sort"):
        compile_model(TINY, tmp_path / "model", buckets="demo", layers=1, progress=False)


def test_tracing_leaves_torch_xlas_settings_to_awss_tracer():
    from la_neuron.engine.backends.xla import calls

    traced(lambda x: x * 3, FLOATS)
    assert not calls.native._get_xla_all_numbers_special_scalars()


def test_the_model_never_splits_or_chunks():
    """Under Neuron's settings torch-xla gets both wrong, in HLO that looks legal."""
    sources = list((ROOT / "la_neuron" / "engine" / "model").glob("*.py"))
    assert sources and not [path for path in sources if re.search(r"\.(split|chunk)\(", path.read_text())]


@cache
def full_width(profile):
    """Layers are all alike, so two of them have every operation and shape."""
    build = choose_build(RELEASE, "inf2", profile, layers=2)
    return build, traced_modules(build)


def instructions_of(module, *opcodes):
    return [each for each in module.entry.instructions.values() if each.opcode in opcodes]


def ancestors(module, name):
    found, pending = set(), [name]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += module.entry.instructions[name].operands
    return found


def operand_shape(module, instruction, index):
    return module.entry.instructions[instruction.operands[index]].results[0].shape


@pytest.mark.parametrize("name", shipped_profiles())
def test_every_shipped_profile_is_clean_at_full_width(name):
    modules = full_width(name)[1]
    assert {graph.name: list(faults(module)) for graph, module in modules.items()} == {g.name: [] for g in modules}


@pytest.mark.parametrize("name", shipped_profiles())
def test_no_graph_gathers_the_cache_by_position(name):
    """All that is gathered: embeddings and the head's rows by row, and whole slots by one index each."""
    build, modules = full_width(name)
    for graph, module in modules.items():
        gathers = instructions_of(module, "gather", "dynamic-slice")
        of_slots = [each for each in gathers if operand_shape(module, each, 0)[-1] != RELEASE.text_config.hidden_size]
        assert [math.prod(operand_shape(module, each, 1)) for each in of_slots] == [1] * len(of_slots), graph.name
        picks_a_slot = graph.part == "text" and graph.batch == 1 and build.buckets.slots > 1
        assert len(of_slots) == 4 * picks_a_slot, graph.name


def test_copying_a_slot_reads_no_weight_and_writes_with_one_index():
    build, modules = full_width("default")
    module = modules[build.plan.copy(300)]
    assert not instructions_of(module, "dot")
    assert [math.prod(operand_shape(module, each, 1)) for each in instructions_of(module, "scatter")] == [1] * 4


def test_attention_reads_the_old_cache_and_every_write_waits_for_the_last_layer():
    for graph, module in full_width("default")[1].items():
        if graph.family in ("context", "window", "token"):
            writes, products = instructions_of(module, "scatter"), instructions_of(module, "dot")
            assert len(writes) == 4
            assert not any({write.name for write in writes} & ancestors(module, each.name) for each in products)
            in_layers = {each.name for each in products if each.results[0].shape[-1] < RELEASE.text_config.vocab_size}
            assert all(in_layers <= ancestors(module, write.name) for write in writes)


def test_sizes_and_types_suit_the_chip():
    for graph, module in full_width("default")[1].items():
        for each in instructions_of(module, "reduce"):
            assert each.attribute("dimensions") == str(len(operand_shape(module, each, 0)) - 1), graph.name
        inputs = [each.results[0] for each in instructions_of(module, "parameter")]
        assert {array.shape[-1] for array in inputs if array.dtype == "f32"} <= {
            graph.logit_rows,
            36,
            64,
        }  # temperatures, angles
        outputs = module.entry.root.results
        if graph.family == "vision":
            assert outputs[0].dtype == "bf16"
        elif graph.family != "copy":
            assert (outputs[0].dtype, outputs[0].shape) == ("bf16", (graph.logit_rows, 153_600))
            assert len(instructions_of(module, "dot")) == 2 * (1 + 4 + 1 + 3) + 1  # qkv, attention, o, MLP; the head


def test_no_vision_graph_passes_over_its_scores_to_mask_them():
    for graph, module in full_width("default")[1].items():
        if graph.family == "vision":
            assert max(len(each.results[0].shape) for each in instructions_of(module, "select")) == 1


def test_plan_counts_the_summarys_operations_as_the_graphs_have_them():
    build, modules = full_width("default")
    swept = {graph: hlo_cost(module, graph, build).swept_logits for graph, module in modules.items()}
    assert swept == {graph: LeastCost(build).of(graph).swept_logits for graph in modules}
    graph, plain = DEFAULT.decode(range(8), 32, 1024), build.model_copy(update={"logit_summary": False})
    with_it, without = (pass_seconds(graph, LeastCost(each).of(graph), each, AT_BEST) for each in (build, plain))
    assert with_it - without == pytest.approx(22 * 256 * 153_600 / 143e9 / 2, rel=0.01)


@pytest.mark.parametrize("name", sorted(shipped_profiles().keys() - {"demo", "small"}))
def test_neuron_profiles_and_their_attention_blocks_are_whole_tiles(name):
    build, modules = full_width(name)
    assert not any(size % 128 for axis in AXES for size in getattr(build.buckets, axis))
    module = modules[build.plan.vision(10**6)]
    blocks = [each.results[0].shape[1] for each in instructions_of(module, "exponential")]
    assert len(blocks) > 2 and not any(rows % 128 for rows in blocks)


@cache
def full_size(graph, quantize=None):
    build = choose_build(RELEASE, "inf2", quantize=quantize)
    module = traced_modules(build, [graph])[graph]
    return module, hlo_cost(module, graph, build), LeastCost(build).of(graph)


DEFAULT = GraphPlan(choose_build(RELEASE, "inf2").buckets)
STEPS = [DEFAULT.decode([0], 12, 1024), DEFAULT.decode(range(8), 12, 2048)]


@pytest.mark.parametrize(("graph", "quantize"), [(STEPS[0], None), (STEPS[1], None), (STEPS[0], "int8")])
def test_a_window_reads_the_weights_and_its_cache_bucket_once(graph, quantize):
    module, cost, least = full_size(graph, quantize)
    assert least.bytes <= cost.bytes <= 1.05 * least.bytes
    assert least.bytes == pytest.approx(3.1e9 if quantize else 6.2e9, rel=0.11)
    assert not list(faults(module))


@pytest.mark.parametrize("graph", [Graph("vision", 1024), DEFAULT.prefill(512, 1024)])
def test_vision_and_context_do_no_needless_arithmetic(graph):
    _, cost, least = full_size(graph)
    assert 0.99 * least.operations <= cost.operations <= 1.05 * least.operations


@pytest.mark.parametrize("graph", [*STEPS, Graph("vision", 1024), DEFAULT.prefill(512, 1024)])
def test_no_graph_copies_or_transposes_a_weight_or_the_cache(graph):
    instructions = full_size(graph)[0].entry.instructions.values()
    inputs = {shape for shape, _ in graph.inputs(RELEASE).values()}
    held = {
        each.name
        for each in instructions
        if each.opcode in ("parameter", "scatter") and each.bytes > 2**19 and each.results[0].shape not in inputs
    }
    uses = {each.opcode for each in instructions if held & set(each.operands)}
    assert len(held) > 100 and uses <= {"dot", "gather", "slice", "reshape"}
