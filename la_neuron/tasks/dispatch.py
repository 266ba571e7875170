"""The ways to run calls: one, a stream, or any number in order."""

import os
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from la_neuron.backends.protocol import Backend
from la_neuron.engine.engine import Engine
from la_neuron.errors import DeviceError, LaNeuronError, SettingsError
from la_neuron.inputs.picture import EncodedImage, ImageLike, as_picture
from la_neuron.inputs.prompts import PromptBuilder
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.tasks.call import Call, Request, Services
from la_neuron.tasks.question import read_question
from la_neuron.tasks.settings import read_settings
from la_neuron.validation import Schema

CALLS_AHEAD_PER_SLOT = 4  # enough that one long answer at the head of the line does not leave slots idle


class EngineOptions(Schema):
    slots: Annotated[int, Field(ge=1)] | None = None  # at most the profile's
    prompt_budget: Annotated[int, Field(ge=1)] = 2048  # prompt tokens between two steps of the running requests
    feature_cache_bytes: Annotated[int, Field(ge=0)] = 256 * 2**20


def read_request(image: ImageLike, query: Any, task: str, settings: Mapping[str, Any]) -> Request:
    question = read_question(task, query)
    return Request(as_picture(image), question, read_settings(question.task, settings))


class Dispatcher:
    def __init__(self, backend: Backend, options: EngineOptions) -> None:
        source, profile = backend.source, backend.plan.profile
        if (options.slots or 1) > profile.slots:
            raise SettingsError(f"slots = {options.slots}, but this artifact was compiled with {profile.slots}")
        self.engine = Engine(
            backend, options.slots or profile.slots, options.prompt_budget, options.feature_cache_bytes
        )
        self._services = Services(
            self.engine,
            PromptBuilder(source.config, source.tokenizer, profile.patches[-1], profile.prompt_room),
            ThreadPoolExecutor(min(4, os.cpu_count() or 1), "la-neuron-inputs"),
        )

    def submit(self, request: Request, on_detection: Callable[[Detection], None] | None = None) -> Call:
        call = Call(self._services, request, on_detection)
        call.start()
        return call

    def submit_together(self, requests: list[Request]) -> list[Call]:
        """None starts before all are prepared, so they share their passes from the first."""
        calls = [Call(self._services, request) for request in requests]
        if self.engine.failure:
            raise self.engine.failure
        self.engine.submit([job for jobs in self._services.pool.map(Call.next_round, calls) for job in jobs])
        return calls

    def encode(self, image: ImageLike) -> EncodedImage:
        picture = as_picture(image)
        [(_, seen)] = self._services.prompts.build(picture, [], exact=False).images
        return EncodedImage(picture, self.engine.encode(seen))

    def stream(self, request: Request) -> Generator[Detection | Result, None, None]:
        events: queue.SimpleQueue[Detection | None] = queue.SimpleQueue()
        call = self.submit(request, events.put)
        call.future.add_done_callback(lambda _: events.put(None))
        try:
            while detection := events.get():
                yield detection
            yield call.result()
        finally:
            call.cancel()

    def in_order(
        self, requests: Iterable[Request | LaNeuronError], ahead: int | None = None
    ) -> Generator[Result | LaNeuronError, None, None]:
        """Each request's result or its own error. Only a dead device raises. It reads `ahead` requests in advance."""
        requests = iter(requests)
        first = list(islice(requests, ahead or CALLS_AHEAD_PER_SLOT * self.engine.slots))
        started = iter(self.submit_together([each for each in first if isinstance(each, Request)]))
        line = deque(next(started) if isinstance(each, Request) else each for each in first)
        del first, started
        try:
            while line:
                outcome = _outcome(line[0])
                line.popleft()
                yield outcome
                line.extend(self.submit(each) if isinstance(each, Request) else each for each in islice(requests, 1))
        finally:
            for call in line:
                if isinstance(call, Call):
                    call.cancel()

    def close(self) -> None:
        self.engine.close()
        self._services.pool.shutdown()


def _outcome(call: Call | LaNeuronError) -> Result | LaNeuronError:
    try:
        return call.result() if isinstance(call, Call) else call
    except DeviceError:
        raise
    except LaNeuronError as error:
        return error
