"""A live source's newest frames, through breaks and stalls."""

import math
import pickle
import subprocess
import sys
import time
import warnings
from contextlib import suppress

from la_neuron.core.errors import LaNeuronWarning, StreamError, require
from la_neuron.core.live.reader import Break, Frame, send
from la_neuron.core.live.sources import Source

STALL_SECONDS = 10.0
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0  # seconds
# It imports from where this process does. The address goes through the pipe, as every user can read a command line.
READER = "import sys; sys.path[:] = sys.argv[1:]; from la_neuron.core.live.reader import main; main()"


class Feed:
    """It connects at the first `take`."""

    def __init__(self, source: Source) -> None:
        require("av", "media", "Live video")
        self.source = source
        self.breaks = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._next_number = self._first_number = 0  # the latter is that of this connection's first frame

    def take(self, deadline: float = math.inf) -> Frame | None:
        """A frame that was not taken before, or None at the deadline, which is by `time.monotonic`."""
        pause = 0.0
        while isinstance(reply := self._ask(deadline), Break):
            self.close()
            if reply.is_final or not self._next_number:
                raise StreamError(f"cannot read {self.source.name}: {reply.reason}")
            if not pause:
                self.breaks += 1
                # With the time, as Python shows the same words only once.
                message = f"lost {self.source.name} at {time.strftime('%Y-%m-%d %X')}: {reply.reason}. Reconnecting"
                warnings.warn(message, LaNeuronWarning, stacklevel=3)
            pause = min(2 * pause or FIRST_PAUSE, LONGEST_PAUSE)
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
        if reply is None:
            return None
        self._next_number = self._first_number + reply.number + 1
        return reply._replace(number=self._next_number - 1)

    def _ask(self, deadline: float) -> Frame | Break | None:
        if time.monotonic() >= deadline:
            return None
        requests: list[object] = [deadline]
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-c", READER, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )
            self._first_number = self._next_number
            requests.insert(0, (self.source, STALL_SECONDS))
        assert self._process.stdin and self._process.stdout
        try:
            for request in requests:
                send(request, self._process.stdin)
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            return Break("the process that decodes it has crashed")

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()
