"""A local stand-in for SageMaker's runtime API, in front of a real server, for the real boto3 client to call."""

import json
import struct
import uuid
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.running import in_thread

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
        if "DescribeEndpoint" in self.headers.get("X-Amz-Target", ""):
            return self.describe()
        if bool(front.s3) != self.path.endswith("/async-invocations"):
            return self.refuse(400, "ValidationError", {"Message": "Endpoint does not support this inference type."})
        if front.s3:
            return self.enqueue()
        front.bodies.append(body)
        if front.faults:
            return (fault := front.faults.pop(0)) and self.refuse(*fault)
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
                return self.wfile.write(front.edit(reply.read()))
            for count, part in enumerate(reply.iter_bytes(PART_BYTES)):
                if count == front.break_after:
                    broken = json.dumps({"Message": "the stream ended", "ErrorCode": front.break_code}).encode()
                    return self.wfile.write(frame(broken, message_type="exception", exception_type="ModelStreamError"))
                self.wfile.write(frame(part, message_type="event", event_type="PayloadPart"))
        return None

    def describe(self):
        if not self.server.replies:
            return self.refuse(400, "AccessDeniedException", {"Message": "not authorized"})
        self.send_response(200)
        self.end_headers()
        queue = {"OutputConfig": {"S3OutputPath": self.server.replies}}
        return self.wfile.write(json.dumps({"AsyncInferenceConfig": queue}).encode())

    def enqueue(self):
        """The reply or the failure is in S3 by the time that the caller looks, unless the queue `is_stuck`."""
        front, name = self.server, uuid.uuid4().hex
        front.locations.append(self.headers["X-Amzn-SageMaker-InputLocation"])
        bucket, key = front.locations[-1].removeprefix("s3://").split("/", 1)
        if front.refusals:
            front.s3.put_object(Bucket=bucket, Key=f"{name}.error", Body=front.refusals.pop(0)[1])
        elif not front.is_stuck:
            body = front.s3.get_object(Bucket=bucket, Key=key)["Body"].read()
            reply = front.container.http.post("/invocations", content=body)
            front.s3.put_object(
                Bucket=bucket, Key=f"{name}.{'out' if reply.is_success else 'error'}", Body=reply.content
            )
        self.send_response(202)
        self.send_header("X-Amzn-SageMaker-OutputLocation", f"s3://{bucket}/{name}.out")
        self.send_header("X-Amzn-SageMaker-FailureLocation", f"s3://{bucket}/{name}.error")
        self.end_headers()
        self.wfile.write(b"{}")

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


class Front(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, container):
        super().__init__(("127.0.0.1", 0), Handler)
        self.container, self.bodies = container, []
        self.refusals = []  # (status, body) that the container seems to give first
        self.faults = []  # (status, code, fields) of SageMaker's own; None drops the connection
        self.break_after, self.break_code = None, "StreamBroken"  # after so many parts, a stream breaks
        self.edit = lambda reply: reply
        self.s3, self.locations, self.is_stuck = None, [], False  # with an S3 client, the endpoint is asynchronous
        self.replies = None  # its S3OutputPath; with none, the caller may not describe it


@contextmanager
def front_of(container, monkeypatch):
    with in_thread(Front(container)) as front:
        front.url = f"http://127.0.0.1:{front.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", front.url)
        yield front
