"""The stand-in is only worth its refusals, and its silences."""

import pytest
import torch
from torch import nn

from la_neuron.backends.neuron.sdk import import_nxd

X = torch.ones(2, 4)


@pytest.fixture
def nxd(host):
    module = import_nxd()
    with module.NxDParallelState(world_size=2, tensor_model_parallel_size=2):
        yield module


def module(forward):
    made = type("Probe", (nn.Module,), {"forward": forward})()
    made.weight = nn.Parameter(torch.ones(4))
    made.register_buffer("total", torch.ones(4))
    return made.eval()


def adding(self, x, y=None):
    self.total = self.total + x.sum(0)
    return self.total * self.weight


def rebinding(new):
    def forward(self, x):
        self.total = new(self.total, x)
        return x * self.weight

    return forward


def compiled(nxd, forward=adding, tags=("only",), **options):
    builder = nxd.ModelBuilder(module(forward))
    for tag in tags:
        builder.trace(X, tag=tag)
    return builder.compile(**options)


def loaded(nxd, weights=None, **options):
    model = compiled(nxd, **options)
    model.set_weights(weights or [{"weight": torch.ones(4)}] * 2)
    model.to_neuron()
    return model


def test_the_parallel_state_and_layers(nxd, monkeypatch):
    layers = import_nxd("parallel_layers.layers")
    with pytest.raises(AssertionError):
        layers.ColumnParallelLinear(4, 3)
    with pytest.raises(RuntimeError, match="eval"):
        layers.ColumnParallelLinear(4, 3, pad=True)(X)
    with pytest.raises(RuntimeError), nxd.NxDParallelState(world_size=3, tensor_model_parallel_size=2):
        pass
    monkeypatch.delenv("NEURON_PLATFORM_TARGET_OVERRIDE")
    with pytest.raises(RuntimeError):
        nxd.NxDParallelState()


@pytest.mark.parametrize(
    ("error", "forward", "call"),
    [
        (NotImplementedError, adding, {"args": X, "spmd": False}),
        (NotImplementedError, lambda self, *args: X, {"args": X}),
        (ValueError, lambda self: X, {}),
        (ValueError, lambda self, x, scale=2: x, {"args": X}),
        (ValueError, adding, {"args": [X]}),
        (ValueError, adding, {"args": (X, X + 1, X + 2)}),
        (ValueError, adding, {"kwargs": [X]}),
        (ValueError, adding, {"kwargs": {"x": X, "z": X + 1}}),
        (ValueError, adding, {"args": X, "kwargs": {"x": X}}),
        (ValueError, adding, {"kwargs": {"x": X, "y": None}}),
        (ValueError, adding, {"kwargs": {"y": X}}),
        (ValueError, lambda self, x=None: X, {}),
        (RuntimeError, adding, {"args": (X, X)}),
        (RuntimeError, lambda self, x: x if x.sum() > 0 else -x, {"args": X}),
        (RuntimeError, lambda self, x: {"x": x}, {"args": X}),
        (RuntimeError, lambda self, x: self.total.add_(1) + x, {"args": X}),
        (RuntimeError, rebinding(lambda total, x: total[:2]), {"args": X}),
        (RuntimeError, rebinding(lambda total, x: total.bfloat16()), {"args": X}),
        (RuntimeError, rebinding(lambda total, x: x[0]), {"args": X}),
    ],
)
def test_trace_refuses(nxd, error, forward, call):
    with pytest.raises(error):
        nxd.ModelBuilder(module(forward)).trace(**call)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"tags": ()}),
        (ValueError, {"priority_model_key": "other"}),
        (ValueError, {"compiler_args": {"other": "-O1"}}),
        (RuntimeError, {"compiler_args": ["-O1"]}),
        (RuntimeError, {"forward": lambda self, x: x + 1, "priority_model_key": "only"}),
        (RuntimeError, {"forward": lambda self, x: x.sort().values}),
        *((RuntimeError, {"tags": (tag,)}) for tag in ("a.b", "eval", "layout_transformer")),
    ],
)
def test_compile_refuses(nxd, error, options):
    with pytest.raises(error):
        compiled(nxd, **options)


def test_compile_refuses_graphs_that_disagree(nxd):
    for other in (lambda self, x, y=None: x * self.total, rebinding(lambda total, x: total + 1)):
        builder = nxd.ModelBuilder(module(adding)).trace(X, tag="first")
        builder.model = module(other)
        with pytest.raises(RuntimeError, match="Failed to build"):
            builder.trace(X, tag="second").compile()
    with pytest.raises(RuntimeError):
        nxd.ModelBuilder(module(adding), {"no->such"}).trace(X, tag="only").compile("only")
    with pytest.raises(ValueError, match="None"):
        nxd.ModelBuilder(None).trace(X)


@pytest.mark.filterwarnings("ignore:Removing redundant")
def test_sharding(nxd, tmp_path):
    layers = import_nxd("parallel_layers.layers")
    padded, shared = layers.ColumnParallelLinear(4, 3, bias=False, pad=True), torch.ones(4)
    shards = nxd.shard_checkpoint({"weight": torch.ones(3, 4).double(), "extra": X}, padded)
    assert [shard["weight"].sum() for shard in shards] == [8, 4] and shards[0]["weight"].dtype == torch.float64
    assert nxd.shard_checkpoint({}, layers.RowParallelLinear(4, 4)) == [{}, {}]
    for error, checkpoint, model, options in [
        (KeyError, {}, padded, {}),
        (RuntimeError, {"weight": torch.ones(4, 4)}, padded, {}),
        (RuntimeError, {"weight": torch.ones(3, 5)}, padded, {}),
        (AssertionError, {"weight": torch.ones(3, 4)}, padded, {"end_rank": 2}),
        (RuntimeError, {"weight": shared, "total": shared}, module(adding), {"serialize_path": tmp_path}),
    ]:
        with pytest.raises(error):
            nxd.shard_checkpoint(checkpoint, model, **options)
    with nxd.NxDParallelState():
        pass
    with pytest.raises(AssertionError):
        nxd.shard_checkpoint({}, module(adding))


def test_loading_refuses(nxd, tmp_path):
    (tmp_path / "other.pt").write_bytes(b"PK")
    with pytest.raises(ValueError, match="save"):
        nxd.NxDModel.load(tmp_path / "other.pt")
    for weights in ([{}] * 2, [{"weight": torch.ones(5)}] * 2, [{"weight": X[0].bfloat16()}] * 2, [{"weight": X[0]}]):
        with pytest.raises(RuntimeError):
            loaded(nxd, weights)
    with pytest.raises(ValueError, match="already loaded"):
        loaded(nxd).set_weights([])
    with pytest.raises(RuntimeError, match="not initialized"):
        compiled(nxd)(X)
    with pytest.raises(AssertionError):
        compiled(nxd).read_from_neuron_buffer("total", 0)


@pytest.mark.parametrize(
    ("error", "use"),
    [
        (KeyError, lambda model: model(torch.ones(3, 4))),
        (AssertionError, lambda model: model(X, forward_mode="fast")),
        (AssertionError, lambda model: model(x=X, z=X)),
        (AssertionError, lambda model: model(X, X, X)),
        (AssertionError, lambda model: model(X, model_name="other")),
        (RuntimeError, lambda model: model(X.bfloat16())),
        (RuntimeError, lambda model: model(torch.ones(4, 2).T)),
        (RuntimeError, lambda model: model(X * float("nan"))),
        (KeyError, lambda model: model.read_from_neuron_buffer("other", 0)),
        (KeyError, lambda model: model.write_to_neuron_buffer(X, "total", 0)),
        (KeyError, lambda model: model.get_neff("other")),
    ],
)
def test_running_refuses(nxd, error, use):
    model = loaded(nxd)
    with pytest.raises(error):
        use(model)


def test_state_starts_at_zero_and_is_shared_by_graphs(nxd):
    model = loaded(nxd, tags=("first", "second"))
    with pytest.raises(AssertionError, match="several routes"):
        model(X)
    assert [model(X, model_name=tag)[0] for tag in ("first", "second")] == [2, 4]
    model.to_neuron()
    assert model.read_from_neuron_buffer("total", 1)[0] == 4
    model.replace_weights(model.weights)
    assert model.read_from_neuron_buffer("total", 1)[0] == 0


@pytest.mark.filterwarnings("ignore:Removing redundant")
def test_rank_zero_is_baked_in_without_a_word_and_a_bad_index_is_refused(nxd):
    table = torch.arange(16.0).reshape(4, 4)
    for by_width in (True, False):
        layer = import_nxd("parallel_layers.layers").ParallelEmbedding(4, 4, shard_across_embedding=by_width)
        ids = torch.tensor([0, 3], dtype=torch.int32)
        model = nxd.ModelBuilder(layer).trace(ids, tag="only").compile()
        model.set_weights(nxd.shard_checkpoint({"weight": table}, layer))
        model.to_neuron()
        assert model(ids).equal(table[ids]) == by_width
        with pytest.raises(RuntimeError, match="1006"):
            model(ids - 1)
