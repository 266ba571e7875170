"""The client, to a URL and through the real boto3 runtime client, against what a local detector answers."""

import asyncio
import base64
import inspect
import io
import json
import pickle
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from la_neuron import (
    Detection,
    ImageError,
    InputError,
    LaNeuronWarning,
    NeuronDetector,
    PromptError,
    RequestCancelledError,
    SettingsError,
    pages,
)
from la_neuron.client import BusyError, Client, ReplicaLostError, ServerError, TooLargeError
from la_neuron.client.call import RemoteCall
from la_neuron.client.transports import UrlTransport
from la_neuron.core.aws import AwsError
from la_neuron.core.protocol import error_record
from la_neuron.core.queries.tasks import parse_query
from tests.support.front import PAYLOAD_LIMIT
from tests.support.media import with_sample, write_pages, write_video
from tests.support.recorded import FIXTURES, SAMPLE, SHAPES
from tests.support.running import in_thread, saved, wait_for

SMALL = FIXTURES / "images" / "01.png"
CALLS = {
    "detect": ({"box": "square", "circle": "circle"},),
    "predict": ("Point to: square.",),
    "ground_single": ("green square",),
    "ground_multi": ("square",),
    "ground_text": ("square",),
    "detect_text": (),
    "ground_gui": ("square", "point"),
    "point": ("circle",),
    "detect_visual_prompt": (SMALL, (0, 50, 50, 100)),
}


@pytest.fixture(params=["url", "endpoint"])
def client(request, server, front):
    return Client(server.url if request.param == "url" else "sagemaker://shapes")


def essence(result):
    places = [(each.label, each.class_id, each.coordinates) for each in result]
    return places, result.token_ids, result.image_size, result.stop_reason, result.classes, result.stats.prompt_tokens


def test_every_task_method_answers_as_a_detector_does(client, eager):
    for method, arguments in CALLS.items():
        remote, local = (getattr(each, method)(SMALL, *arguments, max_new_tokens=30) for each in (client, eager))
        assert essence(remote) == essence(local), method
    assert client.model["fingerprint"] == eager.engine.source.fingerprint
    assert remote.draw().size == local.draw().size


def test_a_client_and_a_detector_have_the_same_calls():
    def calls(kind):
        members = {name: each for name, each in inspect.getmembers(kind) if name[0] != "_" or name == "__enter__"}
        return {
            name: inspect.isroutine(each) and inspect.signature(each, eval_str=True) for name, each in members.items()
        }

    remote, local = calls(Client), calls(NeuronDetector)
    assert (local.keys() - remote.keys(), remote.keys() - local.keys()) == (
        {"open", "from_checkpoint", "from_pretrained", "engine"},
        {"concurrency"},
    )
    assert [name for name in remote.keys() & local.keys() if remote[name] != local[name]] == []


def test_batches_and_futures_answer_as_a_detectors_do(client, eager):
    def outcomes(detector):
        seen = []
        call = detector.submit(
            detector.encode(SMALL), parse_query("predict", "Point to: square."), on_detection=seen.append
        )
        assert list(call.result()) == seen != []
        return [
            call.result(),
            detector.detect(SMALL, "square", on_detection=seen.append),
            detector.run(SMALL, parse_query("point", "square")),
            asyncio.run(detector.detect_async(SMALL, "square")),
            *detector.detect_batch([SMALL, broken, SAMPLE], "circle", return_errors=True),
            *detector.predict_batch([(SMALL, "Point to: circle.", {"seed": 3}), "no pair"], return_errors=True),
            *detector.iterate(((SMALL, shape) for shape in SHAPES), "ground_multi", ahead=2),
            *detector.run_many(SMALL, [("detect", "square"), ("point", "circle", {"seed": 4})]),
            *detector.run_many(SMALL, []),
        ]

    broken = SMALL.read_bytes()[:200]
    remote, local = outcomes(client), outcomes(eager)
    plain = lambda each: (type(each), str(each)) if isinstance(each, Exception) else essence(each)  # noqa: E731
    assert list(map(plain, remote)) == list(map(plain, local))
    assert client.stats.answer_tokens == sum(each.stats.answer_tokens for each in remote if hasattr(each, "stats"))
    with pytest.warns(LaNeuronWarning, match="cannot clear"):
        client.clear_caches()


def test_pages_and_frames_are_taken_and_whole_documents_refused_alike(server, eager, tmp_path):
    images, client = [Image.open(SMALL).convert("RGB").resize((112, 112))] * 2, Client(server.url)
    for path in (write_pages(tmp_path / "a.pdf", images), write_video(tmp_path / "a.mp4", images)):
        remote, local = (each.detect_batch(pages(path), "square") for each in (client, eager))
        assert list(map(essence, remote)) == list(map(essence, local)) and len(remote[1]) > 0
        remote, local = (each.detect_batch([path], "square", return_errors=True)[0] for each in (client, eager))
        assert repr(remote) == repr(local) and "la_neuron.pages()" in str(remote)


def test_only_so_many_are_sent_at_once_and_closing_cancels_them_all(front):
    front.refusals += [(429, "")] * 10_000
    with Client("shapes", concurrency=2) as client:
        calls = [client.submit(SMALL, f"thing {number}") for number in range(5)]
        wait_for(lambda: len(front.bodies) > 12 and len(set(front.bodies)) > 1)
        assert calls[4].cancel() and not calls[0].done()
    for call in (*calls, client.submit(SMALL, "square")):
        with pytest.raises(RequestCancelledError):
            call.result(30)
    assert len(set(front.bodies)) == 2


def test_a_callback_that_raises_fails_its_call(client):
    with pytest.raises(ZeroDivisionError):
        client.submit(SMALL, "square", on_detection=lambda _: 1 / 0).result(30)


def test_ids_and_phrases_reach_the_server(client):
    classes = [{"id": 7, "name": "tile", "phrases": ["square", "diamond"]}, {"id": 2, "name": "unused"}]
    result = client.detect(SAMPLE, classes)
    assert (result.labels, result.category_ids, result.spare_categories) == (["tile"] * 2, [7], {2: "unused"})


def test_every_kind_of_image(server, eager):
    image = Image.open(SMALL).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    two_pages = saved(image, "TIFF", save_all=True, append_images=[image])
    for source in (image, np.asarray(image), saved(image, "JPEG", exif=exif), two_pages):
        assert essence(Client(server.url).detect(source, SHAPES)) == essence(eager.detect(source, SHAPES))


def test_streaming(client, eager):
    *found, result = client.stream(SAMPLE, SHAPES)
    assert essence(result) == essence(local := eager.detect(SAMPLE, SHAPES))
    assert found == list(result) and isinstance(found[0], Detection)
    assert [each.certainty for each in found] == pytest.approx(local.certainty, abs=1e-4)


def test_a_stream_that_breaks_is_an_error(front):
    front.break_after = 8
    with pytest.raises(AwsError, match="ModelStreamError"):
        list(Client("shapes").stream(SAMPLE, SHAPES))


def test_many_queries(client, eager):
    queries = [("detect", ["square"]), ("point", "circle", {"seed": 4}), ("predict", "x " * 40_000)]
    first, second, third = client.run_many(SMALL, queries, return_errors=True)
    assert essence(first) == essence(eager.detect(SMALL, ["square"]))
    assert essence(second) == essence(eager.point(SMALL, "circle", seed=4))
    assert isinstance(third, PromptError)


def test_errors_are_the_detectors(client, tmp_path):
    with pytest.raises(ImageError, match="damaged"):
        client.detect(SMALL.read_bytes()[:200], "square")
    with pytest.raises(ImageError, match="cannot open"):
        client.detect(tmp_path / "absent.png", "square")
    with pytest.raises(SettingsError, match="did you mean 'seed'"):
        client.detect(SMALL, "square", sed=1)


@pytest.mark.parametrize("method", ["run", "stream"])
def test_a_429_or_503_inside_a_424_is_sent_again(front, method):
    front.refusals += [(429, json.dumps(error_record(BusyError("full")))), (503, "<html>no JSON</html>")]
    assert len(list(getattr(Client("shapes"), method)(SMALL, "square"))) > 0
    assert len(front.bodies) == 3


def test_retrying_ends_and_other_errors_are_never_sent_again(front):
    front.refusals += [(500, json.dumps(error_record(ReplicaLostError("lost")))), *[(429, "")] * 1000]
    with pytest.raises(ReplicaLostError):
        Client("shapes").detect(SMALL, "square")
    assert len(front.bodies) == 1
    with pytest.raises(BusyError):
        Client("shapes", retry_seconds=0.2).detect(SMALL, "square")


def test_retries_wait_as_long_as_the_server_asks_on_one_connection(server, monkeypatch):
    ports, pauses = [], []

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            ports.append(self.client_address[1])
            reply = b"busy" if len(ports) < 3 else server.http.post("/invocations", content=body).content
            self.send_response_only(429 if len(ports) < 3 else 200)
            self.send_header("retry-after", "7")
            self.send_header("content-length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

    monkeypatch.setattr(RemoteCall, "pause", lambda _, seconds: pauses.append(seconds))
    with in_thread(ThreadingHTTPServer(("127.0.0.1", 0), Proxy)) as proxy:
        client = Client(f"http://127.0.0.1:{proxy.server_port}")
        results = [each.detect(SMALL, "square") for each in (client, pickle.loads(pickle.dumps(client)))]
    assert essence(results[0]) == essence(results[1]) and ports == ports[:1] * 4
    assert [int(pause) for pause in pauses if pause] == [7, 7]


def test_a_photo_over_the_payload_limit_is_compressed_before_it_is_shrunk(front):
    noise = np.random.default_rng(0).integers(0, 256, (1400, 1400, 3), np.uint8)
    result = Client("shapes").detect(noise, "square", max_new_tokens=1)
    assert len(saved(Image.fromarray(noise))) * 4 / 3 > PAYLOAD_LIMIT >= len(front.bodies[0])
    assert result.image_size == (1400, 1400) and "sent as a JPEG of 1400×1400 to fit" in result.notices[0]


def sent_image(front):
    return Image.open(io.BytesIO(base64.b64decode(json.loads(front.bodies[-1])["image"])))


def test_a_file_over_the_limit_keeps_its_pixels_if_a_png_of_them_fits(front):
    image = Image.open(SAMPLE).convert("RGB")
    result = Client("shapes", payload_limit=100_000).detect(saved(image, "BMP"), "square")
    assert sent_image(front).tobytes() == image.tobytes() and not result.notices


def test_an_example_that_was_recompressed_has_a_notice_on_its_own_result(front):
    queries = [("detect", "square"), ("visual_prompt", Image.effect_noise((100, 100), 60))]
    results = Client("shapes", payload_limit=60_000).run_many(SMALL, queries, max_new_tokens=1)
    assert [any("an example was sent as a JPEG" in each for each in r.notices) for r in results] == [False, True]


def test_a_server_that_takes_more_than_the_default_gets_the_same_file(server, monkeypatch):
    monkeypatch.setattr(UrlTransport, "payload_limit", 2**20)  # stands for the default limit of a server
    noise, sent, send = saved(Image.effect_noise((1200, 1200), 60)), [], UrlTransport.send
    monkeypatch.setattr(UrlTransport, "send", lambda *given: sent.append(given[1]) or send(*given))
    result = Client(server.url).detect(noise, "cat", max_new_tokens=1)
    assert [base64.b64decode(json.loads(each)["image"]) for each in sent] == [noise]
    assert len(noise) > 2**20 and not any("payload limit" in each for each in result.notices)


def test_a_shrunk_photo_is_answered_in_the_originals_pixels(front, eager):
    scene = np.asarray(Image.open(SAMPLE).convert("RGB").resize((896, 840)), int)
    photo = (scene + np.random.default_rng(0).integers(-4, 5, scene.shape)).clip(0, 255).astype(np.uint8)
    client, expected = Client("shapes", payload_limit=20_000), eager.detect(SAMPLE, "circle", temperature=0)
    with pytest.warns(LaNeuronWarning, match="to fit the payload limit"):
        *found, result = client.stream(photo, "circle", temperature=0)
    assert len(front.bodies[0]) <= 20_000 and result.image_size == (896, 840) and found == list(result)
    assert np.abs(result.xyxy - expected.xyxy * ([2, 840 / 448] * 2)).max() < 40
    client.detect(photo, "circle", tile=896, max_new_tokens=1)
    assert json.loads(front.bodies[1])["queries"][0]["tile"] < 600
    with pytest.raises(TooLargeError, match="no room"):
        client.predict(photo, "x" * 19_900)


def test_a_region_keeps_its_detail_where_the_whole_photo_would_not_fit(front, eager):
    scene, region = with_sample()
    expected = eager.detect(scene, SHAPES, region=region)
    photo = Image.effect_noise(scene.size, 60).convert("RGB")
    photo.paste(scene.crop(region), region[:2])
    for image in (saved(scene), photo):  # the file goes as it is, and of the photo only the region
        *found, result = Client("shapes", payload_limit=500_000).stream(image, SHAPES, region=region)
        assert essence(result) == essence(expected) and found == list(result) and not result.notices


@pytest.mark.parametrize("region", [None, (10, 10, 11, 11)], ids=str)
def test_no_region_is_sent_where_all_that_is_sent_is_searched(front, region):
    Client("shapes").point(Image.new("RGB", (56, 56)), "a", region=region, max_new_tokens=1)
    assert "region" not in json.loads(front.bodies[0])["queries"][0]


def test_a_region_shrinks_with_a_photo_that_another_query_needs_whole(front):
    photo, queries = (
        Image.effect_noise((800, 400), 60),
        [("point", "a", {"region": (400, 200, 900, 500)}), ("point", "a")],
    )
    Client("shapes", payload_limit=20_000).run_many(photo, queries, max_new_tokens=1)
    request = json.loads(front.bodies[0])
    width, height = Image.open(io.BytesIO(base64.b64decode(request["image"]))).size
    assert width < 800 and request["queries"][0]["region"] == [width // 2, height // 2, width, height]


def test_proxy_variables_are_read_as_urllib_reads_them(server, monkeypatch):
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{dead_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1,[::1],fd00::/8")
        assert Client(server.url).detect(SMALL, "square").labels[0] == "square"
        monkeypatch.setenv("no_proxy", "elsewhere")
        with pytest.raises(ServerError, match=r"cannot reach .* through the proxy http://127.*no_proxy"):
            Client(server.url).detect(SMALL, "square")


def test_wrong_addresses(server):
    with pytest.raises(InputError, match="not found"):
        Client(f"{server.url}/elsewhere").detect(SMALL, "square")
    with socket.socket() as unused, pytest.raises(ServerError, match="cannot reach"):
        unused.bind(("127.0.0.1", 0))
        Client(f"http://127.0.0.1:{unused.getsockname()[1]}").detect(SMALL, "square")
    with pytest.raises(SettingsError, match="starts with http"):
        Client("localhost:8080")
    with pytest.raises(SettingsError, match="should look like"):
        Client("ftp://localhost")


def test_a_url_needs_no_torch_and_no_extra(server):
    program = f"""
import sys
sys.modules.update(dict.fromkeys("torch boto3 botocore fastapi starlette uvicorn prometheus_client".split()))
from la_neuron.client import Client
from la_neuron.cli.main import build_parser, main
print(Client({server.url!r}).detect({str(SMALL)!r}, "square").labels[0], build_parser(["serve", "sagemaker"]).prog)
main(["serve", "model"]), main(["sagemaker", "status", "name"])
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ran.stdout == "square la-neuron\n"
    assert "needs torch" in ran.stderr and "la-neuron-client[sagemaker]" in ran.stderr
