"""The front process: its routes, their OpenAPI description, and running it until a signal ends it."""

import asyncio
import ipaddress
import json
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from html import escape
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from la_neuron.backends.neuron.device import driver_version
from la_neuron.errors import LaNeuronError
from la_neuron.protocol import HuggingFaceInvocation, Invocation, ServerError, error_record
from la_neuron.results.result import ResultRecord
from la_neuron.serving.invocation import InvocationHandler, check_key
from la_neuron.serving.replicas import ReplicaPlacement
from la_neuron.serving.service import STREAM_TYPE, Service, error_headers
from la_neuron.serving.telemetry import log, log_as_json
from la_neuron.settings import ServerOptions
from la_neuron.version import __version__

PAGE = Path(__file__).parent / "page"
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
PAGE_HEADERS = {"content-security-policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'"}
BATCH_PAYLOAD_MB = 12  # at least: one larger object fails the job, and phone photos pass SageMaker's default of 6
BATCH_TOTAL_MB = 100  # SageMaker's limit on payload × concurrency

KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's 60, so that it is never we who close a connection it reuses

REFERENCE = "#/components/schemas/{model}"
ERRORS = {
    400: "The request cannot be used",
    401: "The API key is missing or wrong",
    413: "The request is past a limit",
    415: "The body is a form",
    429: "The server is full. Send it again",
    500: "The replica was lost, or a pass failed. The request may be the cause",
    503: "The model is loading. Send it again",
    504: "The deadline passed, with no boxes to give",
}


def build_app(service: Service) -> FastAPI:
    """Every route is `async`, so none waits for a thread, and /ping is prompt whatever else is going on."""
    # FastAPI's own /docs would load its scripts from a CDN.
    app = FastAPI(title="la-neuron", version=__version__, docs_url=None, redoc_url=None)

    @app.post("/invocations", summary="Find things in an image", openapi_extra=INVOCATIONS)
    async def invocations(request: Request) -> Response:
        return InvocationHandler(service, request)

    @app.post("/ping", include_in_schema=False)
    @app.get("/ping", summary="200 when ready; 503 while the model is loading, stalled or dead")
    async def ping() -> Response:
        service.pool.serving()
        return Response()

    @app.get("/execution-parameters", summary="What a SageMaker batch transform job should send at once")
    async def execution_parameters() -> dict[str, Any]:
        slots = service.pool.serving().slots * len(service.pool.replicas)
        payload = min(max(BATCH_PAYLOAD_MB, BATCH_TOTAL_MB // slots), service.options.max_body_mib)
        # One record a request: several would share one deadline.
        at_once = min(slots, BATCH_TOTAL_MB // payload)
        return {"MaxConcurrentTransforms": at_once, "BatchStrategy": "SINGLE_RECORD", "MaxPayloadInMB": payload}

    @app.get("/metrics", summary="Prometheus metrics")
    async def metrics(request: Request) -> Response:
        check_key(service.options.api_key, request.headers)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(reference_page(app.openapi()), headers=PAGE_HEADERS)

    for path, (name, media_type) in PAGE_FILES.items():
        app.get(path, include_in_schema=False)(_file_route(PAGE / name, media_type))
    app.add_exception_handler(LaNeuronError, _error_response)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.openapi()["components"] = {"schemas": schemas()}  # the document is built once, and kept
    return app


def _file_route(path: Path, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = path.read_bytes()

    async def route() -> Response:
        return Response(content, media_type=media_type, headers=PAGE_HEADERS)

    return route


async def _error_response(_: Request, error: Exception) -> Response:
    record = error_record(error)
    return JSONResponse(record, record["status"], error_headers(record["status"]))


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail.lower()}. Send requests as POST /invocations; GET /docs lists the routes"
    record = {"error": message, "type": "InputError", "status": error.status_code}
    return JSONResponse(record, error.status_code, error.headers)


def serve(placement: ReplicaPlacement, options: ServerOptions) -> None:
    """On SIGTERM or Ctrl-C it takes no more requests, finishes those it has, and returns."""
    with _listen(options.host, options.port) as listener:
        log_as_json()
        log("starting", version=__version__, neuron_driver=driver_version())  # on SageMaker, nothing else tells it
        host, port = listener.getsockname()[:2]
        log("listening", url=f"http://{f'[{host}]' if ':' in host else host}:{port}")
        if not (options.api_key or ipaddress.ip_address(host).is_loopback):
            log("no API key: whoever can reach this port may use the model", logging.WARNING)
        asyncio.run(_run(Service(placement, options), listener))
    log("stopped")


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once and /ping can say why it waits."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as cause:
        reason = str(cause.strerror).partition(" (while")[0]
        raise ServerError(f"cannot listen on {host}:{port}: {reason}. Choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply's body waits 40 ms for its head
    return listener


async def _run(service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(
        build_app(service), log_config=None, access_log=False, lifespan="off", timeout_keep_alive=KEEP_ALIVE_SECONDS
    )
    server = uvicorn.Server(config)
    service.is_stopping = lambda: server.should_exit
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises its signal again when it has drained
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    replicas = asyncio.create_task(service.pool.run())
    replicas.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        replicas.cancel()
        await asyncio.wait([replicas])
    if not replicas.cancelled():
        replicas.result()


def _named(model: str) -> dict[str, str]:
    return {"$ref": REFERENCE.format(model=model)}


INVOCATIONS = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {"schema": {"oneOf": [_named("Invocation"), _named("HuggingFaceInvocation")]}},
            "application/jsonlines": {"schema": {"type": "string", "description": "One JSON request a line"}},
            "image/*": {"schema": {"type": "string", "format": "binary"}},
            "application/pdf": {"schema": {"type": "string", "format": "binary"}},
        },
    },
    "parameters": [
        {"name": "labels", "in": "query", "schema": {"type": "string"}, "description": "Beside a raw image"},
    ],
    "responses": {
        "200": {
            "description": "A result, with `model` and `cut_off`; for queries or pages, a list of them under `results`",
            "content": {
                "application/json": {"schema": {"anyOf": [_named("ResultRecord"), {"type": ["object", "array"]}]}},
                STREAM_TYPE: {"schema": {"type": "string", "description": "Detections, results, and last `done`"}},
            },
        },
        **{
            str(status): {"description": meaning, "content": {"application/json": {"schema": _named("Refusal")}}}
            for status, meaning in ERRORS.items()
        },
    },
}


def schemas() -> dict[str, Any]:
    models = (Invocation, HuggingFaceInvocation, ResultRecord)
    _, document = models_json_schema([(model, "validation") for model in models], ref_template=REFERENCE)
    keys = {"error": {"type": "string"}, "type": {"type": "string"}, "status": {"type": "integer"}}
    return {**document["$defs"], "Refusal": {"type": "object", "properties": keys, "required": list(keys)}}


def reference_page(document: dict[str, Any]) -> str:
    routes = [
        (f"{method.upper()} {path}", operation["summary"])
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    sections = [_table("Routes", routes)]
    for name in ("Invocation", "HuggingFaceInvocation", "HuggingFaceParameters"):
        schema = document["components"]["schemas"][name]
        keys = sorted(schema["properties"].items(), key=lambda item: "description" not in item[1])
        sections.append(_table(name, [_row(key, field, key in schema["required"]) for key, field in keys]))
    sections.append(_table("Refusals", [(str(status), meaning) for status, meaning in ERRORS.items()]))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>la-neuron API</title>'
        '<link rel="icon" href="data:,"><link rel="stylesheet" href="page.css"><h1>la-neuron API</h1>'
        f'<p>From <a href="openapi.json">openapi.json</a>, which any OpenAPI tool reads.</p>{"".join(sections)}</html>'
    )


def _row(key: str, field: dict[str, Any], required: bool) -> tuple[str, ...]:
    kinds = [" | ".join(each.get("enum", [each.get("type", "")])) for each in field.get("anyOf", [field])]
    default = "required" if required else "" if field.get("default") is None else json.dumps(field["default"])
    return key, " | ".join(kind for kind in kinds if kind != "null"), default, field.get("description", "")


def _table(title: str, rows: list[Any]) -> str:
    cells = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<h2>{title}</h2><table>{cells}</table>"
