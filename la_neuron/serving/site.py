"""The routes for a browser: the page, and the API reference."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse

from la_neuron.serving.reference import reference_page
from la_neuron.serving.service import Service

PAGE = Path(__file__).parent / "page"
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
PAGE_HEADERS = {"content-security-policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'"}


def add_site(app: FastAPI, service: Service) -> None:
    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(reference_page(app.openapi()), headers=PAGE_HEADERS)

    for path, (name, media_type) in PAGE_FILES.items():
        app.get(path, include_in_schema=False)(_file_route(PAGE / name, media_type))


def _file_route(path: Path, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = path.read_bytes()

    async def route() -> Response:
        return Response(content, media_type=media_type, headers=PAGE_HEADERS)

    return route
