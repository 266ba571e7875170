"""Chat completions on a scripted server, which repeats the end of a prompt, and has a key, limits and CORS."""

import httpx
import openai
import pytest
from PIL import Image

from la_neuron import SettingsError
from la_neuron.client import Client
from la_neuron.client.transports import UrlTransport
from la_neuron.core.settings import read_options
from tests.serving.test_chat import body, client_of, pieces
from tests.support.running import grey, scripted_server, wait_for
from tests.support.scripted import box

ORIGIN = "https://labels.example"
CROWDED = body(grey(), "crowd", stream=True, extra_body={"guards": False})  # half a minute while the server is slow
A, B = box(0, 0, 500, 500), box(500, 500, 900, 900)
SLIVERS = [box(500 + 4 * at, 0, 504 + 4 * at, 500) for at in range(4)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = {"api_key": "sesame", "max_prompts": 2, "max_body_mib": 1, "cors_origins": f"http://a.example, {ORIGIN}"}
    with scripted_server(tmp_path_factory.mktemp("chat"), **options) as running:
        yield running.ready()


@pytest.fixture
def client(server):
    wait_for(lambda: server.metric("admitted_prompts") == server.metric("admitted_bytes") == 0)
    with client_of(server) as opened:
        yield opened.with_options(max_retries=0)


@pytest.mark.parametrize(
    ("said", "settings", "kept"),
    [
        pytest.param(f"a</ref>{A}{B}{A}{B}", {}, f"a</ref>{A}{B}", id="repeats"),
        pytest.param(f"a</ref>{A}{''.join(SLIVERS)}", {}, f"a</ref>{A}", id="slivers"),
        pytest.param(f"a</ref>{A}<ref>{'z' * 60}", {}, f"a</ref>{A}<ref>z", id="text"),
        pytest.param(f"a</ref>{A}{A}{B}<ref>b", {}, None, id="stutter"),
        pytest.param("é猫😀", {"guards": False, "generation_mode": "slow", "speculate": False}, None, id="characters"),
    ],
)
def test_a_stream_never_says_what_is_taken_back(client, said, settings, kept):
    asked = body(grey(), f"Say: {said}", extra_body=settings)
    [choice] = client.chat.completions.create(**asked).choices
    streamed = pieces(client.chat.completions.create(**asked, stream=True))
    assert "".join(streamed) == choice.message.content and len(streamed) > (not kept)
    assert choice.message.content == f"<ref>{kept or f'{said}</ref>{box(0, 0, 502, 500)}<|im_end|>'}"
    assert (choice.finish_reason, choice.stop_reason) == (("length", "loop") if kept else ("stop", "end"))


def test_the_key_and_the_size_limit(client):
    stranger = client.with_options(api_key="wrong")
    for call in (stranger.models.list, lambda: stranger.chat.completions.create(**body(grey()))):
        with pytest.raises(openai.AuthenticationError) as refusal:
            call()
        assert refusal.value.code == "UnauthorizedError"
    with pytest.raises(openai.APIStatusError) as refusal:
        client.chat.completions.create(**body(bytes(2**20)))
    assert (refusal.value.status_code, refusal.value.code) == (413, "TooLargeError")


def test_our_own_client_recompresses_what_the_server_refuses(server, monkeypatch):
    monkeypatch.setattr(UrlTransport, "payload_limit", 2**20)  # stands for the default limit of a server
    result = Client(server.url, api_key=server.key).detect(Image.effect_noise((900, 900), 60), "cat")
    assert result.labels == ["cat"] and "to fit the payload limit" in result.notices[0]


def test_a_stream_comes_as_it_is_decoded_and_holds_its_share_until_its_client_leaves(client, server):
    refused = server.metric("requests_total", status="429")
    with server.switched("slow"):
        with client.chat.completions.create(**CROWDED) as chunks, client.chat.completions.create(**CROWDED):
            next(chunk for chunk in chunks if "</box>" in chunk.choices[0].delta.content)
            assert server.ask(grey(), labels="cat").status_code == 429
            with pytest.raises(openai.RateLimitError) as refusal:
                client.chat.completions.create(**body(grey()))
        wait_for(lambda: server.metric("admitted_prompts") == 0)
    assert (refusal.value.type, server.metric("requests_total", status="429")) == ("rate_limit_error", refused + 2)


def test_cors_lets_only_the_named_origins_in_and_needs_no_key_for_a_preflight(server):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        for origin, status in ((ORIGIN, 200), ("https://other.example", 400)):
            assert browser.options("/v1/chat/completions", headers=asking | {"origin": origin}).status_code == status
        reply = browser.post("/v1/chat/completions", headers={"origin": ORIGIN})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (401, ORIGIN)
    with pytest.raises(SettingsError, match="with no path"):
        read_options({"cors_origins": f"{ORIGIN}/"}, {}, in_container=False)
    written = {"cors_origins": "https://A.example:443 http://b.example:443"}
    assert read_options(written, {}, in_container=False).cors_origins == "https://a.example,http://b.example:443"


def test_a_pass_that_fails_ends_a_stream_with_its_error_and_is_not_sent_again(client, server):
    """It is last, as it leaves the server with no replica."""
    with server.switched("slow"), server.switched("loading"), client.chat.completions.create(**CROWDED) as chunks:
        with pytest.raises(openai.InternalServerError) as failure:
            client.with_options(max_retries=2).chat.completions.create(**body(grey(), "short circuit"))
        assert (failure.value.status_code, failure.value.request.headers["x-stainless-retry-count"]) == (500, "0")
        with pytest.raises(openai.APIError, match="status 1200") as failure:
            list(chunks)
        assert failure.value.type == "server_error"
        wait_for(lambda: server.http.get("/ping").status_code == 503)
        for call in (client.models.list, lambda: client.chat.completions.create(**CROWDED)):
            with pytest.raises(openai.InternalServerError) as failure:
                call()
            assert (failure.value.status_code, failure.value.code) == (503, "UnavailableError")
