"""An order's pictures, inside a replica: the image itself, or each page of a PDF or a TIFF."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from itertools import islice

from PIL import ImageSequence

from la_neuron.errors import ImageError
from la_neuron.extras import require
from la_neuron.inputs.images import decoding, opened
from la_neuron.inputs.pages import POINTS_PER_INCH, SNIFFED_BYTES, Paging, Part, kind_of, open_parts
from la_neuron.inputs.picture import Picture
from la_neuron.inputs.resizing import Size
from la_neuron.serving.orders import Cost, Order, cost_of
from la_neuron.serving.refusals import Record, TooLargeError

MAX_PAGES = 5000
NAME = "the document"

Sheet = tuple[Record, Callable[[], Awaitable[Picture]]]  # its place in the document, and how to get it

_reader = ThreadPoolExecutor(1, "la-neuron-documents")  # PDFium allows one call at a time


async def survey(order: Order) -> Cost:
    return await asyncio.wrap_future(_reader.submit(_cost, order))


@asynccontextmanager
async def sheets(order: Order) -> AsyncIterator[list[Sheet]]:
    if not order.is_document:
        picture = Picture(order.image)
        await asyncio.to_thread(lambda: picture.size)  # a damaged image fails the order once, not each query

        async def decoded() -> Picture:
            return picture

        yield [({}, decoded)]
        return
    stack = ExitStack()
    try:
        parts = await asyncio.wrap_future(_reader.submit(_parts, order, stack))
        yield [(part.place, partial(_render, part)) for part in parts]
    finally:
        _reader.submit(stack.close)


async def _render(part: Part) -> Picture:
    return await asyncio.wrap_future(_reader.submit(part.picture))


def _parts(order: Order, stack: ExitStack) -> list[Part]:
    parts = list(islice(stack.enter_context(open_parts(order.image, Paging(dpi=order.dpi), NAME)), MAX_PAGES + 1))
    if len(parts) > MAX_PAGES:
        raise TooLargeError(f"{NAME} has over {MAX_PAGES:,} pages. Split it")
    if not parts:
        raise ImageError(f"{NAME} has no pages")
    return parts


def _cost(order: Order) -> Cost:
    with ExitStack() as stack:
        pages = len(_parts(order, stack))
    return cost_of(order, max(_page_sizes(order), key=math.prod), pages)


def _page_sizes(order: Order) -> list[Size]:
    if kind_of(order.image[:SNIFFED_BYTES]) == "tiff":
        with opened(order.image, NAME) as tiff:
            return [page.size for page in ImageSequence.Iterator(tiff)]
    pdfium, scale = require("pypdfium2", "media", "Reading a PDF"), order.dpi / POINTS_PER_INCH
    with decoding(NAME), closing(pdfium.PdfDocument(order.image)) as document:
        points = [document.get_page_size(index) for index in range(len(document))]
        return [(math.ceil(width * scale), math.ceil(height * scale)) for width, height in points]
