import pytest

from tests.serving.account import mocked_account
from tests.serving.running import started
from tests.support.recorded import TINY


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The demo checkpoint, run eagerly, so its answers are those of the `eager` detector."""
    with started(tmp_path_factory.mktemp("server"), "la_neuron", "serve", TINY) as running:
        yield running.ready()


@pytest.fixture
def account(monkeypatch):
    """It fails the test if any request breaks the service's model, or is missing from the documented policy."""
    with mocked_account(monkeypatch) as mocked:
        yield mocked
