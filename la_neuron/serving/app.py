"""The routes."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from la_neuron.errors import LaNeuronError
from la_neuron.serving.exchange import Exchange
from la_neuron.serving.keys import check_key
from la_neuron.serving.reference import INVOCATIONS, reference_page, schemas
from la_neuron.serving.refusals import error_record
from la_neuron.serving.replies import error_headers
from la_neuron.serving.service import Service
from la_neuron.version import __version__

PAGE = Path(__file__).parent / "page"
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
PAGE_HEADERS = {"content-security-policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'"}
BATCH_PAYLOAD_MB = 6
BATCH_TOTAL_MB = 100  # SageMaker's limit on payload × concurrency


def build_app(service: Service) -> FastAPI:
    """Every route is `async`, so none waits for a thread, and /ping is prompt whatever else is going on."""
    # FastAPI's own /docs would load its scripts from a CDN.
    app = FastAPI(title="la-neuron", version=__version__, docs_url=None, redoc_url=None)

    @app.post("/invocations", summary="Find things in an image", openapi_extra=INVOCATIONS)
    async def invocations(request: Request) -> Response:
        return Exchange(service, request)

    @app.post("/ping", include_in_schema=False)
    @app.get("/ping", summary="200 when ready; 503 while the model is loading, stalled or dead")
    async def ping() -> Response:
        service.pool.serving()
        return Response()

    @app.get("/execution-parameters", summary="What a SageMaker batch transform job should send at once")
    async def execution_parameters() -> dict[str, Any]:
        slots = service.pool.serving().slots * len(service.pool.replicas)
        payload = min(BATCH_PAYLOAD_MB, service.options.max_body_mib)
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
    app.add_exception_handler(LaNeuronError, _refusal)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.openapi()["components"] = {"schemas": schemas()}  # the document is built once, and kept
    return app


def _file_route(path: Path, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = path.read_bytes()

    async def route() -> Response:
        return Response(content, media_type=media_type, headers=PAGE_HEADERS)

    return route


async def _refusal(_: Request, error: Exception) -> Response:
    record = error_record(error)
    return JSONResponse(record, record["status"], error_headers(record["status"]))


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail.lower()}. Send requests as POST /invocations; GET /docs lists the routes"
    record = {"error": message, "type": "InputError", "status": error.status_code}
    return JSONResponse(record, error.status_code, error.headers)
