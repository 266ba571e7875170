"""What keeps the suite short without changing what it checks."""

import os
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from botocore import loaders
from xdist.scheduler import LoadFileScheduling

# Graphs are prepared in a quarter of the time and run three times as long, which suits a test that makes a few passes.
UNOPTIMISED, XLAS_DEFAULT = (f"--xla_backend_optimization_level={level}" for level in (0, 3))
# Each of these fixtures takes about a minute in each process, so the files that use one run on the same worker.
USERS = {
    "artifact": ("buckets", "decoder_inputs", "docs", "engine", "errors", "lookahead", "performance", "recorded"),
    "thin_twin": ("cpu", "twin"),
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


def shared_fixture_of(test):
    name = Path(test.partition("::")[0]).stem.removeprefix("test_")
    return next((fixture for fixture, users in USERS.items() if name in users), None)


def check_user(fixture):
    test = os.environ["PYTEST_CURRENT_TEST"]
    assert shared_fixture_of(test) == fixture, f"add the file of {test} to speed.USERS, under {fixture}"


class Scheduling(LoadFileScheduling):
    """`--dist loadfile`, with all the users of a costly fixture on one worker."""

    def _split_scope(self, nodeid):
        return shared_fixture_of(nodeid) or super()._split_scope(nodeid)
