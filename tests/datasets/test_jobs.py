"""A data set through a server or an endpoint, against what a local detector writes."""

import json
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from la_neuron import InputError, PromptError, detect_dataset
from la_neuron.client import (
    AwsError,
    Client,
    ServerError,
    UnauthorizedError,
    UnavailableError,
    client as client_module,
    endpoints,
)
from la_neuron.core.protocol import ReplicaLostError, error_record
from la_neuron.datasets.runs import server_job
from tests.support.folders import read_records, write_grey
from tests.support.media import write_pages, write_video
from tests.support.recorded import FIXTURES, TINY
from tests.support.running import encoded, in_thread, wait_for

LABELS = "circle,square"
SCORES = ("confidence", "certainty")
LOST = (500, json.dumps(error_record(ReplicaLostError("the replica was lost"))).encode())


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    images = [Image.open(FIXTURES / "images" / f"0{n}.png").convert("RGB").resize((168, 168)) for n in (1, 2, 3)]
    images[0].save(folder / "a.png")
    images[1].save(folder / "b.jpg")
    (folder / "c.jpg").write_bytes((folder / "b.jpg").read_bytes()[:-600])
    (folder / "d.jpg").write_bytes(b"no image")
    write_pages(folder / "e.pdf", images[:2])
    write_video(folder / "f.mp4", images)
    write_pages(folder / "g.tif", images[1:])
    return folder


@pytest.fixture(scope="module")
def local(mixed, eager, tmp_path_factory):
    out = tmp_path_factory.mktemp("local") / "results.jsonl"
    summary = detect_dataset(eager, mixed, LABELS, out=out)
    assert (summary.results, summary.errors) == (9, 2) and summary.detections > 8
    return out


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def greys(tmp_path):
    return [write_grey(tmp_path / "greys" / f"{level}.png", level) for level in range(6)]


def comparable(path, score=list):
    return [
        {
            key: score(value) if key in SCORES else value
            for key, value in each.items()
            if key not in ("stats", "run_plan", "saved_in")
        }
        for each in read_records(path)
    ]


def local_lines(path):
    return comparable(path, lambda scores: pytest.approx(scores, abs=1e-3))  # a shared pass rounds otherwise


class Proxy(BaseHTTPRequestHandler):
    def do_POST(self):
        status, reply = self.server.answer(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(reply)


@pytest.fixture
def proxy(server, monkeypatch):
    """It stands before the real server. A test replaces `answer`, which may call `forward`."""

    def forward(body, **changes):
        reply = server.http.post("/invocations", content=body)
        return reply.status_code, json.dumps(reply.json() | changes).encode() if changes else reply.content

    for module in (client_module, server_job):
        monkeypatch.setattr(module, "FIRST_PAUSE", 0.001)
    with in_thread(ThreadingHTTPServer(("127.0.0.1", 0), Proxy)) as proxy:
        proxy.socket.listen(64)
        proxy.url, proxy.forward, proxy.answer = f"http://127.0.0.1:{proxy.server_port}", forward, forward
        yield proxy


def holds(body, path):
    return json.loads(body)["image"] == encoded(path)


def is_probe(body):
    return json.loads(body)["queries"][0]["task"] == "point"


def run(target, files, out, **settings):
    return detect_dataset(target, files, "circle", out=out, max_new_tokens=1, ask_again=False, **settings)


def test_a_url_gives_the_local_lines_and_drawings(cli, server, mixed, local, out, tmp_path):
    status, _, errors = cli("detect", server.url, mixed, "--labels", LABELS, "--out", out, "--draw", tmp_path / "drawn")
    assert status == 3 and "2 failed" in errors
    assert comparable(out) == local_lines(local) and len(list((tmp_path / "drawn").iterdir())) == 9


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_an_endpoint_gives_the_local_lines(account, front, mixed, local, out, is_asynchronous, monkeypatch):
    monkeypatch.setattr(endpoints, "POLL_SECONDS", 0.01)
    if is_asynchronous:
        front.s3, front.replies = account.s3, "s3://bucket/la-neuron/shapes/replies/"
    detect_dataset("sagemaker://shapes", mixed, LABELS, out=out)
    assert comparable(out) == local_lines(local)
    assert len(front.locations if is_asynchronous else front.bodies) == 11  # with the probe and the damaged image


def test_a_run_begun_here_is_resumed_on_a_server_and_back(server, eager, mixed, local, out):
    out.write_bytes(b"".join(local.read_bytes().splitlines(keepends=True)[:7]))  # it ends within the video
    summary = detect_dataset(Client(server.url), mixed, LABELS, out=out)
    assert (summary.already_done, summary.results) == (3, 4)
    assert detect_dataset(eager, mixed, LABELS, out=out).results == 0
    assert sorted(comparable(out), key=lambda each: each["image"]) == local_lines(local)


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [("model", {"fingerprint": "f" * 64}, "other weights"), ("model_variant", {"quantize": "int8"}, "another variant")],
)
def test_an_update_in_mid_run_mixes_no_lines(proxy, greys, out, key, change, words):
    def updated(body):
        status, reply = proxy.forward(body)
        return status, json.dumps(json.loads(reply) | {key: json.loads(reply)[key] | change}).encode()

    proxy.answer = lambda body: updated(body) if holds(body, greys[2]) else proxy.forward(body)
    with pytest.raises(ServerError, match=f"now serves {words}"):
        run(proxy.url, greys, out)
    assert len(read_records(out)) == 2
    proxy.answer = updated
    with pytest.raises(InputError, match=f"was made with {words}"):
        run(proxy.url, greys, out)


def test_a_server_of_version_0_1_is_refused(proxy, greys, out):
    def earlier(body):
        status, reply = proxy.forward(body)
        return status, json.dumps({key: json.loads(reply)[key] for key in ("results", "model")}).encode()

    proxy.answer = earlier
    with pytest.raises(ServerError, match="Upgrade the server"):
        run(proxy.url, greys, out)


def test_requests_are_in_flight_together_and_no_more_than_asked(cli, proxy, greys):
    def answer(body):
        if is_probe(body):
            return proxy.forward(body)
        held.add(body)
        peaks.append(len(held))
        three.wait(60)
        reply = proxy.forward(body)
        held.remove(body)
        return reply

    held, peaks, three, proxy.answer = set(), [], threading.Barrier(3), answer
    assert cli("detect", proxy.url, *greys, "--labels", "circle", "--max-new-tokens", 1, "--concurrency", 3)[0] == 0
    assert max(peaks) == 3 and len(peaks) == 6


def test_the_default_follows_the_servers_slots(proxy, greys):
    client, proxy.answer = Client(proxy.url), lambda body: proxy.forward(body, slots=48)
    run(client, greys[:1], None)
    assert client.concurrency == 96


def test_a_server_that_is_busy_or_briefly_lost_costs_no_file(proxy, greys, out):
    faults = [(429, b"full"), (503, b"loading"), LOST, (200, b'{"resul'), *[(502, b"bad gateway")] * 5]

    def answer(body):
        seen.append(body)
        return faults.pop(0) if len(seen) > 2 and faults else proxy.forward(body)

    seen, proxy.answer = [], answer
    summary = run(Client(proxy.url, concurrency=1), greys, out)
    assert (summary.results, summary.errors, faults) == (6, 0, [])


def test_an_image_that_kills_its_replica_fails_alone(proxy, greys, out):
    def answer(body):
        sent.append(body)
        if not is_probe(body) and len(sent) <= 7:  # the first six are held by the replica that dies
            six.wait(60)
            return LOST
        return LOST if holds(body, greys[2]) else proxy.forward(body)

    sent, six, proxy.answer = [], threading.Barrier(6), answer
    assert run(proxy.url, greys, out).results == 5
    assert [each["image"] for each in read_records(out) if "failed twice" in each.get("error", "")] == [str(greys[2])]
    assert sum(holds(body, greys[2]) for body in sent) == 2


def test_an_answer_that_the_servers_deadline_cut_off_is_asked_again_as_a_stream(proxy, greys, out):
    def answer(body):
        status, reply = proxy.forward(body)
        is_late = not json.loads(body)["stream"] or holds(body, greys[1])
        return status, reply.replace(b'"max_new_tokens"', b'"deadline"') if is_late else reply

    proxy.answer = answer
    run(proxy.url, greys[:3], out)
    first, second, third = read_records(out)
    assert first["stop_reason"] == third["stop_reason"] == "max_new_tokens" and "deadline" in second["error"]
    assert run(proxy.url, greys[:3], None, deadline=40).errors == 0  # then it is what the user asked for


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ((502, b"bad gateway"), ServerError),
        ((503, b"loading"), UnavailableError),
        ((401, json.dumps(error_record(UnauthorizedError("wrong key"))).encode()), UnauthorizedError),
    ],
)
def test_a_fault_of_the_server_stops_the_run_and_marks_no_file(proxy, greys, out, fault, error):
    def answer(body):
        seen.append(body)
        return fault if len(seen) > 3 else proxy.forward(body)

    seen, proxy.answer = [], answer
    with pytest.raises(error, match="same command resumes"):
        run(Client(proxy.url, retry_seconds=0.05, concurrency=1), greys, out)
    assert len(read_records(out)) == 2 and b'"error"' not in out.read_bytes()
    proxy.answer = proxy.forward
    assert run(proxy.url, greys, out).results == 4


def test_a_long_wait_is_explained(proxy, greys, monkeypatch):
    monkeypatch.setattr(server_job, "SILENT_SECONDS", 0.01)
    proxy.answer = lambda body: proxy.forward(body) if told else (503, b"loading")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        run(proxy.url, greys[:1], None)
    assert f"still waiting for {proxy.url}" in str(told[0].message)


def test_a_server_that_stops_listening_is_waited_for(proxy, greys):
    client = Client(proxy.url)
    client.detect(greys[0], "circle", max_new_tokens=1)
    proxy.shutdown()
    proxy.server_close()
    call = client.submit(greys[0], "circle", max_new_tokens=1)
    wait_for(lambda: call.refusal or call.done())
    assert "cannot reach" in call.refusal
    with ThreadingHTTPServer(proxy.server_address, Proxy) as again:
        again.answer = proxy.forward
        again.handle_request()
        assert call.result(60).image_size == (56, 56)


def test_faults_that_every_file_would_meet_stop_the_run(server, front, greys, out):
    with pytest.raises(PromptError):
        detect_dataset(server.url, greys[:2], "x " * 40_000, task="predict", out=out)
    front.faults.append((403, "AccessDeniedException", {"Message": "not authorized"}))
    with pytest.raises(AwsError, match="not authorized"):
        run("sagemaker://shapes", greys, out)
    with pytest.raises(InputError, match="a URL or sagemaker://NAME, not 'shapes'"):
        run("shapes", greys, out)
    assert not out.exists()


def test_the_official_evaluation_says_how_a_server_is_scored(cli, server, tmp_path):
    (labelled := tmp_path / "labelled.jsonl").write_text('{"image_path": "a.png", "gt": {"cat": []}}')
    assert "To score a server, use --truth" in cli("eval", server.url, labelled)[2]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        *((None, each) for each in (["--dtype", "float32"], ["--draft-rows", 0], ["--trace"], ["--ray"])),
        *(
            (None, each)
            for each in (["--workers", 2], ["--aws-region", "eu-west-1"], ["--requests-s3", "s3://bucket/a"])
        ),
        (TINY, ["--concurrency", 4]),
        (TINY, ["--retry-seconds", 0, "--workers", 2]),
    ],
)
def test_a_flag_that_means_nothing_there_is_refused_by_name(cli, server, greys, model, flags):
    status, _, errors = cli("detect", model or server.url, greys[0], "--labels", "circle", *flags)
    assert status == 1 and errors.startswith(f"error: {flags[0]} is for")
