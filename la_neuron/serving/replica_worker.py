"""A replica's process: its messages to and from the front, and the one detector that runs its requests."""

import asyncio
import math
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from la_neuron.core.errors import ImageError, LaNeuronError
from la_neuron.core.images.pages import Page, open_pages
from la_neuron.core.images.picture import Picture
from la_neuron.core.protocol import DeadlineError, Record, TooLargeError, detection_record, error_record
from la_neuron.core.queries.tasks import TaskSpec, example_from_box, parse_query
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Paging
from la_neuron.core.stats import Stats
from la_neuron.engine.checkpoint.demo import is_demo_model
from la_neuron.engine.decoding.stops import Stops
from la_neuron.engine.detector import NeuronDetector, submit_for_text
from la_neuron.serving.log import LOG, log_as_json
from la_neuron.serving.replies import served_result
from la_neuron.serving.requests import Cost, InferenceRequest, Query, cost_of

LENGTH_BYTES = 8

HEARTBEAT_SECONDS = 0.25
SHORTEST_DEADLINE = 1e-6  # seconds, for a request whose time is already up

Loader = Callable[[], NeuronDetector]  # it is pickled, to run in the replica
Emit = Callable[[Record | None], None]

MAX_PAGES = 5000
NAME = "the document"

LazyPage = tuple[Record, Callable[[], Awaitable[Picture]]]  # its place in the document, and how to get it

_reader = ThreadPoolExecutor(1, "la-neuron-documents")  # PDFium allows one call at a time


@dataclass(frozen=True)
class RunRequest:
    request: InferenceRequest
    arrived: float  # this and the next are on the clock of time.monotonic, which processes share
    deadline: float
    calls_at_once: int


@dataclass(frozen=True)
class EstimateCost:
    """Asks what a document's pages will cost. The front opens none, as a bad one can crash its reader."""

    request: InferenceRequest


@dataclass(frozen=True)
class Assignment:
    number: int
    task: RunRequest | EstimateCost | None  # None cancels


@dataclass(frozen=True)
class Event:
    number: int
    record: Record | None  # None is the end


@dataclass(frozen=True)
class Loaded:
    model: Record  # its name and fingerprint
    slots: int
    variant: Record = field(default_factory=dict)
    is_demo: bool = False
    backend: str = ""  # with its device and dtype


@dataclass(frozen=True)
class Failed:
    reason: str


@dataclass(frozen=True)
class Heartbeat:
    seconds_in_pass: float
    free_slots: int
    stats: Stats


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end, limit=2**20))

    def send(self, message: object) -> None:
        """Never waits: admission bounds what can pile up."""
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(LENGTH_BYTES, "big") + data)

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Ends when the other side has gone."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES), "big")
                yield pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()


def run_worker(end: socket.socket, loader: Loader) -> None:
    # A signal to the whole process group must not end a replica that the front is still draining.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    log_as_json()
    asyncio.run(_serve(end, loader))


def _exit_with_parent() -> None:
    """An orphan would hold its NeuronCores for ever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


async def _serve(end: socket.socket, loader: Loader) -> None:
    channel = await Channel.over(end)
    try:
        detector = loader()
        backend = detector.engine.backend
        model = {"name": backend.source.name, "fingerprint": backend.source.fingerprint}
        variant, is_demo = detector.variant.model_dump(), is_demo_model(backend.source.config)
        channel.send(Loaded(model, detector.engine.slots, variant, is_demo, backend.name))
    except (LaNeuronError, OSError) as error:
        channel.send(Failed(str(error)))
        return
    heartbeat = asyncio.create_task(_send_heartbeats(detector, channel))
    running: dict[int, asyncio.Task[None]] = {}
    async for assignment in channel:
        if assignment.task:
            running[assignment.number] = asyncio.create_task(_do(detector, channel, assignment.number, assignment.task))
        else:
            running.pop(assignment.number).cancel()
    heartbeat.cancel()


async def _send_heartbeats(detector: NeuronDetector, channel: Channel) -> None:
    engine = detector.engine
    while not engine.failure:
        channel.send(Heartbeat(engine.seconds_in_pass, engine.free_slots, engine.stats))
        await asyncio.sleep(HEARTBEAT_SECONDS)
    channel.send(Failed(str(engine.failure)))
    channel.close()


async def _do(detector: NeuronDetector, channel: Channel, number: int, task: RunRequest | EstimateCost) -> None:
    def emit(record: Record | None) -> None:
        channel.send(Event(number, record))

    try:
        if isinstance(task, EstimateCost):
            emit(asdict(await estimate_cost(task.request, detector.engine.slots)))
        else:
            async with lazy_pages(task.request) as found:
                turns = _turns(found, task)
                await asyncio.gather(*(_take_turns(detector, task, turns, emit) for _ in range(task.calls_at_once)))
    except Exception as error:
        emit(_reported(error))
    emit(None)


def _turns(found: list[LazyPage], work: RunRequest) -> Iterator[tuple[Record, Awaitable[Picture] | None]]:
    """Each query of each page, which is rendered when its first turn comes. After the deadline, no picture."""
    for number, (place, render) in enumerate(found):
        picture = None
        for index in range(len(work.request.queries)):
            # A chat's reply has no place for one choice's error, so a late choice runs, and ends at once with no text.
            in_time = (number, index) == (0, 0) or work.request.chat or time.monotonic() < work.deadline
            picture = (picture or asyncio.ensure_future(render())) if in_time else None
            yield {"query": index, **place}, picture


async def _take_turns(
    detector: NeuronDetector, work: RunRequest, turns: Iterator[tuple[Record, Awaitable[Picture] | None]], emit: Emit
) -> None:
    loop = asyncio.get_running_loop()

    def report(place: Record, record: Record) -> None:  # on one of the detector's host threads
        loop.call_soon_threadsafe(emit, record | place)

    for place, picture in turns:
        try:
            if picture is None:
                raise DeadlineError("the deadline passed before this query was begun. Send it in a request of its own")
            query = work.request.queries[place["query"]]
            result = await _answer(detector, work, query, await picture, partial(report, place))
            emit({"result": served_result(result, query.spec.task)} | place)
        except Exception as error:
            emit(_reported(error) | place)


async def _answer(
    detector: NeuronDetector, work: RunRequest, query: Query, picture: Picture, report: Callable[[Record], None]
) -> Result:
    spec = await asyncio.to_thread(_visual_prompt, query, picture) if query.examples or query.box else query.spec
    deadline = min(work.deadline, work.arrived + (query.settings.deadline or math.inf))
    settings: Record = dict(query.settings, deadline=max(deadline - time.monotonic(), SHORTEST_DEADLINE))
    if chat := work.request.chat:
        on_text = (lambda text: report({"text": text})) if work.request.stream else None
        stops = Stops(chat.stop, chat.stop_token_ids) if chat.stop or chat.stop_token_ids else None
        call = submit_for_text(detector, picture, spec, settings, on_text, stops)
    else:
        on_detection = (lambda found: report(detection_record(found))) if work.request.stream else None
        call = detector.submit(picture, spec, spec.task, on_detection=on_detection, **settings)
    try:
        return await asyncio.wrap_future(call.future)
    finally:
        call.cancel()


def _visual_prompt(query: Query, picture: Picture) -> TaskSpec:
    examples = [Picture(example, "an example") for example in query.examples]
    return parse_query("visual_prompt", ([example_from_box(picture, query.box)] if query.box else []) + examples)


def _reported(error: Exception) -> Record:
    if not isinstance(error, LaNeuronError):
        LOG.error("request failed", exc_info=error)
    return error_record(error)


async def estimate_cost(request: InferenceRequest, slots: int) -> Cost:
    return await asyncio.wrap_future(_reader.submit(_cost, request, slots))


@asynccontextmanager
async def lazy_pages(request: InferenceRequest) -> AsyncIterator[list[LazyPage]]:
    if not request.is_document:
        picture = Picture(request.image)
        await asyncio.to_thread(lambda: picture.size)  # a damaged image fails the request once, not each query

        async def decoded() -> Picture:
            return picture

        yield [({}, decoded)]
        return
    stack = ExitStack()
    try:
        pages = await asyncio.wrap_future(_reader.submit(_pages, request, stack))
        yield [(page.place, partial(_render, page)) for page in pages]
    finally:
        _reader.submit(stack.close)


async def _render(page: Page) -> Picture:
    return await asyncio.wrap_future(_reader.submit(page.picture))


def _pages(request: InferenceRequest, stack: ExitStack) -> list[Page]:
    pages = list(islice(stack.enter_context(open_pages(request.image, Paging(dpi=request.dpi), NAME)), MAX_PAGES + 1))
    if len(pages) > MAX_PAGES:
        raise TooLargeError(f"{NAME} has over {MAX_PAGES:,} pages. Split it")
    if not pages:
        raise ImageError(f"{NAME} has no pages")
    return pages


def _cost(request: InferenceRequest, slots: int) -> Cost:
    with ExitStack() as stack:
        sizes = [page.size for page in _pages(request, stack)]
    return cost_of(request, max(sizes, key=math.prod), slots, len(sizes))
