"""Loads the model behind the handshake, as a client gives up on a server that takes minutes to start."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from la_neuron.core.base_detector import BaseDetector
from la_neuron.core.errors import DeviceError
from la_neuron.core.threads import DaemonPool

WAIT_SECONDS = 30  # many clients give a call 60, and then tell the agent nothing of why


class ModelLoader:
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
