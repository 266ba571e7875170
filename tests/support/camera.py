"""A network camera on loopback. It sends MJPEG, and can stall, break off, ask for a password and serve files."""

import base64
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from tests.support.running import in_thread, saved

PASSWORD = "hunter2"
RATE = 30


def jpeg(level, size=(64, 48)):
    return saved(Image.new("RGB", size, (20 * level,) * 3), "JPEG")


class Camera(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.picture = jpeg(1)  # None stalls it
        self.password = PASSWORD
        self.files = {}  # by path: bytes, or a function that gives them
        self.declares_lengths = True
        self.refusals = 0  # how many more connections are turned away
        self.connections = self.bytes_sent = 0
        self.viewers = set()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://ann:{PASSWORD}@{self.address}/live?token={PASSWORD}"

    def verify_request(self, *_):
        self.connections += 1
        return True

    def break_off(self):
        self.viewers.clear()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        if (file := camera.files.get(self.path)) is not None:
            data = file() if callable(file) else file
            self._head(200, {"Content-Length": len(data)} if camera.declares_lengths else {})
            self.wfile.write(data)
        elif not self.path.startswith("/live"):
            self._head(404, {})
        elif self.headers["Authorization"] != "Basic " + base64.b64encode(f"ann:{camera.password}".encode()).decode():
            self._head(401, {"WWW-Authenticate": 'Basic realm="camera"'})
        elif camera.refusals:
            camera.refusals -= 1
            self._head(503, {})
        else:
            self._head(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
            camera.viewers.add(self)
            with suppress(OSError):
                while self in camera.viewers:
                    if data := camera.picture:
                        head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(data)
                        self.wfile.write(head + data + b"\r\n")
                        camera.bytes_sent += len(data)
                    time.sleep(1 / RATE)
            camera.viewers.discard(self)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def running_camera():
    with in_thread(Camera()) as camera:
        yield camera
        camera.break_off()
