"""Two passes in flight, under the real engine and its threads."""

import threading
import time

import numpy as np
import pytest
from PIL import Image

from la_neuron import DeviceError, NeuronDetector, NumericalError, RequestCancelledError
from la_neuron.engine.backends.patches import PatchMaker
from la_neuron.engine.backends.static import GraphOutput
from tests.support.scripted import ScriptedBackend, box

BOXES = 6


def grey(level):
    return Image.new("L", (56, 56), level)


def script(_, brightness):
    """An answer shows which image it was made from."""
    return "<ref>cat</ref>" + "".join(
        box(round(255 * brightness), at, 500 + at, 900) for at in range(0, 50 * BOXES, 50)
    )


def is_answer_of(level, result):
    return result.answer == script("", level / 255) + "<|im_end|>"


class HeldBackend(ScriptedBackend):
    """Its first decode pass stays on the device until `go`, with a prefill queued behind it. It may then give NaN."""

    passes_in_flight = 2

    def __init__(self, gives_nan=False):
        super().__init__(script, slots=2)
        self.holding, self.is_queued, self.go = (threading.Event() for _ in range(3))
        self.gives_nan, self.is_spoiled, self.on_device = gives_nan, False, threading.Lock()

    def run_decoder(self, entries, *rest):
        if self.holding.is_set():
            self.is_queued.set()
        return super().run_decoder(entries, *rest)

    def _decode(self, graph, inputs):
        assert self.on_device.acquire(blocking=False), "two passes ran at once"
        try:
            if graph.family == "window" and not self.holding.is_set():
                self.holding.set()
                assert self.go.wait(30)
                self.is_spoiled = self.gives_nan
            output = super()._decode(graph, inputs)
            return GraphOutput(lambda: output.wait() * np.nan, output.fetch_logits) if self.is_spoiled else output
        finally:
            self.on_device.release()

    def clear_cache(self):
        super().clear_cache()
        self.is_spoiled = False


def two_in_flight(gives_nan=False, **first_settings):
    backend = HeldBackend(gives_nan)
    detector = NeuronDetector(backend)
    encoded = detector.encode(grey(20))
    first = detector.submit(grey(10), "cat", **first_settings)
    assert backend.holding.wait(30)
    second = detector.submit(encoded, "cat")
    assert backend.is_queued.wait(30), "launching waited for the pass before"
    return detector, backend, first, second


def is_at_rest(detector):
    detector.clear_caches()
    return detector.engine.free_slots == detector.engine.slots and not detector.engine._in_flight


def test_a_cancelled_requests_slot_is_given_away_while_its_pass_still_runs():
    detector, backend, first, second = two_in_flight()
    first.cancel()
    third = detector.submit(grey(30), "cat")
    while not detector.engine.free_slots:
        time.sleep(0.001)
    backend.go.set()
    with pytest.raises(RequestCancelledError):
        first.result(30)
    assert is_answer_of(20, second.result(30)) and is_answer_of(30, third.result(30)) and is_at_rest(detector)


def test_a_deadline_that_passes_in_flight_keeps_the_answer_so_far(monkeypatch):
    detector, backend, first, second = two_in_flight(deadline=3600)
    overdue = detector.engine._scheduler.overdue
    monkeypatch.setattr(detector.engine._scheduler, "overdue", lambda now: overdue(now + 3600))
    detector.engine.abort(object())  # wakes it
    late = first.result(30)  # while its pass is still held
    backend.go.set()
    assert late.stop_reason == "deadline" and late.answer and script("", 10 / 255).startswith(late.answer)
    assert is_answer_of(20, second.result(30)) and is_at_rest(detector)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_nan_fails_its_own_request_and_not_the_one_in_the_pass_behind(is_cancelled):
    detector, backend, first, second = two_in_flight(gives_nan=True)
    if is_cancelled:
        first.cancel()
    backend.go.set()
    with pytest.raises(RequestCancelledError if is_cancelled else NumericalError):
        first.result(30)
    assert is_answer_of(20, second.result(30)) and is_at_rest(detector)


def test_a_device_that_dies_with_a_pass_queued_leaves_no_caller_waiting():
    detector, backend, *calls = two_in_flight()
    backend.before_pass = lambda *_: 1 / 0
    backend.go.set()
    for call in calls:
        with pytest.raises(DeviceError, match="division"):
            call.result(30)
    detector.close()


def test_the_watchdog_sees_a_stuck_pass_although_requests_keep_arriving():
    detector, backend, *calls = two_in_flight()
    time.sleep(0.05)
    calls.append(detector.submit(grey(30), "cat"))
    while len(detector.engine._scheduler.requests()) < 3:
        time.sleep(0.001)
    assert detector.engine.seconds_in_pass >= 0.05
    backend.go.set()
    assert all(map(is_answer_of, (10, 20, 30), (call.result(30) for call in calls)))


def test_patches_are_cut_off_the_engines_thread_and_a_failure_there_fails_one_request(monkeypatch):
    threads, cut = set(), PatchMaker.inputs

    def cut_or_fail(maker, image, bucket):
        threads.add(threading.current_thread().name)
        return cut(maker, image, bucket) if image.pixels[0, 0, 0] != 20 else 1 / 0

    monkeypatch.setattr(PatchMaker, "inputs", cut_or_fail)
    backend = HeldBackend()
    backend.go.set()
    detector = NeuronDetector(backend)
    calls = [detector.submit(grey(level), "cat") for level in (10, 20, 30)]
    with pytest.raises(ZeroDivisionError):
        calls[1].result(30)
    assert is_answer_of(10, calls[0].result(30)) and is_answer_of(30, calls[2].result(30))
    assert threads == {"la-neuron-pass"}
