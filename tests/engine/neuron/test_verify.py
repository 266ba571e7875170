"""`verify` against a compiler that gets one graph wrong. Each fault is made on the stand-in's device."""

import re

import pytest
import torch

from la_neuron import compile_model, parse_answer
from la_neuron.cli.tools import verify as verifying
from la_neuron.engine.backends.neuron import runtime
from la_neuron.engine.graphs import GraphPlan
from la_neuron.engine.profiles import Profile
from tests.engine.neuron.conftest import enter_host
from tests.support.recorded import SAMPLE, TINY

BUCKETS = Profile(
    patches=(64, 128), context_rows=(32, 128), cache_length=(128, 256), window_rows=(32,), slots=2, answer_tokens=64
)
GRAPHS = GraphPlan(BUCKETS).graphs()
NAMES = {graph.name for graph in GRAPHS}
ONE_OF_EACH = list({graph.family: graph for graph in GRAPHS if graph.batch == 1}.values())
BUFFER = "layers.1.self_attn.value_cache.entries"


@pytest.fixture(scope="module")
def artifact(needs_xla, tmp_path_factory):
    """In bfloat16, whose limits are wide. It is loaded once, and the reference's side is computed once."""
    with pytest.MonkeyPatch.context() as patch:
        enter_host(patch, tmp_path_factory.mktemp("host"))
        run_reference, kept = verifying._run_reference, {}

        def once(source, build, requests, progress):
            if len(requests) not in kept:
                kept[len(requests)] = run_reference(source, build, requests, progress)
            return kept[len(requests)]

        patch.setattr(verifying, "_run_reference", once)
        patch.setitem(verifying.SETTINGS, "max_new_tokens", 12)
        out = compile_model(TINY, tmp_path_factory.mktemp("inf2") / "model", "inf2", BUCKETS, layers=2, progress=False)
        backend = verifying.load_compiled(out, None, False)
        patch.setattr(verifying, "load_compiled", lambda *_: backend)
        yield out


def spoil(monkeypatch, graph, outputs=None, cache=None):
    """`outputs` edits the list that the graph returns. `cache` makes the last rank's BUFFER of its old and new."""
    start = runtime.LoadedPart.start

    def spoiled(self, asked, tensors):
        if asked != graph:
            return start(self, asked, tensors)
        state = self.model.states[-1]
        old, fetch = state.get(BUFFER), start(self, asked, tensors)
        if cache:
            state[BUFFER] = cache(old, state[BUFFER].clone())
        returned = [fetch(number).clone() for number in range(1 + graph.batch * graph.has_logits)]
        if outputs:
            outputs(returned)
        return returned.__getitem__

    monkeypatch.setattr(runtime.LoadedPart, "start", spoiled)


def blamed(artifact):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verifying, "_compare_answers", lambda *_: None)  # which names no graph, and takes a while
        faults = verifying.verify(artifact, TINY).faults
    return [fault for fault in faults if fault.split()[0] in NAMES]


def test_every_graph_is_compared_whatever_the_images(artifact, cli):
    status, out, _ = cli("verify", artifact, TINY, SAMPLE, "--labels", "circle")
    assert (status, out.split()[-1]) == (0, "PASSED")
    assert set(re.findall(r"^(\w+) .* pass$", out, re.MULTILINE)) == NAMES
    assert re.search(f"graphs compared +{len(GRAPHS)} of {len(GRAPHS)}", out) and re.search("answers +4 of 4", out)


@pytest.mark.parametrize("graph", [each for each in GRAPHS if each.family != "copy"], ids=lambda graph: graph.name)
def test_a_graph_with_one_wrong_output_is_named(artifact, monkeypatch, graph):
    def shift(outputs):
        outputs[graph.batch - 1] = outputs[graph.batch - 1].roll(5, -1)

    spoil(monkeypatch, graph, outputs=shift)
    faults = blamed(artifact)
    assert {fault.split()[0] for fault in faults} == {graph.name} and "has a relative error" in faults[0]


@pytest.mark.parametrize("graph", [each for each in GRAPHS if each.part == "text"], ids=lambda graph: graph.name)
def test_a_graph_that_drops_one_buffers_writes_on_one_rank_is_named(artifact, monkeypatch, graph):
    spoil(monkeypatch, graph, cache=lambda old, new: old)
    assert blamed(artifact) == [f"{graph.name} writes the KV cache wrongly"]


@pytest.mark.parametrize("graph", [each for each in ONE_OF_EACH if each.family != "copy"], ids=lambda graph: graph.name)
def test_one_lost_row_of_an_output_is_enough(artifact, monkeypatch, graph):
    spoil(monkeypatch, graph, outputs=lambda outputs: outputs[0][..., 0, :].zero_())
    assert blamed(artifact)[0].startswith(f"{graph.name} has a relative error")


def zero_a_few_rows(old, new):
    new[tuple((old != new)[:, :, : BUCKETS.cache_length[-1]].any(-1).nonzero()[:3].T)] = 0
    return new


def drop_one_value(old, new):
    place = tuple((old != new)[:, :, : BUCKETS.cache_length[-1]].nonzero()[-1:].T)
    new[place] = old[place]
    return new


def write_a_stray_value(old, new):
    new[0, 0, 0, 0] += 1
    return new


@pytest.mark.parametrize("fault", [zero_a_few_rows, drop_one_value, write_a_stray_value])
@pytest.mark.parametrize("graph", [each for each in ONE_OF_EACH if each.part == "text"], ids=lambda graph: graph.name)
def test_one_wrong_value_in_the_cache_is_enough(artifact, monkeypatch, graph, fault):
    spoil(monkeypatch, graph, cache=fault)
    assert blamed(artifact) == [f"{graph.name} writes the KV cache wrongly"]


@pytest.mark.parametrize("column", [0, -300, -100, -3, -2, -1])  # markup, candidate, its id, and the three totals
def test_each_figure_of_the_summary_is_checked(artifact, monkeypatch, column):
    def raise_one(outputs):
        outputs[-1][..., column] += 100 if column == -2 else 1

    spoil(monkeypatch, GRAPHS[-1], outputs=raise_one)
    assert blamed(artifact) == [f"{GRAPHS[-1].name} summarises its logits wrongly"]


@pytest.mark.parametrize("name", ["cache_mask", "slot", "is_image", "is_patch"])
def test_a_graph_that_misreads_an_input_is_named(artifact, monkeypatch, name):
    graph = GRAPHS[0] if name == "is_patch" else GraphPlan(BUCKETS).prefill(128, 256)
    start = runtime.LoadedPart.start

    def misread(self, asked, tensors):
        if asked == graph:
            wrong = tensors[name].clone()
            wrong[..., wrong.shape[-1] // 2 * (name != "is_image") :] = int(name == "is_patch")
            tensors = tensors | {name: wrong}
        return start(self, asked, tensors)

    monkeypatch.setattr(runtime.LoadedPart, "start", misread)
    assert {fault.split()[0] for fault in blamed(artifact)} == {graph.name}


def test_the_boxes_of_a_few_layers_are_not_judged(artifact, monkeypatch):
    monkeypatch.setattr(verifying, "mean_box_iou", lambda *_: 0.0)
    assert verifying.verify(artifact, TINY).faults == []


def test_equal_boxes_agree_though_they_have_no_area():
    first, second = (parse_answer(f"<ref>a</ref><box><5><{y}><5><{y}></box>", (99, 99)) for y in (5, 50))
    assert (verifying.mean_box_iou([first], [first]), verifying.mean_box_iou([first], [second])) == (1, 0)


def test_a_nan_fails_its_graph(artifact, monkeypatch):
    spoil(monkeypatch, GRAPHS[0], outputs=lambda outputs: outputs[0][0, :1].fill_(torch.nan))
    assert blamed(artifact) == ["vision_p64 has a relative error of nan"]


def test_a_graph_that_cannot_run_is_named_and_the_rest_are_compared(artifact, monkeypatch, cli):
    def fail(outputs):
        raise RuntimeError("Failed to execute the model status=1004")

    spoil(monkeypatch, GraphPlan(BUCKETS).prefill(128, 128), outputs=fail)
    status, out, _ = cli("verify", artifact, TINY)
    assert status == 1 and re.findall(r"^(\w+) .* NOT COMPARED$", out, re.MULTILINE) == ["context_r128_l128"]
    assert "context_r128_l128 could not be compared: Failed to execute" in out and "it gave no answers" in out
    assert re.search(f"graphs compared +{len(GRAPHS) - 1} of {len(GRAPHS)}", out)
