"""What the client makes of a refusal that is a proxy's, or that comes from a wrong address."""

import httpx
import pytest

from la_neuron import SettingsError
from la_neuron.client import Client, UnauthorizedError
from la_neuron.client.transports import error_of
from tests.support.recorded import SAMPLE


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("text", ["<html>Sign in</html>", '{"error": "Sign in"}'])
def test_a_proxy_that_refuses_the_caller(status, text):
    error = error_of(httpx.Response(status, text=text))
    assert type(error) is UnauthorizedError and "Sign in" in str(error)


@pytest.mark.parametrize("path", ["/v1", "/v1/", "/v1/chat/completions"])
def test_the_address_for_openais_clients(server, path):
    with pytest.raises(SettingsError, match=f"no route /invocations under .*{path}. Leave out /v1"):
        Client(server.url + path).detect(SAMPLE, "circle")
