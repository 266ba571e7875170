"""The tools. Their docstrings and their arguments' descriptions are what an agent reads."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from mcp.types import CallToolResult
from pydantic import Field

from la_neuron.core.base_detector import BaseDetector
from la_neuron.core.errors import DeviceError, ImageError
from la_neuron.core.images.containers import SNIFFED_BYTES, kind_of
from la_neuron.core.images.pages import open_pages
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import window_in
from la_neuron.core.queries.tasks import parse_query, parse_settings
from la_neuron.core.results.element import element_in
from la_neuron.core.settings import Paging
from la_neuron.core.threads import DaemonPool
from la_neuron.serving.mcp.allowed_folders import Folders
from la_neuron.serving.mcp.replies import build_reply, draw_window, tool_result

WAIT_SECONDS = 30  # many clients give a call 60, and then tell the agent nothing of why

SMALLEST_TILE = 224  # a slip below this would keep the model busy for hours
PHRASE_TASKS = {"all": "ground_multi", "one": "ground_single", "ui_element": "ground_gui", "text": "ground_text"}

File = Annotated[str, Field(description="The path of an image or a PDF. Not a URL, and not the image's data")]
Phrase = Annotated[str, Field(description="A few words, such as 'the dog on the left' or 'the Save button'")]
Window = Annotated[
    Annotated[list[float], Field(min_length=4, max_length=4)] | None,
    Field(
        description="Zoom in: search only [x1, y1, x2, y2], in pixels, at full resolution. "
        "The answer is still in the whole image's pixels"
    ),
]
Tile = Annotated[
    Annotated[int, Field(ge=SMALLEST_TILE)] | None,
    Field(description="For small things all over a large image: also search tiles this wide, such as 896. It is slow"),
]
PageNumber = Annotated[int, Field(ge=1, description="The page of a PDF or a TIFF, from 1")]
Draw = Annotated[bool, Field(description="Also return a picture of the image or the region with the answer drawn on")]


class ModelLoader:
    """Loads the model behind the handshake, as a client gives up on a server that takes minutes to start."""

    def __init__(self, load: Callable[[], BaseDetector[Any]]) -> None:
        self._load = load
        self._loaded: Future[BaseDetector[Any]] = Future()

    def start(self) -> None:
        self._loaded.set_running_or_notify_cancel()  # so that a call that stops waiting does not cancel it
        DaemonPool(1, "la-neuron-loader").submit(self._run)

    def _run(self) -> None:
        try:
            self._loaded.set_result(self._load())
        except Exception as cause:
            print(f"error: the model failed to load: {cause}", file=sys.stderr)
            advice = "No call can work until the user mends this and restarts the MCP server"
            self._loaded.set_exception(DeviceError(f"the model failed to load: {cause}. {advice}"))

    @property
    def is_loading(self) -> bool:
        return self._loaded.running()

    async def detector(self) -> BaseDetector[Any]:
        with suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(asyncio.wrap_future(self._loaded), WAIT_SECONDS)
        raise DeviceError("the model is still loading, which can take minutes. Make the same call again")

    def close(self) -> None:
        if self._loaded.done() and not self._loaded.exception():
            self._loaded.result().close()


@dataclass(frozen=True)
class Tools:
    loader: ModelLoader
    folders: Folders
    settings: dict[str, Any]  # of every call
    paging: Paging

    async def find_objects(
        self,
        image: File,
        labels: Annotated[list[str], Field(description="One kind of thing in each, such as ['person', 'red car']")],
        region: Window = None,
        tile: Tile = None,
        page: PageNumber = 1,
        draw: Draw = False,
    ) -> CallToolResult:
        """Find and count every instance of one or more kinds of object in an image. Gives a box in pixels for each."""
        return await self._answer("detect", labels, image, page, draw, region=region, tile=tile)

    async def find_phrase(
        self,
        image: File,
        phrase: Phrase,
        kind: Annotated[
            Literal["all", "one", "ui_element", "text"],
            Field(
                description="all: everything that fits. one: the single best match. ui_element: one control in a "
                "screenshot. text: where the phrase's own words are written"
            ),
        ] = "all",
        region: Window = None,
        tile: Tile = None,
        page: PageNumber = 1,
        draw: Draw = False,
    ) -> CallToolResult:
        """Find what a description refers to in an image, a screenshot or a document. Gives boxes in pixels.

        Use it when attributes or position pick the thing out, or to find where given words are written.
        """
        return await self._answer(PHRASE_TASKS[kind], phrase, image, page, draw, region=region, tile=tile)

    async def find_element(
        self, image: File, phrase: Phrase, region: Window = None, page: PageNumber = 1, draw: Draw = False
    ) -> CallToolResult:
        """Find where to click in a screenshot. It looks closely by itself, even at a large screen.

        Click `point` only if `status` is found. Otherwise the element is absent, ambiguous (say which of `detections`
        you mean, with other words or a region) or unsure (try other words or a region).
        """
        return await self._answer("find_element", phrase, image, page, draw, region=region)

    async def point_at(
        self,
        image: File,
        phrase: Phrase,
        region: Window = None,
        tile: Tile = None,
        refine: Annotated[
            bool, Field(description="For a small target on a large screen: look again closely. Not with tile")
        ] = False,
        page: PageNumber = 1,
        draw: Draw = False,
    ) -> CallToolResult:
        """Point at each thing in an image that fits a description, as [x, y] in pixels. To click, use find_element."""
        return await self._answer("point", phrase, image, page, draw, region=region, tile=tile, refine=refine)

    async def read_text(
        self,
        image: File,
        boxes: Annotated[bool, Field(description="Also list each word or line with its box in pixels")] = False,
        region: Window = None,
        tile: Tile = None,
        page: PageNumber = 1,
        draw: Draw = False,
    ) -> CallToolResult:
        """Read the text (OCR) in an image or on one page of a PDF, in reading order.

        For small print, or if the answer is cut off, read one region at a time.
        """
        return await self._answer("detect_text", None, image, page, draw, boxes, region=region, tile=tile)

    async def _answer(
        self, task: str, query: object, name: str, page: int, draw: bool, lists_detections: bool = True, **own: Any
    ) -> CallToolResult:
        # A mistake is told before the wait for the model.
        spec, settings = parse_query(task, query), self.settings | own
        region = parse_settings(task, settings).region
        picture, pages = await asyncio.to_thread(self._open_page, name, page)
        window = await asyncio.to_thread(lambda: window_in(picture.size, region, picture.name))
        detector = await self.loader.detector()
        # Streamed, as closing the stream is how a cancelled call frees a server's slot.
        result = await detector.submit(picture, spec, task, on_detection=lambda _: None, **settings)
        reply = await asyncio.to_thread(build_reply, result, task == "detect_text", lists_detections, pages)
        if task == "find_element":
            element = element_in(result)
            reply.status, reply.point = element.status, element.point
            reply.notices += [element.reason] if element.reason else []
        drawing = None
        if draw:
            drawing, notices = await asyncio.to_thread(draw_window, result, picture, window)
            reply.notices += notices
        return tool_result(reply, drawing)

    def _open_page(self, name: str, page: int) -> tuple[Picture, int | None]:
        """With the number of pages, if the file is of a kind that has them."""
        data = self.folders.read(name)
        kind = kind_of(data[:SNIFFED_BYTES])
        if kind in ("pdf", "tiff"):
            with open_pages(data, self.paging, name) as parts:
                pages = list(parts)
                if page > len(pages):
                    raise ImageError(f"{name} has no page {page}. Its last is page {len(pages)}")
                return pages[page - 1].picture(name), len(pages)
        if kind != "image":
            raise ImageError(f"{name} is a video. Save the frame that you need as an image")
        if page > 1:
            raise ImageError(f"{name} is not a PDF or a TIFF, so it has no page {page}. Leave page out")
        return Picture(data, name), None
