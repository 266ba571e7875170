"""What the requests of one server share: the options, the replicas, and the room that is left."""

import asyncio
import hashlib
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from la_neuron.errors import InputError, LaNeuronError
from la_neuron.serving.admission import PROMPTS_PER_SLOT, Admission, Ticket
from la_neuron.serving.channel import Survey, Work
from la_neuron.serving.layout import Layout
from la_neuron.serving.metrics import Metrics
from la_neuron.serving.options import MIB, ServerOptions
from la_neuron.serving.orders import Cost, Order, calls_at_once, cost_of, image_size
from la_neuron.serving.pool import Pool
from la_neuron.serving.refusals import DeadlineError, Record, error_from, error_record
from la_neuron.serving.replies import whole_reply


@dataclass(frozen=True)
class Priced:
    order: Order
    cost: Cost
    image_key: bytes


class Service:
    def __init__(self, layout: Layout, options: ServerOptions) -> None:
        self.options = options
        self.pool = Pool(layout.loaders, options.stall_seconds or layout.stall_seconds, layout.loads_at_once)
        self.admission = Admission(options.max_decoded_mib * MIB * len(layout.loaders))
        self.metrics = Metrics(self.pool, self.admission)

    @property
    def prompt_limit(self) -> int:
        """It shrinks while a replica is down. Raises if none can serve."""
        each = PROMPTS_PER_SLOT * self.pool.serving().slots
        return (self.options.max_prompts or each) * len(self.pool.ready)

    @property
    def calls_at_once(self) -> int:
        return calls_at_once(self.pool.serving().slots)

    def deadline(self, arrived: float, stream: bool) -> float:
        return arrived + max(self.options.deadline, self.options.stream_deadline if stream else 0)

    async def price(self, order: Order) -> Priced:
        key = await asyncio.to_thread(lambda: hashlib.sha256(order.image).digest())
        if not order.is_document:
            return Priced(order, await asyncio.to_thread(lambda: cost_of(order, image_size(order.image))), key)
        [record] = [event async for event in self.pool.events(Survey(order), key, 1)]
        if "error" in record:
            raise error_from(record)
        return Priced(order, Cost(**record), key)

    def admit(self, ticket: Ticket, costs: list[Cost], at_once: int = 1) -> None:
        self.admission.take_prompts(ticket, sum(cost.prompts for cost in costs), self.prompt_limit)
        self.admission.take_bytes(ticket, sum(sorted(cost.decoded_bytes for cost in costs)[-at_once:]))

    async def events(self, priced: Priced, arrived: float, calls: int) -> AsyncGenerator[Record, None]:
        work = Work(priced.order, arrived, self.deadline(arrived, priced.order.stream), calls)
        async with aclosing(self.pool.events(work, priced.image_key, priced.cost.prompts)) as events:
            async for event in events:
                if "result" in event:
                    self.metrics.results.labels(event["result"]["stop_reason"]).inc()
                yield event

    async def reply(self, priced: Priced, arrived: float, calls: int) -> Record | list[Record]:
        model = self.pool.serving().model
        return whole_reply(priced.order, [event async for event in self.events(priced, arrived, calls)], model)

    async def reply_to_lines(self, ticket: Ticket, orders: list[Order | LaNeuronError], arrived: float) -> list[object]:
        """One reply for each line, in order. They are admitted together, and run a few at a time."""
        lines = [await self._priced_line(order) for order in orders]
        lanes = self.calls_at_once * len(self.pool.ready)
        self.admit(ticket, [line.cost for line in lines if isinstance(line, Priced)], lanes)
        replies: list[object] = list(lines)
        turns = ((index, line) for index, line in enumerate(lines) if isinstance(line, Priced))

        async def take_turns() -> None:
            for index, line in turns:
                try:
                    if time.monotonic() > self.deadline(arrived, stream=False):
                        raise DeadlineError("the deadline passed before this line was begun. Send it again")
                    replies[index] = await self.reply(line, arrived, calls=1)
                except LaNeuronError as error:
                    replies[index] = _failed_line(error, line.order)

        await asyncio.gather(*(take_turns() for _ in range(lanes)))
        return replies

    async def _priced_line(self, order: Order | LaNeuronError) -> Priced | Record:
        if isinstance(order, LaNeuronError):
            return error_record(order)
        try:
            priced = await self.price(order)
            self.admission.refuse_if_too_large(priced.cost.prompts, priced.cost.decoded_bytes)
            return priced
        except InputError as error:
            return _failed_line(error, order)


def _failed_line(error: LaNeuronError, order: Order) -> Record:
    return error_record(error) | ({} if order.id is None else {"id": order.id})
