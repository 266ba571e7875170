"""A real server in a process of its own, and a stand-in in a thread."""

import base64
import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.recorded import ROOT

PATIENCE = 180  # seconds; only a broken server takes them


def wait_for(condition):
    give_up = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.03)
    return outcome


@contextmanager
def in_thread(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else image.read_bytes()).decode()


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def grey(level=128, size=(56, 56)):
    return saved(Image.new("L", size, level))


def lines(response):
    return [json.loads(line) for line in response.text.splitlines()]


class Server:
    def __init__(self, process, folder, key):
        self.process, self.folder, self.key = process, folder, key
        self.url = wait_for(lambda: self._alive() and self.logged("listening"))[0]["url"]
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)

    def _alive(self):
        assert self.process.poll() is None, self.log
        return True

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def logged(self, event):
        entries = [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]
        return [entry for entry in entries if entry["event"] == event]

    def ready(self):
        wait_for(lambda: self._alive() and self.http.get("/ping").status_code == 200)
        return self

    def ask(self, image, **fields):
        return self.http.post("/invocations", content=json.dumps({"image": encoded(image), **fields}))

    def metric(self, name, **labels):
        """Summed over the labels that are not named."""
        samples = [
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        ]
        return sum(s.value for s in samples if s.name == f"la_neuron_{name}" and labels.items() <= s.labels.items())

    @contextmanager
    def pending(self, image, **fields):
        """A request whose client leaves when the block ends."""
        body = json.dumps({"image": encoded(image), **fields}).encode()
        head = (
            f"POST /invocations HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self.key}\r\nContent-Length: {len(body)}"
        )
        with socket.create_connection((self.http.base_url.host, self.http.base_url.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n".encode() + body)
            yield connection

    @contextmanager
    def switched(self, name):
        """While the block lasts, a scripted server is `slow`, or is kept `loading`."""
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()


@contextmanager
def started(folder, *command, **variables):
    environment = os.environ | {f"LA_NEURON_{name.upper()}": str(value) for name, value in variables.items()}
    environment |= {"SAGEMAKER_BIND_TO_PORT": "0", "LA_NEURON_HOST": "127.0.0.1"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", *map(str, command)], stderr=log, env=environment, cwd=ROOT)
    try:
        server = Server(process, folder, variables.get("api_key"))
        with server.http:
            yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(), process]:
                each.kill()
        process.wait()


def scripted_server(folder, **variables):
    return started(folder, "tests.support.scripted_server", folder, **variables)
