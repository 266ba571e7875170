"""A password in a server's URL reaches the server, and nothing else."""

import html
import logging
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from la_neuron import LaNeuronError, detect_dataset, pages
from la_neuron.client import Client
from la_neuron.core.images.picture import as_picture
from la_neuron.core.urls import without_secrets
from tests.support.recorded import SAMPLE
from tests.support.running import in_thread


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("http://ann:hunter2@host:80/a", "http://***@host:80/a"),
        ("https://token@host", "https://***@host"),
        ("rtsp://ann:p@ss/w#o?rd@[::1]:554/live", "rtsp://***@[::1]:554/live"),
        ("http://ann:12/34@host", "http://***@host"),
        ("https://host/a.m3u8?token=hunter2&b", "https://host/a.m3u8?***"),
        ("https://host:80/a?sig=hun@ter2", "https://***"),
        ("https://host:80/a?token=hun@ter2", "https://host:80/a?***"),
        ("rtsp://host:554/user=admin&password=Ab@Secret1&channel=1", "rtsp://host:554/user=admin&password=***"),
        ("rtsp://ann:hunter2@host/user=ann_pwd=hunter2", "rtsp://***@host/user=ann_pwd=***"),
        ("rtsp://ann:hunter2pass=x@host/live", "rtsp://***"),
        ("ann:hunter2@host:80", "***@host:80"),
        ("host:80/a?token=hunter2", "host:80/a?***"),
        ("example.com/a?sig=hunter2", "example.com/a?***"),
        *(
            (each, each)
            for each in ("http://host:80/a", "s3://bucket/a@b", "org/name@main", "a@b?", "a?.png", r"C:\a@b")
        ),
    ],
)
def test_what_is_hidden(given, shown):
    assert without_secrets(given) == shown


@pytest.mark.parametrize(
    "url",
    [
        "http://ann:hunter2/x@host",
        "http://ann:12/hunter2@host",
        "http://ann:hunter2 x@host",
        "ftp://ann:hunter2@host",
        "ann:hunter2@host",
    ],
)
def test_a_malformed_url_is_not_quoted(url):
    with pytest.raises(LaNeuronError, match=r"\*\*\*@host") as raised:
        Client(url)
    assert "hunter2" not in str(raised.value)


def test_the_password_is_sent_and_never_shown_or_saved(server, cli, tmp_path, caplog):
    seen, is_up = set(), True

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.add((self.path, self.headers["authorization"]))
            body = self.rfile.read(int(self.headers["content-length"]))
            if is_up:
                self.send_response_only(200)
                self.end_headers()
                self.wfile.write(server.http.post("/invocations", content=body).content)

    caplog.set_level(logging.DEBUG)
    with in_thread(ThreadingHTTPServer(("127.0.0.1", 0), Proxy)) as proxy:
        url = f"http://ann:hunter2%40@127.0.0.1:{proxy.server_port}/prefix/?token=hunter2"
        detect = ("detect", url, SAMPLE, "--labels", "circle")
        saved = cli(*detect, "--out", tmp_path / "a.jsonl")
        is_up = False
        failed = [cli(*detect), cli(*detect, "--device", "cpu"), cli("eval", url), cli("plan", url)]
    assert saved[0] == 0 and all(status == 1 and "***@127.0.0.1" in errors for status, _, errors in failed)
    assert seen == {("/prefix/invocations?token=hunter2", "Basic YW5uOmh1bnRlcjJA")}
    assert "hunter2" not in f"{saved}{failed}{Client(url)!r}{caplog.text}{(tmp_path / 'a.jsonl').read_text()}"


@pytest.mark.parametrize("address", ["localhost:8080/a?sig=hunter2", "example.com/a?sig=hunter2"])
def test_an_address_without_its_scheme_is_not_quoted(cli, address):
    with pytest.raises(LaNeuronError) as raised:
        Client(address)
    assert "hunter2" not in f"{raised.value}{cli('detect', address, SAMPLE, '--labels', 'circle')}"


@pytest.mark.parametrize(
    ("status", "words"), [(404, r"Cannot POST /invocations\?\*\*\*$"), (308, r"redirects to https://b/invocations\?\*")]
)
def test_a_proxy_that_repeats_the_query_is_not_quoted(status, words):
    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(status)
            self.send_header("location", f"https://b{self.path}")
            self.end_headers()
            self.wfile.write(f"Cannot POST {html.escape(self.path)}".encode())

    proxy = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    with in_thread(proxy), pytest.raises(LaNeuronError, match=words) as raised:
        Client(f"http://127.0.0.1:{proxy.server_port}?a=b&sig=hunter2").detect(SAMPLE, "circle")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["http://bob:s3cret@host/la", "bob:s3cret@host/la", "bob:s3cret@host/la?a=b"])
def test_an_address_given_as_an_image_is_not_quoted(cli, name):
    status, printed, errors = cli("detect", SAMPLE, name, "--labels", "circle")
    assert status == 1 and "***@host/la" in errors and "s3cret" not in printed + errors
    for read in (lambda: as_picture(name).size, lambda: list(pages(name))):
        with pytest.raises(LaNeuronError, match=r"\*\*\*@host/la") as raised:
            read()
        assert "s3cret" not in str(raised.value)


def test_a_password_in_the_path_is_not_quoted(reader):
    url = "http://host/user=admin&password=s3cret&channel=1"
    for read in (
        lambda: detect_dataset(reader, url, "cat", out=None),
        lambda: reader.detect(url, "cat"),
        lambda: list(pages(url)),
    ):
        with pytest.raises(LaNeuronError, match=r"password=\*\*\*") as raised:
            read()
        assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("url", ["http://ann:s3cret@host/a", "rtsp://host/password=a \\s3cret"])
@pytest.mark.parametrize(
    "line", ["{}", "detect m a --labels cat {}", "detect m a --limit {}", "detect m a --limit={}", "plan m --no={}"]
)
def test_a_mistaken_command_line_is_not_quoted(cli, line, url):
    status, _, errors = cli(*(each.format(url) for each in line.split()))
    assert status == 2 and "***" in errors and "s3cret" not in errors
