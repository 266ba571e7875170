"""What the front and a replica say to each other, over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from la_neuron.records import Stats
from la_neuron.serving.orders import Order
from la_neuron.serving.refusals import Record

LENGTH_BYTES = 8


@dataclass(frozen=True)
class Work:
    order: Order
    arrived: float  # this and the next are on the clock of time.monotonic, which processes share
    deadline: float
    calls_at_once: int


@dataclass(frozen=True)
class Survey:
    """Asks what a document's pages will cost. The front opens none, as a bad one can crash its reader."""

    order: Order


@dataclass(frozen=True)
class Assignment:
    number: int
    task: Work | Survey | None  # None cancels


@dataclass(frozen=True)
class Event:
    number: int
    record: Record | None  # None is the end


@dataclass(frozen=True)
class Loaded:
    model: Record  # its name and fingerprint
    slots: int


@dataclass(frozen=True)
class Failed:
    reason: str


@dataclass(frozen=True)
class Pulse:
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
