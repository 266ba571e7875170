"""The front's hold on its replicas: placing them on devices, keeping them alive, and routing to them."""

import asyncio
import itertools
import logging
import multiprocessing
import socket
import time
import warnings
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from la_neuron.core.errors import DeviceError, LaNeuronWarning, SettingsError
from la_neuron.core.protocol import Record, ReplicaLostError, ServerError, UnavailableError
from la_neuron.core.settings import AUTO
from la_neuron.core.stats import Stats
from la_neuron.core.threads import in_own_process
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.neuron.device import parse_cores, visible_cores
from la_neuron.engine.backends.registry import holds_artifact, read_model_config, refuse_adapter
from la_neuron.engine.detector import NeuronDetector
from la_neuron.engine.hardware import has_nvidia_driver
from la_neuron.engine.loop.accounts import TRACE
from la_neuron.serving.log import log
from la_neuron.serving.replica_worker import (
    HEARTBEAT_SECONDS,
    Assignment,
    Channel,
    EstimateCost,
    Event,
    Failed,
    Heartbeat,
    Loaded,
    Loader,
    RunRequest,
    run_worker,
)

NEURON_STALL_SECONDS = 60  # the runtime itself gives up on a graph after 30
CPU_STALL_SECONDS = 900  # the real model's largest vision pass takes a small CPU minutes

LONGEST_PAUSE = 30  # seconds between two attempts to load
EXIT_SECONDS = 3

_numbers = itertools.count()

IMAGES_REMEMBERED = 4096
SPILL_PROMPTS_PER_SLOT = 2  # a holder this far behind costs more in waiting than its features save


@dataclass(frozen=True)
class ReplicaPlacement:
    loaders: Sequence[Loader]  # one for each replica
    loads_at_once: int
    stall_seconds: float = CPU_STALL_SECONDS
    notices: Sequence[str] = ()  # for the log, which has not begun when they are found


def place_replicas(
    model: str, replicas: int | None, options: Mapping[str, Any], trace: bool = False
) -> ReplicaPlacement:
    """`options` are those of `NeuronDetector.open`. Its `cores` are shared out between the replicas."""
    load = partial(_load, model, trace, **options)
    manifest = Artifact(model).manifest if holds_artifact(model) else None
    if manifest is not None:
        refuse_adapter(model, options.get("lora"))
    elif str(options.get("device", AUTO)).startswith((AUTO, "cuda")) and has_nvidia_driver():
        places, notices = in_own_process(_places_on_cards, model, replicas, options)  # the front should open no card
        return ReplicaPlacement([partial(load, **each) for each in places], loads_at_once=len(places), notices=notices)
    if manifest is None or manifest.chip is None:
        return ReplicaPlacement([load] * (replicas or 1), loads_at_once=replicas or 1)
    cores = parse_cores(options["cores"]) if "cores" in options else visible_cores(manifest.chip)
    sets = core_sets(cores, manifest.tensor_parallel)
    if not sets:
        raise DeviceError(
            f"this {manifest.target} artifact needs {manifest.tensor_parallel} neighbouring NeuronCores, and "
            f"{len(cores)} are visible. In a container, pass --device /dev/neuron0. `la-neuron doctor` says more"
        )
    if (replicas or 0) > len(sets):
        raise SettingsError(
            f"replicas = {replicas}, but the {len(cores)} NeuronCores hold only {len(sets)}. Ask for fewer replicas"
        )
    # Weights pass through the host on their way to the cores, and a small host cannot hold several copies.
    fitting = psutil.virtual_memory().available // (2 * sum(file.size for file in manifest.files.values()))
    return ReplicaPlacement(
        [partial(load, cores=each) for each in sets[:replicas]], max(1, fitting), NEURON_STALL_SECONDS
    )


def _places_on_cards(
    model: str, replicas: int | None, options: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Each replica's further options, and any warnings. All get one image size, so that they answer alike."""
    from la_neuron.engine.backends.placement import Wishes, falling_back, share_cards

    device, config, wishes = str(options.get("device", AUTO)), read_model_config(model), Wishes.of(options)
    further: list[dict[str, Any]] = [{"device": "cpu"}] * (replicas or 1)
    with warnings.catch_warnings(record=True) as caught, falling_back(device):
        warnings.simplefilter("always", LaNeuronWarning)
        places = share_cards(config, device, replicas, wishes)
        patches = min(placed.limits.patches[-1] for placed, _ in places)
        further = [placed.options | {"max_patches": patches, "memory_share": share} for placed, share in places]
    return further, list(dict.fromkeys(str(each.message) for each in caught))


def _load(model: str, trace: bool, memory_share: float = 1, **options: Any) -> NeuronDetector:
    if memory_share < 1:
        from la_neuron.engine.backends.cuda.card import take_share

        take_share(options["device"], memory_share)
    if trace:
        TRACE.setLevel(logging.INFO)
    return NeuronDetector.open(model, **options)


def core_sets(cores: list[int], size: int) -> list[str]:
    """Runs of `size` cores that start at a multiple of it, so that none straddles a chip that it need not."""
    starts = [core for core in cores if core % size == 0 and set(range(core, core + size)) <= set(cores)]
    return [f"{start}-{start + size - 1}" if size > 1 else str(start) for start in starts]


class Replica:
    def __init__(self, index: int, loader: Loader, stall_seconds: float) -> None:
        self.index = index
        self.loaded: Loaded | None = None  # None while it is down
        self.heartbeat = Heartbeat(0, 0, Stats())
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

    async def events(self, task: RunRequest | EstimateCost) -> AsyncGenerator[Record, None]:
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
            log(
                "replica ready",
                replica=self.index,
                pid=process.pid,
                slots=first.slots,
                model=first.model,
                backend=first.backend,
                model_variant=first.variant,
            )
            on_load(first)
            watchdog = asyncio.create_task(self._kill_if_stalled(process))
            async for message in messages:
                self._hear(message)
            return True
        finally:
            if watchdog:
                watchdog.cancel()
            await self._reap(process)

    def _hear(self, message: object) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, Heartbeat):
            self.heartbeat = message
        elif isinstance(message, Failed):
            self.loaded, self._fault = None, message.reason
        elif isinstance(message, Event) and message.number in self._waiting:
            self._waiting[message.number].put_nowait(message.record)

    async def _kill_if_stalled(self, process: BaseProcess) -> None:
        """Silence counts too: a pass that hangs may hold the interpreter, and so stop the heartbeat."""
        while (
            self.heartbeat.seconds_in_pass + time.monotonic() - self._heard_at < self._stall_seconds + HEARTBEAT_SECONDS
        ):
            await asyncio.sleep(HEARTBEAT_SECONDS)
        self.loaded, self._fault = None, f"it stalled for over {self._stall_seconds:g} s"
        process.kill()

    async def _reap(self, process: BaseProcess) -> None:
        assert self._channel
        self.loaded, self.heartbeat = None, Heartbeat(0, 0, Stats())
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


class ReplicaPool:
    def __init__(self, loaders: Sequence[Loader], stall_seconds: float, loads_at_once: int) -> None:
        self.replicas = [Replica(index, loader, stall_seconds) for index, loader in enumerate(loaders)]
        self._loads_at_once = loads_at_once
        self._loaded: Loaded | None = None  # set once every replica has loaded
        self._holders: OrderedDict[bytes, tuple[Replica, int]] = OrderedDict()  # each with its restarts at the time

    async def run(self) -> None:
        """Until it is cancelled, which ends the replicas. Raises if one of them cannot start."""
        turn_to_load = asyncio.Semaphore(self._loads_at_once)
        keepers = [asyncio.create_task(each.keep_running(turn_to_load, self._on_load)) for each in self.replicas]
        try:
            failed, _ = await asyncio.wait(keepers, return_when=asyncio.FIRST_COMPLETED)
            raise ServerError(f"the model did not load: {failed.pop().result()}")
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.wait(keepers)

    def _on_load(self, loaded: Loaded) -> None:
        if self._loaded is None and len(self.ready) == len(self.replicas):
            log("ready", replicas=len(self.replicas))
        if self._loaded or len(self.ready) == len(self.replicas):
            self._loaded = loaded

    @property
    def ready(self) -> list[Replica]:
        return [each for each in self.replicas if each.loaded]

    def serving(self) -> Loaded:
        """What the replicas run. Raises while they cannot take a request."""
        if self._loaded is None:
            raise UnavailableError("the model is still loading. Try again shortly")
        if not self.ready:
            raise UnavailableError("the model stalled or died, and is loading again. Try again shortly")
        return self._loaded

    async def events(
        self,
        task: RunRequest | EstimateCost,
        image_key: bytes,
        prompts: int,
        on_choice: Callable[[Loaded], object] = lambda _: None,
    ) -> AsyncGenerator[Record, None]:
        """`on_choice` is told what the replica runs. One that was restarted may have found other weights on disk."""
        replica = self.choose(image_key)
        assert replica.loaded
        on_choice(replica.loaded)
        replica.load += prompts
        try:
            async with aclosing(replica.events(task)) as events:
                async for event in events:
                    yield event
        finally:
            replica.load -= prompts

    def choose(self, image_key: bytes) -> Replica:
        """The replica that holds the image's features, or else the least loaded."""
        spill = SPILL_PROMPTS_PER_SLOT * self.serving().slots
        # Ties go to the one that was given an image longest ago, so that the caches of all are used.
        chosen = min(self.ready, key=lambda each: (each.load, each.chosen_at))
        holder, restarts = self._holders.pop(image_key, (chosen, chosen.restarts))
        if holder.loaded and holder.restarts == restarts and holder.load <= chosen.load + spill:
            chosen = holder
        chosen.chosen_at = time.monotonic()
        self._holders[image_key] = (chosen, chosen.restarts)
        if len(self._holders) > IMAGES_REMEMBERED:
            self._holders.popitem(last=False)
        return chosen
