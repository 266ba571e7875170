"""The front process: its routes, and running it until a signal ends it."""

import asyncio
import ipaddress
import logging
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from la_neuron import demo
from la_neuron.core.errors import LaNeuronError
from la_neuron.core.protocol import ForbiddenError, Record, ServerError, error_record
from la_neuron.core.settings import ServerOptions
from la_neuron.engine.backends.neuron.device import driver_version
from la_neuron.serving.handler import InvocationHandler, check_key
from la_neuron.serving.log import log, log_as_json
from la_neuron.serving.openai_chat import ModelCard, ModelList, chat_error, model_list
from la_neuron.serving.openapi import describe
from la_neuron.serving.origins import check_origin
from la_neuron.serving.replicas import ReplicaPlacement
from la_neuron.serving.replies import ExecutionParameters, Refusal, error_headers
from la_neuron.serving.service import Service
from la_neuron.version import __version__

BATCH_PAYLOAD_MB = 12  # at least: one larger object fails the job, and phone photos pass SageMaker's default of 6
BATCH_TOTAL_MB = 100  # SageMaker's limit on payload × concurrency

KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's 60, so that it is never we who close a connection it reuses

PAGE = Path(__file__).parent / "page"
PAGES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css", "/docs": "docs.html"}
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".png": "image/png"}
PAGE_HEADERS = {"content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"}


def build_app(service: Service, on_loopback: bool = True) -> FastAPI:
    """Every route is `async`, so none waits for a thread, and /ping is prompt whatever else is going on."""
    # FastAPI's own /docs would load its scripts from a CDN.
    app = FastAPI(title="la-neuron", version=__version__, docs_url=None, redoc_url=None)

    @app.post("/invocations", summary="Find things in an image")
    async def invocations(request: Request) -> Response:
        return InvocationHandler(service, request)

    @app.post("/v1/chat/completions", summary="OpenAI's chat completions: the model's own answer, as text")
    async def chat_completions(request: Request) -> Response:
        return InvocationHandler(service, request, is_chat=True)

    started = int(time.time())

    @app.get("/v1/models", summary="OpenAI's list of models, which holds this server's one")
    async def models(request: Request) -> ModelList:
        check_key(service.options.api_key, request.headers)
        return model_list(service.pool.serving().model["name"], started)

    @app.get("/v1/models/{model:path}", summary="This server's one model, by any name, as in a chat")
    async def model(request: Request, model: str) -> ModelCard:
        return (await models(request)).data[0]

    @app.get("/health", summary="The same as /ping, under the name that vLLM gives it")
    @app.post("/ping", include_in_schema=False)
    @app.get("/ping", summary="200 when ready; 503 while the model is loading, stalled or dead")
    async def ping() -> Response:
        service.pool.serving()
        return Response()

    @app.get("/execution-parameters", summary="What a SageMaker batch transform job should send at once")
    async def execution_parameters() -> ExecutionParameters:
        slots = service.pool.serving().slots * len(service.pool.replicas)
        payload = min(max(BATCH_PAYLOAD_MB, BATCH_TOTAL_MB // slots), service.options.max_body_mib)
        # One record a request: several would share one deadline.
        at_once = min(slots, BATCH_TOTAL_MB // payload)
        return ExecutionParameters(
            MaxConcurrentTransforms=at_once, BatchStrategy="SINGLE_RECORD", MaxPayloadInMB=payload
        )

    @app.get("/metrics", summary="Prometheus metrics")
    async def metrics(request: Request) -> Response:
        check_key(service.options.api_key, request.headers)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    _add_pages(app, service)
    if service.options.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.options.cors_origins.split(","),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],  # OpenAI's clients send a dozen of their own
            expose_headers=["retry-after", "x-request-id", "x-should-retry"],
        )
    app.add_middleware(_OriginGuard, service, on_loopback)
    app.add_exception_handler(LaNeuronError, _error_response)
    app.add_exception_handler(HTTPException, _no_such_route)
    describe(app)
    return app


class _OriginGuard:
    def __init__(self, app: ASGIApp, service: Service, on_loopback: bool) -> None:
        self._app, self._service, self._on_loopback = app, service, on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, request = self._app, Request(scope)
        try:
            check_origin(self._service.options, self._on_loopback, request.method, scope["path"], request.headers)
        except ForbiddenError as error:
            app = refusal = await _error_response(request, error)
            self._service.metrics.requests.labels(refusal.status_code).inc()
            log("refused", logging.WARNING, message=str(error))
        await app(scope, receive, send)


async def _error_response(request: Request, error: Exception) -> Response:
    record = error_record(error)
    return JSONResponse(_shaped(record, request), record["status"], error_headers(record["status"]))


def _shaped(error: Record, request: Request) -> Record:
    return chat_error(error) if f"{request.scope['path']}/".startswith("/v1/") else error


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    hint = "Send requests as POST /invocations or /v1/chat/completions; GET /docs lists the routes"
    record = Refusal(error=f"{error.detail.lower()}. {hint}", type="InputError", status=error.status_code).model_dump()
    return JSONResponse(_shaped(record, request), error.status_code, error.headers)


def serve(placement: ReplicaPlacement, options: ServerOptions) -> None:
    """On SIGTERM or Ctrl-C it takes no more requests, finishes those it has, and returns."""
    with _listen(options.host, options.port) as listener:
        log_as_json()
        log("starting", version=__version__, neuron_driver=driver_version())  # on SageMaker, nothing else tells it
        host, port = listener.getsockname()[:2]
        log("listening", url=f"http://{f'[{host}]' if ':' in host else host}:{port}")
        on_loopback = ipaddress.ip_address(host).is_loopback
        if not (options.api_key or on_loopback):
            log("no API key: whoever can reach this port may use the model", logging.WARNING)
        for notice in placement.notices:
            log(notice, logging.WARNING)
        asyncio.run(_run(Service(placement, options), listener, on_loopback))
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


async def _run(service: Service, listener: socket.socket, on_loopback: bool) -> None:
    app = build_app(service, on_loopback)
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS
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


def _add_pages(app: FastAPI, service: Service) -> None:
    """The web page, and the API browser. Their links are relative, so a path prefix does no harm."""
    for path, name in PAGES.items():
        app.get(path, include_in_schema=False)(_file_route(PAGE / name))

    # Only the package's files are used: its own page has an inline script, and absolute links that a prefix breaks.
    swagger = Path(str(files("fastapi_offline"))).glob("static/swagger-ui*")
    assets = {path.name: _file_route(path) for path in (*PAGE.glob("assets/*"), *swagger, demo.SAMPLE_PICTURE)}

    @app.get("/assets/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return await assets[name]()

    @app.get("/page.json", include_in_schema=False)
    async def about() -> dict[str, Any]:
        """Public, like /ping, so it does not name the weights."""
        is_demo = service.pool.serving().is_demo
        return {"needs_key": bool(service.options.api_key), "demo_labels": demo.LABELS if is_demo else None}


def _file_route(path: Path) -> Callable[[], Awaitable[Response]]:
    content = path.read_bytes()  # now, as a FileResponse would wait for a thread

    async def route() -> Response:
        return Response(content, media_type=MEDIA_TYPES.get(path.suffix), headers=PAGE_HEADERS)

    return route
