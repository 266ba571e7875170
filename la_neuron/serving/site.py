"""The routes for a browser: the page, and the API browser. Their links are relative, so a path prefix does no harm."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Response

from la_neuron import demo
from la_neuron.serving.service import Service

PAGE = Path(__file__).parent / "page"
PAGES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css", "/docs": "docs.html"}
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".png": "image/png"}
HEADERS = {"content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"}


def add_site(app: FastAPI, service: Service) -> None:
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
        return Response(content, media_type=MEDIA_TYPES.get(path.suffix), headers=HEADERS)

    return route
