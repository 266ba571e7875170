"""What keeps the suite short without changing what it checks."""

import os
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import pytest
from botocore import loaders
from xdist.scheduler import LoadFileScheduling

# Graphs are prepared in a quarter of the time and run three times as long, which suits a test that makes a few passes.
UNOPTIMISED, XLAS_DEFAULT = (f"--xla_backend_optimization_level={level}" for level in (0, 3))
# These load the demo profile's graphs, which XLA prepares once in each process.
DEMO_GRAPH_USERS = {
    f"test_{name}.py" for name in ("buckets", "docs", "engine", "errors", "lookahead", "performance", "recorded")
}


def prepare_graphs_quickly():
    """In child processes too. The reset flag makes XLA read its flags again for each graph."""
    flags = os.environ.get("XLA_FLAGS", "")
    if UNOPTIMISED not in flags and find_spec("torch_neuronx") is None:  # Neuron's compiler would inherit them
        os.environ["XLA_FLAGS"] = f"--xla_flags_reset=true {UNOPTIMISED} {flags}".strip()


@contextmanager
def optimised_graphs():
    """Graphs that are loaded in this block are prepared as a user's are."""

    def swap(old, new):
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "").replace(old, new)

    swap(UNOPTIMISED, XLAS_DEFAULT)
    try:
        yield
    finally:
        swap(XLAS_DEFAULT, UNOPTIMISED)


@contextmanager
def shared_service_models():
    """Otherwise each boto3 session lists and parses AWS's service models again. moto keeps its own, altered copies."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("botocore.session.create_loader", cache(loaders.create_loader))
        yield


class Scheduling(LoadFileScheduling):
    """`--dist loadfile`, with all the users of the demo profile's graphs on one worker."""

    def _split_scope(self, nodeid):
        file = super()._split_scope(nodeid)
        return "demo graphs" if file.rpartition("/")[2] in DEMO_GRAPH_USERS else file
