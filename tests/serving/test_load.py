"""Admission, fairness, deadlines and departures, on one replica of four slots."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from la_neuron import SettingsError
from la_neuron.client import Client, TooLargeError, UnauthorizedError
from la_neuron.core.settings import read_options
from tests.serving.test_chat import body
from tests.support.running import PATIENCE, encoded, grey, lines, scripted_server, wait_for
from tests.support.scripted_server import CROWD, SLOTS

pytestmark = pytest.mark.slow

MAX_PROMPTS = 12
CROWDED = {"labels": "crowd", "guards": False}  # while the server is slow, its answer takes half a minute


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    limits = {"max_prompts": MAX_PROMPTS, "max_decoded_mib": 40, "max_body_mib": 2, "default_query": "labels=usual"}
    with scripted_server(tmp_path_factory.mktemp("limited"), api_key="sesame", **limits) as running:
        yield running.ready()


@pytest.fixture
def server(limited):
    yield limited
    wait_for(lambda: limited.metric("admitted_prompts") == limited.metric("admitted_bytes") == 0)
    wait_for(lambda: limited.metric("free_slots") == SLOTS)


def test_the_key_guards_the_model_and_the_metrics(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert [stranger.get(path).status_code for path in ("/ping", "/", "/metrics")] == [200, 200, 401]
        wrong = stranger.post("/invocations", content=grey(), headers={"authorization": b"Bearer s\xe9same"})
        assert (wrong.status_code, wrong.headers["www-authenticate"]) == (401, "Bearer")
    with pytest.raises(UnauthorizedError):
        Client(server.url).detect(grey(), "cat")
    assert Client(server.url, api_key="sesame").detect(grey(), "cat").labels == ["cat"]
    assert "sesame" not in server.log


def test_a_raw_image_with_no_query_gets_the_default(server):
    assert server.http.post("/invocations", content=grey()).json()["labels"] == ["usual"]


def test_prompts_are_bounded_and_a_client_that_leaves_frees_its_share(server):
    cancelled = server.metric("results_total")
    with server.switched("slow"):
        with ExitStack() as clients:
            for stream in (False, True, False):  # each is the whole image and three tiles
                clients.enter_context(server.pending(grey(size=(140, 56)), tile=56, stream=stream, **CROWDED))
            wait_for(lambda: server.metric("admitted_prompts") == MAX_PROMPTS and server.metric("free_slots") == 0)
            refused = server.ask(grey(), labels="cat")
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert "12 of 12 prompts" in refused.json()["error"]
            assert server.http.get("/ping").status_code == 200
        wait_for(lambda: server.metric("free_slots") == SLOTS)
    assert server.metric("requests_total", status="499") >= 3
    assert server.metric("results_total") == cancelled
    assert server.metric("answer_tokens_total") < 6 * CROWD


def test_decoded_bytes_are_bounded(server):
    large = grey(size=(2600, 2600))  # a few kilobytes, and 26 MiB once decoded
    with server.switched("slow"), server.pending(large, **CROWDED):
        wait_for(lambda: server.metric("admitted_prompts") == 1)
        assert server.ask(large, labels="cat").status_code == 429
        assert server.ask(grey(), labels="cat").status_code == 200
    refused = server.ask(grey(size=(4000, 4000)), labels="cat")
    assert refused.status_code == 413 and "--max-decoded-mib" in refused.json()["error"]


def test_a_long_body_is_refused_with_or_without_its_length(server):
    for content in (bytes(2**23), iter([bytes(2**20)] * 8)):
        assert "--max-body-mib" in server.http.post("/invocations", content=content).json()["error"]
    with pytest.raises(TooLargeError, match="--max-body-mib"):
        Client(server.url, api_key="sesame").detect(grey() + bytes(2**24), "cat")


def test_a_request_of_many_queries_leaves_slots_and_room_for_others(server):
    with server.switched("slow"), server.pending(grey(), queries=[CROWDED] * 50):
        wait_for(lambda: server.metric("free_slots") == SLOTS // 2)
        ended = server.metric("results_total")
        assert server.ask(grey(), labels="cat").json()["labels"] == ["cat"]
        assert server.metric("results_total") == ended + 1


def test_a_request_of_many_tiles_gives_up_the_next_free_slot(server):
    with server.switched("slow"), server.pending(grey(size=(560, 560)), labels="few", tile=56):
        wait_for(lambda: server.metric("free_slots") == 0)
        assert server.ask(grey(), labels="cat").json()["labels"] == ["cat"]
        assert server.metric("admitted_prompts") == MAX_PROMPTS // 2


def test_two_large_requests_leave_room_for_small_ones(server):
    large = {"image": grey(size=(560, 560)), "tile": 56, **CROWDED}
    with server.switched("slow"), server.pending(**large | {"labels": "few"}):
        wait_for(lambda: server.metric("admitted_prompts"))
        with server.pending(**large) as second:
            assert second.recv(12) == b"HTTP/1.1 429"
            assert [server.ask(grey(), labels="cat").status_code for _ in range(3)] == [200] * 3


def test_boxes_are_streamed_before_the_answer_ends(server):
    content = json.dumps({"image": encoded(grey()), "stream": True, **CROWDED})
    with server.switched("slow"), server.http.stream("POST", "/invocations", content=content) as reply:
        records = reply.iter_lines()
        assert json.loads(next(records))["detection"]["label"] == "crowd"
        assert server.metric("admitted_prompts") == 1


def test_the_deadline_gives_the_boxes_so_far(tmp_path):
    hugging_face = {"inputs": encoded(grey()), "parameters": {"candidate_labels": ["crowd"]}}
    line = json.dumps({"image": encoded(grey()), **CROWDED})
    with scripted_server(tmp_path, deadline=2, stream_deadline=4) as server, ThreadPoolExecutor(3) as pool:
        server.ready()
        with server.switched("slow"):
            plain = pool.submit(server.ask, grey(), deadline=1000, **CROWDED)
            streamed = pool.submit(server.ask, grey(), stream=True, **CROWDED)
            unmarked = server.http.post("/invocations", json=hugging_face)
            plain, streamed = plain.result().json(), lines(streamed.result())[-2]["result"]
            queries = pool.submit(server.ask, grey(), queries=[CROWDED] * 3)
            chat = pool.submit(server.http.post, "/v1/chat/completions", json=body(grey(), "crowd", n=3, guards=False))
            many = server.http.post(
                "/invocations", content=f"{line}\n" * 3, headers={"content-type": "application/jsonl"}
            )
            queries, chat = queries.result().json()["results"], chat.result().raise_for_status().json()
    assert (plain["stop_reason"], plain["cut_off"], streamed["stop_reason"]) == ("deadline", True, "deadline")
    assert 0 < len(plain["xyxy"]) < len(streamed["xyxy"]) < CROWD
    assert (unmarked.status_code, unmarked.json()["type"]) == (504, "DeadlineError")
    assert [each["stop_reason"] for each in chat["choices"]] == ["deadline"] * 3  # the last was never begun
    for outcomes in (queries, lines(many)):
        assert [each.get("stop_reason") or each["type"] for each in outcomes] == [
            "deadline",
            "deadline",
            "DeadlineError",
        ]


def test_a_stalled_upload_does_not_hold_up_a_server_that_is_stopping(tmp_path):
    with scripted_server(tmp_path, deadline=3600) as server, socket.socket() as upload:
        upload.connect((server.ready().http.base_url.host, server.http.base_url.port))
        upload.sendall(b"POST /invocations HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\nthe start")
        wait_for(lambda: server.metric("admitted_bytes"))
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0 and upload.recv(12) == b"HTTP/1.1 503"


@pytest.mark.parametrize("key", ["", " \n", "open sesame", "ses\name"])
def test_an_empty_or_unsendable_key_is_refused_and_never_printed(key, cli, monkeypatch):
    monkeypatch.setenv("LA_NEURON_API_KEY", key)
    status, out, errors = cli("serve", "model")
    assert status == 1 and "an API key is visible ASCII" in errors and "ses" not in out + errors
    if key:
        with pytest.raises(SettingsError, match="an API key") as raised:
            Client("http://127.0.0.1:1")
        assert "ses" not in str(raised.value)


def test_the_newline_that_ends_a_secrets_file_is_no_part_of_the_key(server, monkeypatch):
    monkeypatch.setenv("LA_NEURON_API_KEY", "sesame\n")
    options = read_options({}, os.environ, in_container=False)
    assert options.api_key == "sesame" and "sesame" not in repr(options)
    assert Client(server.url).detect(grey(), "cat").labels == ["cat"]
