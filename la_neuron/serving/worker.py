"""A replica's process: one detector, which runs the orders that the front sends."""

import asyncio
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict
from functools import partial

from la_neuron.detector import NeuronDetector
from la_neuron.errors import LaNeuronError
from la_neuron.inputs.picture import Picture
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.serving.channel import Channel, Event, Failed, Loaded, Pulse, Survey, Work
from la_neuron.serving.documents import Sheet, sheets, survey
from la_neuron.serving.logs import LOG, log_as_json
from la_neuron.serving.orders import Query
from la_neuron.serving.refusals import DeadlineError, Record, error_record
from la_neuron.tasks.call import Request
from la_neuron.tasks.question import Question, example_from_box, read_question

PULSE_SECONDS = 0.25

Loader = Callable[[], NeuronDetector]  # it is pickled, to run in the replica
Emit = Callable[[Record | None], None]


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
        source = detector.engine.backend.source
        channel.send(Loaded({"name": source.name, "fingerprint": source.fingerprint}, detector.engine.slots))
    except (LaNeuronError, OSError) as error:
        channel.send(Failed(str(error)))
        return
    pulse = asyncio.create_task(_pulse(detector, channel))
    running: dict[int, asyncio.Task[None]] = {}
    async for assignment in channel:
        if assignment.task:
            running[assignment.number] = asyncio.create_task(_do(detector, channel, assignment.number, assignment.task))
        else:
            running.pop(assignment.number).cancel()
    pulse.cancel()


async def _pulse(detector: NeuronDetector, channel: Channel) -> None:
    engine = detector.engine
    while not engine.failure:
        channel.send(Pulse(engine.seconds_in_pass, engine.free_slots, engine.stats))
        await asyncio.sleep(PULSE_SECONDS)
    channel.send(Failed(str(engine.failure)))
    channel.close()


async def _do(detector: NeuronDetector, channel: Channel, number: int, task: Work | Survey) -> None:
    def emit(record: Record | None) -> None:
        channel.send(Event(number, record))

    try:
        if isinstance(task, Survey):
            emit(asdict(await survey(task.order)))
        else:
            async with sheets(task.order) as found:
                turns = _turns(found, task)
                await asyncio.gather(*(_take_turns(detector, task, turns, emit) for _ in range(task.calls_at_once)))
    except Exception as error:
        emit(_reported(error))
    emit(None)


def _turns(found: list[Sheet], work: Work) -> Iterator[tuple[Record, Awaitable[Picture] | None]]:
    """Each query of each page, which is rendered when its first turn comes. After the deadline, no picture."""
    for number, (place, render) in enumerate(found):
        picture = None
        for index in range(len(work.order.queries)):
            in_time = (number, index) == (0, 0) or time.monotonic() < work.deadline
            picture = (picture or asyncio.ensure_future(render())) if in_time else None
            yield {"query": index, **place}, picture


async def _take_turns(
    detector: NeuronDetector, work: Work, turns: Iterator[tuple[Record, Awaitable[Picture] | None]], emit: Emit
) -> None:
    loop = asyncio.get_running_loop()

    def report(place: Record, detection: Detection) -> None:  # on the engine's thread
        loop.call_soon_threadsafe(emit, {"detection": asdict(detection)} | place)

    for place, picture in turns:
        try:
            if picture is None:
                raise DeadlineError("the deadline passed before this was begun. Send it in a request of its own")
            query = work.order.queries[place["query"]]
            result = await _answer(detector, work, query, await picture, partial(report, place))
            emit({"result": result.to_dict() | {"cut_off": result.cut_off}} | place)
        except Exception as error:
            emit(_reported(error) | place)


async def _answer(
    detector: NeuronDetector, work: Work, query: Query, picture: Picture, report: Callable[[Detection], None]
) -> Result:
    question = (
        await asyncio.to_thread(_visual_prompt, query, picture) if query.examples or query.box else query.question
    )
    deadline = min(work.deadline, work.arrived + (query.settings.deadline or float("inf")))
    settings = query.settings.model_copy(update={"deadline": deadline - time.monotonic()})
    # `detector.stream` blocks a thread, and cannot be cancelled while it waits for a box.
    call = detector._dispatcher.submit(Request(picture, question, settings), report if work.order.stream else None)
    try:
        return await asyncio.wrap_future(call.future)
    finally:
        call.cancel()


def _visual_prompt(query: Query, picture: Picture) -> Question:
    examples = [Picture(example, "an example") for example in query.examples]
    return read_question("visual_prompt", examples + ([example_from_box(picture, query.box)] if query.box else []))


def _reported(error: Exception) -> Record:
    if not isinstance(error, LaNeuronError):
        LOG.error("request failed", exc_info=error)
    return error_record(error)
