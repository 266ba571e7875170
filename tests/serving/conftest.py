import pytest

from la_neuron.client import client
from tests.serving.account import mocked_account
from tests.serving.front import front_of
from tests.serving.running import started
from tests.support.recorded import TINY


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The demo checkpoint, run eagerly, so its answers are those of the `eager` detector."""
    with started(tmp_path_factory.mktemp("server"), "la_neuron", "serve", TINY) as running:
        yield running.ready()


@pytest.fixture
def front(server, monkeypatch):
    """SageMaker, for every call that a client makes."""
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.001)
    with front_of(server, monkeypatch) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER", running.url)
        yield running


@pytest.fixture
def account(monkeypatch):
    """It fails the test if any request breaks the service's model, or is missing from the documented policy."""
    with mocked_account(monkeypatch) as mocked:
        yield mocked
