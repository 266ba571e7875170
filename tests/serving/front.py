"""A local stand-in for SageMaker's runtime API, in front of a real server, for the real boto3 client to call."""

import json
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAYLOAD_LIMIT = 6_291_456
CARRIED = ("Content-Type", "X-Amzn-SageMaker-Accept", "X-Amzn-SageMaker-Custom-Attributes")
PART_BYTES = 37  # so that parts end in the middle of records


def frame(payload, **headers):
    packed = b"".join(
        struct.pack("B", len(name) + 1)
        + f":{name.replace('_', '-')}\7".encode()
        + struct.pack(">H", len(value))
        + value.encode()
        for name, value in headers.items()
    )
    lengths = struct.pack(">II", 16 + len(packed) + len(payload), len(packed))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + packed + payload
    return message + struct.pack(">I", zlib.crc32(message))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        front = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        front.bodies.append(body)
        if len(body) > PAYLOAD_LIMIT:
            return self.refuse(400, "ValidationError", {"Message": "Request too large"})
        if front.refusals:
            return self.wrap(*front.refusals.pop(0))
        headers = {name: self.headers[name] for name in CARRIED if name in self.headers}
        with front.container.http.stream("POST", "/invocations", content=body, headers=headers) as reply:
            if reply.status_code != 200:
                return self.wrap(reply.status_code, reply.read().decode())
            self.send_response(200)
            self.send_header(CARRIED[2], reply.headers[CARRIED[2]])
            self.end_headers()
            if not self.path.endswith("-response-stream"):
                return self.wfile.write(reply.read())
            for count, part in enumerate(reply.iter_bytes(PART_BYTES)):
                if count == front.break_after:
                    broken = b'{"Message": "the connection broke", "ErrorCode": "StreamBroken"}'
                    return self.wfile.write(frame(broken, message_type="exception", exception_type="ModelStreamError"))
                self.wfile.write(frame(part, message_type="event", event_type="PayloadPart"))
        return None

    def wrap(self, status, text):
        fields = {"Message": f"Received error ({status})", "OriginalStatusCode": status, "OriginalMessage": text[:2048]}
        self.refuse(424, "ModelError", fields)

    def refuse(self, status, code, fields):
        self.send_response(status)
        self.send_header("x-amzn-ErrorType", code)
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())

    def log_message(self, *_):
        pass


@contextmanager
def front_of(container, monkeypatch):
    """`refusals` are (status, body) that the container seems to give first. `break_after` parts, a stream breaks."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        front.container, front.bodies, front.refusals, front.break_after = container, [], [], None
        front.url = f"http://127.0.0.1:{front.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", front.url)
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()
