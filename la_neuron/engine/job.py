"""One prompt on its way through the engine."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from la_neuron.decoding.sequence import Sequence
from la_neuron.inputs.prompts import Prompt

_numbers = itertools.count(1)


@dataclass(eq=False)
class Job:
    prompt: Prompt
    sequence: Sequence
    caller: object  # slots are shared out fairly between callers, however many jobs each has
    deadline: float | None = None  # on the clock of time.monotonic
    on_progress: Callable[[Sequence], None] | None = None  # runs on the engine's thread, after each pass
    done: Future[Sequence] = field(default_factory=Future)
    number: int = field(default_factory=_numbers.__next__)
    queued_at: float = field(default_factory=time.monotonic)
    slot: int | None = None
    copy_from: int | None = None  # the slot that holds its prefix, until its first piece has run
    suspect: bool = False  # it shared a pass that failed, so it runs alone from now on
