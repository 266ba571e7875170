"""Which pages and hosts a server with no key answers."""

import pytest

from la_neuron.core.protocol import ForbiddenError
from la_neuron.core.settings import ServerOptions
from la_neuron.serving.origins import check_origin
from tests.support.running import grey

OWN, OTHER = "127.0.0.1:8080", "other.example:8080"
PROXIED = {"x-forwarded-for": "192.0.2.1"}
SAME = {"sec-fetch-site": "same-origin"}
REBOUND = {"host": OTHER, "origin": f"http://{OTHER}"}
ANSWERED = {
    "a program": ("POST", {"host": OWN}),
    "no host": ("GET", {}),
    "its own page": ("POST", {"host": OWN, "origin": f"http://{OWN}"}),
    "a tunnel": ("POST", {"host": "localhost:9000", "origin": "http://localhost:9000"}),
    "IPv6": ("POST", {"host": "[::1]:8080", "origin": "http://[::1]:8080"}),
    "a container": ("POST", {"host": "host.docker.internal:8080"}),
    "an upstream's name": ("GET", {"host": "backend"}),
    "HTTPS, with the host rewritten": ("POST", {"host": OWN, "origin": "https://a.example"} | SAME),
    "HTTPS, with the host kept": ("POST", {"host": "a.example", "origin": "https://a.example"} | SAME | PROXIED),
    "the page over HTTPS": ("GET", {"host": "a.example", "sec-fetch-site": "none"} | PROXIED),
    "a forwarded host": ("POST", {"host": OWN, "origin": "http://a.example", "x-forwarded-host": "a.example"}),
    "a program behind a proxy": ("POST", {"host": "a.example"} | PROXIED),
}
OTHER_SITES = {
    "another site": ("POST", {"host": OWN, "origin": f"http://{OTHER}"}),
    "another port": ("POST", {"host": OWN, "origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-site"}),
    "a sandbox": ("POST", {"host": OWN, "origin": "null"}),
    "through a proxy": ("POST", {"host": "a.example", "origin": "https://b.example", "sec-fetch-site": "cross-site"}),
}
OTHER_HOSTS = {
    "rebinding": ("POST", REBOUND),
    "rebinding, to read": ("GET", {"host": OTHER}),
    "a page that poses as a proxy": ("POST", REBOUND | PROXIED),
    "the same, to read": ("GET", {"host": OTHER} | PROXIED),
    "a name that begins as ours": ("GET", {"host": "localhost.other.example"}),
    "an unknown name": ("POST", {"host": OTHER}),
}


def answered(cases, on_loopback=True, **options):
    names = set()
    for name, (method, headers) in cases.items():
        try:
            check_origin(ServerOptions(**options), on_loopback, method, "/", headers)
            names.add(name)
        except ForbiddenError as error:
            assert "--cors-origins" in str(error)
    return names


def test_who_is_answered():
    everyone = ANSWERED | OTHER_SITES | OTHER_HOSTS
    assert answered(everyone) == ANSWERED.keys()
    assert answered(everyone, on_loopback=False) == ANSWERED.keys() | OTHER_HOSTS.keys()
    assert answered(everyone, api_key="a") == answered(everyone, cors_origins="*") == everyone.keys()
    allowed = answered(OTHER_SITES | OTHER_HOSTS, cors_origins=f"http://{OTHER}")
    assert allowed == {"another site", *OTHER_HOSTS} - {"a name that begins as ours"}


@pytest.mark.parametrize("headers", [REBOUND, {"host": OTHER}, {"origin": f"http://{OTHER}"}], ids=str)
def test_every_route_but_the_probes_refuses(server, headers):
    before = server.metric("requests_total", status="403")
    reply = server.http.post("/invocations?labels=square", content=grey(), headers=headers)
    assert reply.status_code == 403 and f"--cors-origins http://{OTHER}" in reply.json()["error"]
    paths = ("/", "/openapi.json", "/metrics", "/v1/models", "/ping", "/health")
    assert [server.http.get(path, headers=headers).status_code for path in paths] == [403] * 4 + [200] * 2
    assert server.metric("requests_total", status="403") == before + 5
