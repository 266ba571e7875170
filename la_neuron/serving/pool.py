"""The replicas behind the one port, and which of them gets an image."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from la_neuron.serving.channel import Loaded, Survey, Work
from la_neuron.serving.logs import log
from la_neuron.serving.refusals import Record, ServerError, UnavailableError
from la_neuron.serving.replica import Replica
from la_neuron.serving.worker import Loader

IMAGES_REMEMBERED = 4096
SPILL_PROMPTS_PER_SLOT = 2  # a holder this far behind costs more in waiting than its features save


class Pool:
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
            self._loaded = loaded
            log("ready", replicas=len(self.replicas))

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

    async def events(self, task: Work | Survey, image_key: bytes, prompts: int) -> AsyncGenerator[Record, None]:
        replica = self.choose(image_key)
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
