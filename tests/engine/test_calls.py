"""Batches, iterators, streams, threads, async, cancelling and deadlines."""

import asyncio
import gc
import itertools
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from la_neuron import Detection, InputError, LaNeuronWarning, RequestCancelledError
from tests.support.recorded import SAMPLE, SHAPES, TINY
from tests.support.scripted import box, scripted

MANY = "<ref>circle</ref>" + "".join(box(at, at, at + 300, at + 200) for at in range(200))


def slowly(graph, inputs):
    time.sleep(0.02)


def all_slots_are_free(detector):
    detector.clear_caches()  # waits its turn behind the cancellation
    return detector.engine.free_slots == detector.engine.slots


def test_a_batch_is_in_order_and_shows_its_progress(eager, capsys):
    results = eager.detect_batch([(SAMPLE, [label]) for label in SHAPES], progress=True)
    assert [result.classes for result in results] == [[label] for label in SHAPES]
    assert "4/4" in capsys.readouterr().err


def test_the_iterator_is_lazy():
    detector, taken = scripted("<ref>circle</ref><box>None</box>"), itertools.count()
    results = detector.iterate(((SAMPLE, ["circle"], {"seed": seed}) for seed in taken), ahead=4)
    assert len(list(itertools.islice(results, 10))) == 10
    results.close()
    assert next(taken) <= 14 and all_slots_are_free(detector)


def test_a_negative_ahead_is_refused():
    with pytest.raises(InputError, match="ahead should be a whole number"):
        scripted("<box>None</box>").detect_batch([SAMPLE], "circle", ahead=-1)


def test_a_stream_gives_each_box_and_then_the_result(eager):
    *found, result = eager.stream(SAMPLE, SHAPES)
    assert all(isinstance(each, Detection) for each in found) and found == list(result) and len(found) == 4


def test_a_box_is_streamed_before_the_answer_ends_and_an_abandoned_stream_frees_its_slot():
    detector = scripted(MANY, slowly)
    stream = detector.stream(SAMPLE, ["circle"])
    assert next(stream).label == "circle"
    assert detector.engine.free_slots == detector.engine.slots - 1
    del stream
    assert all_slots_are_free(detector) and detector.stats.forward_passes < 200


def test_threads_share_passes():
    detector, together = scripted(MANY, lambda *_: time.sleep(0.002)), threading.Barrier(6)

    def ask(seed):
        together.wait()
        return detector.detect(SAMPLE, ["circle"], seed=seed)

    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(ask, range(6)))
    assert [len(result) for result in results] == [200] * 6
    assert detector.stats.forward_passes < sum(result.stats.forward_passes for result in results) / 2


def test_async_calls(eager):
    async def both():
        return await asyncio.gather(
            eager.detect_async(SAMPLE, SHAPES), eager.predict_async(SAMPLE, "Point to: circle.")
        )

    boxes, points = asyncio.run(both())
    assert (len(boxes.xyxy), len(points.points)) == (4, 2)


def test_a_cancelled_task_frees_its_slot():
    detector = scripted(MANY, slowly)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(detector.detect_async(SAMPLE, ["circle"]), 0.3))
    assert all_slots_are_free(detector) and detector.stats.forward_passes < 200


def test_a_deadline_returns_the_boxes_so_far():
    with pytest.warns(LaNeuronWarning, match="deadline"):
        result = scripted(MANY, slowly).detect(SAMPLE, ["circle"], deadline=2)
    assert result.stop_reason == "deadline" and 0 < len(result) < 200


def test_closing_cancels_what_runs_and_what_comes():
    detector = scripted(MANY, slowly)
    call = detector.submit(SAMPLE, ["circle"])
    detector.close()
    for each in (call, detector.submit(SAMPLE, ["circle"])):
        with pytest.raises(RequestCancelledError):
            each.result(30)


def test_a_dropped_detector_is_freed():
    detector = scripted("<box>None</box>")
    detector.predict(SAMPLE, "Look.")
    backend, thread = weakref.ref(detector.engine.backend), detector.engine._thread
    del detector
    thread.join(30)
    del thread
    gc.collect()
    assert backend() is None


def test_a_callback_that_raises_fails_its_own_call_alone():
    detector, threads = scripted(MANY), []

    def broken(_):
        threads.append(threading.current_thread().name)
        raise KeyError("mine")

    failing, other = (detector.submit(SAMPLE, ["circle"], on_detection=each) for each in (broken, None))
    with pytest.raises(KeyError, match="mine"):
        failing.result(30)
    assert len(other.result(30)) == len(detector.detect(SAMPLE, ["circle"])) == 200
    assert len(threads) == 1 and "engine" not in threads[0] and all_slots_are_free(detector)


def test_a_slow_callback_does_not_hold_up_the_device():
    detector, other_has_ended = scripted(MANY), threading.Event()
    waiting = detector.submit(SAMPLE, ["circle"], on_detection=lambda _: other_has_ended.wait(60))
    assert len(detector.submit(SAMPLE, ["circle"]).result(30)) == 200
    other_has_ended.set()
    assert len(waiting.result(30)) == 200


def test_a_forked_process_is_told_to_spawn_or_can_load_its_own():
    program = f"""
import multiprocessing, torch
from la_neuron import DeviceError, NeuronDetector

def attempt(load):
    try:
        (NeuronDetector.open({str(TINY)!r}) if load else detector).detect({str(SAMPLE)!r}, "circle")
    except DeviceError as error:
        return error

torch.set_num_threads(2)
detector = NeuronDetector.open({str(TINY)!r})
attempt(False)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(attempt, [False, True]).get(30), sep="\\n")
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "get_context('spawn')" in said[0] and said[1] == "None"


def test_a_program_may_exit_while_a_dropped_model_is_being_freed():
    program = f"""
import threading, time, weakref
from la_neuron import NeuronDetector

freeing, detector = threading.Event(), NeuronDetector.open({str(TINY)!r})
detector.detect({str(SAMPLE)!r}, "circle")
weakref.finalize(detector.engine, lambda: freeing.set() or time.sleep(2) or print("freed")).atexit = False
del detector
freeing.wait(30)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "freed\n"


def test_a_callback_may_submit_but_not_wait():
    detector, submitted = scripted("<ref>circle</ref>" + box(1, 2, 3, 4)), []
    with pytest.raises(InputError, match="must not wait"):
        detector.detect(SAMPLE, "circle", on_detection=lambda _: detector.detect(SAMPLE, "circle"))
    detector.detect(SAMPLE, "circle", on_detection=lambda _: submitted.append(detector.submit(SAMPLE, "circle")))
    assert [len(call.result(30)) for call in submitted] == [1]


def test_a_thread_that_outlives_the_main_thread_is_served():
    program = f"""
import threading
from la_neuron import NeuronDetector
detector = NeuronDetector.open({str(TINY)!r})
work = lambda: threading.main_thread().join() or print(len(detector.detect({str(SAMPLE)!r}, "circle")))
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"


@pytest.mark.parametrize(("side", "taken"), [(50, 100), (1000, 20), (3000, 16)])
def test_a_batch_holds_fewer_calls_of_large_images(side, taken, monkeypatch, tmp_path):
    monkeypatch.setattr("la_neuron.core.base_call.MOST_PIXELS", 20 * 10**6)
    Image.new("1", (side, side)).save(tmp_path / "page.png")
    go, count = threading.Event(), itertools.count()
    detector = scripted("<box>None</box>", lambda *_: go.wait(30), patches=[16], slots=25)
    results = detector.iterate(((tmp_path / "page.png", "Look.") for _ in count), "predict")
    monkeypatch.setattr("la_neuron.core.base_call._outcome", lambda call: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(results)
    go.set()
    assert next(count) == taken
