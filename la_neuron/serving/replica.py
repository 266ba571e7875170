"""The front's hold on one replica: it starts the process, watches it, and starts another when it dies."""

import asyncio
import itertools
import logging
import multiprocessing
import socket
import time
from collections.abc import AsyncGenerator, Callable
from multiprocessing.process import BaseProcess

from la_neuron.records import Stats
from la_neuron.serving.channel import Assignment, Channel, Event, Failed, Loaded, Pulse, Survey, Work
from la_neuron.serving.logs import log
from la_neuron.serving.refusals import Record, ReplicaLostError
from la_neuron.serving.worker import PULSE_SECONDS, Loader, run_worker

LONGEST_PAUSE = 30  # seconds between two attempts to load
EXIT_SECONDS = 3

_numbers = itertools.count()


class Replica:
    def __init__(self, index: int, loader: Loader, stall_seconds: float) -> None:
        self.index = index
        self.loaded: Loaded | None = None  # None while it is down
        self.pulse = Pulse(0, 0, Stats())
        self.restarts = 0
        self.load = 0  # prompts in flight
        self.chosen_at = 0.0
        self._loader = loader
        self._stall_seconds = stall_seconds
        self._channel: Channel | None = None
        self._heard_at = 0.0
        self._fault: str | None = None
        self._waiting: dict[int, asyncio.Queue[Record | ReplicaLostError | None]] = {}

    async def keep_running(self, turn_to_load: asyncio.Semaphore, on_load: Callable[[Loaded], None]) -> str:
        """Returns, with the reason, only if the very first load fails: trying again would not mend that."""
        pause = 0
        while True:
            has_loaded = await self._live(turn_to_load, on_load)
            if not has_loaded and not self.restarts:
                return self._fault or ""
            log("replica lost", logging.ERROR, replica=self.index, reason=self._fault)
            self.restarts += 1
            pause = 0 if has_loaded else min(2 * pause + 1, LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def events(self, task: Work | Survey) -> AsyncGenerator[Record, None]:
        """Closing this early cancels the task, which frees its slots."""
        channel, number = self._channel, next(_numbers)
        assert channel
        events = self._waiting[number] = asyncio.Queue()
        try:
            channel.send(Assignment(number, task))
            while event := await events.get():
                if isinstance(event, ReplicaLostError):
                    raise event
                yield event
        finally:
            del self._waiting[number]
            channel.send(Assignment(number, None))

    async def _live(self, turn_to_load: asyncio.Semaphore, on_load: Callable[[Loaded], None]) -> bool:
        """One process, from its start to its end. True if it loaded the model."""
        ours, theirs = socket.socketpair()
        self._channel, self._fault = await Channel.over(ours), None
        messages = aiter(self._channel)
        # Never forked: a copy of a process that holds threads or the Neuron runtime cannot be trusted.
        process = multiprocessing.get_context("spawn").Process(target=run_worker, args=(theirs, self._loader))
        watchdog = None
        try:
            async with turn_to_load:
                with theirs:
                    process.start()
                log("replica loading", replica=self.index, pid=process.pid)
                first = await anext(messages, None)
            if not isinstance(first, Loaded):
                self._hear(first)
                return False
            self.loaded, self._heard_at = first, time.monotonic()
            log("replica ready", replica=self.index, pid=process.pid, slots=first.slots, model=first.model)
            on_load(first)
            watchdog = asyncio.create_task(self._kill_if_stalled(process))
            async for message in messages:
                self._hear(message)
            return True
        finally:
            if watchdog:
                watchdog.cancel()
            await self._bury(process)

    def _hear(self, message: object) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, Pulse):
            self.pulse = message
        elif isinstance(message, Failed):
            self.loaded, self._fault = None, message.reason
        elif isinstance(message, Event) and message.number in self._waiting:
            self._waiting[message.number].put_nowait(message.record)

    async def _kill_if_stalled(self, process: BaseProcess) -> None:
        """Silence counts too: a pass that hangs may hold the interpreter, and so stop the pulse."""
        while self.pulse.seconds_in_pass + time.monotonic() - self._heard_at < self._stall_seconds + PULSE_SECONDS:
            await asyncio.sleep(PULSE_SECONDS)
        self.loaded, self._fault = None, f"it stalled for over {self._stall_seconds:g} s"
        process.kill()

    async def _bury(self, process: BaseProcess) -> None:
        assert self._channel
        self.loaded, self.pulse = None, Pulse(0, 0, Stats())
        for events in self._waiting.values():
            lost = f"the replica that held this request was lost ({self._fault or 'its process ended'})"
            events.put_nowait(ReplicaLostError(f"{lost}. The request was not run again, in case it was the cause"))
        self._channel.close()
        if process.pid is not None:
            await asyncio.to_thread(process.join, EXIT_SECONDS)
            process.kill()
            await asyncio.to_thread(process.join)  # its NeuronCores are free only once it has gone
        killed = " (killed, perhaps for lack of memory)" if process.exitcode == -9 else ""
        self._fault = self._fault or f"its process ended with status {process.exitcode}{killed}"
