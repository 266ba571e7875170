"""The scheduler alone. The tests play the engine and the device, on a KV cache that holds token identities."""

from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from la_neuron.core.images.sizing import ModelImage
from la_neuron.core.settings import DecodeSettings
from la_neuron.engine.checkpoint.config import WINDOW, read_config
from la_neuron.engine.decoding.logits import Vocabulary
from la_neuron.engine.decoding.sequence import Sequence
from la_neuron.engine.hardware import PassCost
from la_neuron.engine.loop.encoder_cache import EncoderCache
from la_neuron.engine.loop.kv_cache import KVCacheManager
from la_neuron.engine.loop.lookahead import Lookahead
from la_neuron.engine.loop.request import EngineRequest
from la_neuron.engine.loop.scheduler import Scheduler, VisionBatch
from la_neuron.engine.profiles import Profile
from la_neuron.engine.prompts import Prompt
from tests.support.recorded import TINY

VOCABULARY = Vocabulary(read_config(TINY))
ONE_TOKEN_A_STEP = DecodeSettings(generation_mode="slow", speculate=False)
IMAGES = [
    ModelImage(np.full((1, 1, 3), at, np.uint8), (4, tokens), False) for at, tokens in enumerate((2, 8, 30, *[1] * 40))
]
CHUNK = 12


def device(slots, in_flight, is_ragged, free_rows):
    pass_cost = PassCost(free_rows=free_rows)

    def cost(entries):
        prefilled = [each.step.rows for each in entries if each.is_prefill]
        fits = sum(prefilled) <= CHUNK and (is_ragged or len(prefilled) in (0, len(entries)))
        return pass_cost(sum(each.step.rows for each in entries)) if fits else None

    return SimpleNamespace(
        profile=Profile(patches=4, context_rows=CHUNK, cache_length=4096, slots=slots),
        passes_in_flight=in_flight,
        is_ragged=is_ragged,
        pass_cost=pass_cost,
        cost=cost,
        vision_share=lambda image: 0.5 if is_ragged else 1,
    )


def kinds(batches):
    """V for vision, P for prefill, D for decode and M for both."""
    letters = {(): "V", (True,): "P", (False,): "D", (True, False): "M"}
    return "".join(
        letters[tuple(dict.fromkeys(e.is_prefill for e in getattr(each, "entries", ())))] for each in batches
    )


def mark_of(batch):
    """What keeps a request out of shared passes of this kind."""
    return "encodes_alone" if isinstance(batch, VisionBatch) else "suspect"


class Rig:
    def __init__(
        self, slots=2, budget=2048, can_copy=True, encoder_bytes=2**20, in_flight=1, is_ragged=False, free_rows=200
    ):
        self.device = device(slots, in_flight, is_ragged, free_rows)
        self.kv_cache, self.encoder_cache = KVCacheManager(slots, [1, slots], can_copy), EncoderCache(encoder_bytes)
        self.scheduler = Scheduler(self.device, self.kv_cache, self.encoder_cache, Lookahead(self.device), budget)
        self.slots = [[] for _ in range(slots)]
        self.live = {}  # each request, and the length at which its answer ends
        self.in_flight = deque()
        self.launched = []  # each pass, with how many were in flight before it
        self.now = 0.0

    def add(self, owner="call", images=(0,), text=(7,), answer=3, deadline=None):
        prompt = Prompt([1, 2], [])
        for image in map(IMAGES.__getitem__, images):
            prompt.images.append((len(prompt.token_ids), image))
            prompt.token_ids.extend([0] * image.tokens + [3])
        prompt.token_ids.extend(text)
        sequence = Sequence(prompt.token_ids, b"", ONE_TOKEN_A_STEP, VOCABULARY, 4096)
        request = EngineRequest(prompt, sequence, owner, lambda _: None, deadline=deadline)
        self.live[request] = len(prompt.token_ids) + answer
        self.scheduler.add(request)
        return request

    def end(self, request):
        self.scheduler.remove(request)
        del self.live[request]

    def launch(self):
        """The device runs passes in their order, so a pass changes the cache as soon as it is launched."""
        if len(self.in_flight) == self.device.passes_in_flight:
            return None
        batch = self.scheduler.schedule(self.now)
        assert batch or self.in_flight or not self.live, "it idles while there is work"
        if batch is None:
            return None
        assert len(set(batch.requests)) == 1 or not any(getattr(each, mark_of(batch)) for each in batch.requests)
        if isinstance(batch, VisionBatch):
            being_encoded = [image for each in self.in_flight for image in getattr(each, "images", ())]
            assert len({*batch.images, *being_encoded}) == len(batch.images) + len(being_encoded)
            assert not any(image in self.encoder_cache for image in batch.images)
            assert sum(map(self.device.vision_share, batch.images)) <= 1
        else:
            self.run(batch)
        self.launched.append((batch, len(self.in_flight)))
        self.in_flight.append(batch)
        return batch

    def run(self, batch):
        assert self.device.cost(batch.entries) is not None
        assert not any(set(batch.requests) & set(each.requests) for each in self.in_flight if hasattr(each, "entries"))
        for source, slot, length in batch.copies:
            self.slots[slot] = self.slots[source][:length]
        if batch.entries[0].is_prefill and not self.device.is_ragged:
            assert len({tuple(self.slots[slot][: step.start]) for slot, step, *_ in batch.entries}) == 1
        for request, (slot, step, _, is_prefill, images) in zip(batch.requests, batch.entries, strict=True):
            identity = [*request.prompt.identity, *request.sequence.tokens[len(request.prompt.token_ids) :]]
            assert slot == request.slot
            assert self.slots[slot][: step.start] == identity[: step.start], "it reads what is not its own"
            assert 0 < step.rows <= (CHUNK if is_prefill else WINDOW)
            needed = [
                (at, each) for at, each in request.prompt.images if at < step.end and step.start < at + each.tokens
            ]
            assert [(at, IMAGES[features[0]]) for at, features in images] == needed
            self.slots[slot][step.start :] = identity[step.start : step.end]

    def record(self):
        batch = self.in_flight.popleft()
        if isinstance(batch, VisionBatch):
            features = [np.full(image.tokens, IMAGES.index(image)) for image in batch.images]
            self.scheduler.record_features(batch, features, self.now)
            return
        live = [
            (each, entry.step) for each, entry in zip(batch.requests, batch.entries, strict=True) if each in self.live
        ]
        for request, step in live:
            request.sequence.cached = step.end
            request.sequence.tokens += [100 + request.number] * len(step.reads)
        self.scheduler.record_steps(batch)
        for request, _ in live:
            if len(request.sequence.tokens) == self.live[request]:
                self.end(request)

    def fail(self, suspects):
        """The oldest pass. A NaN has spread through the cache, and into the decoder pass behind it."""
        batch = self.in_flight.popleft()
        if isinstance(batch, VisionBatch):
            self.scheduler.record_features(batch, [], self.now)
        else:
            self.in_flight = deque(each for each in self.in_flight if isinstance(each, VisionBatch))
            self.slots = [[] for _ in self.slots]
            self.scheduler.preempt_all(self.now)
        for request in suspects:
            setattr(request, mark_of(batch), True)
        if len(set(suspects)) == 1 and suspects[0] in self.live:
            self.end(suspects[0])

    def step(self):
        """Keeps the device's queue as full as it can."""
        batch = self.launch()
        if self.in_flight and (not batch or len(self.in_flight) == self.device.passes_in_flight):
            self.record()
        return batch

    def drain(self):
        first = len(self.launched)
        for _ in range(10_000):
            if not (self.live or self.in_flight):
                return [batch for batch, _ in self.launched[first:]]
            self.step()
        raise AssertionError("it makes no progress")


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        slots=st.integers(1, 5),
        budget=st.sampled_from([1, 20, 2048]),
        can_copy=st.booleans(),
        encoder_bytes=st.sampled_from([0, 2**20]),
        in_flight=st.sampled_from([2, 2, 1]),
        is_ragged=st.booleans(),
        free_rows=st.sampled_from([0, 200]),
    )
    def start(self, **options):
        self.rig = Rig(**options)

    @rule(
        owner=st.sampled_from("abc"),
        images=st.lists(st.integers(0, 3), min_size=1, max_size=2),
        texts=st.lists(st.lists(st.integers(7, 8), max_size=9), min_size=1, max_size=3),
        answer=st.integers(1, 9),
        seconds=st.none() | st.integers(1, 5),
    )
    def arrive(self, seconds, texts, **request):
        for text in texts:
            self.rig.add(**request, text=text, deadline=seconds and self.rig.now + seconds)

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.rig.step()

    @rule()
    def fill_the_queue(self):
        while self.rig.launch():
            pass

    @precondition(lambda self: self.rig.in_flight)
    @rule()
    def record(self):
        self.rig.record()

    @rule(owner=st.sampled_from("abc"))
    def cancel(self, owner):
        for request in self.rig.scheduler.requests(owner):
            self.rig.end(request)
        assert owner not in [request.owner for request in self.rig.live]

    @rule()
    def let_time_pass(self):
        rig = self.rig
        rig.now += 1
        due = {each for each in rig.live if each.deadline and each.deadline <= rig.now}
        for request in rig.scheduler.overdue(rig.now):
            due.remove(request)
            rig.end(request)
        assert not due

    @precondition(lambda self: self.rig.in_flight)
    @rule(is_nan_in_one=st.booleans())
    def fail_a_pass(self, is_nan_in_one):
        self.fill_the_queue()
        self.rig.fail(self.rig.in_flight[0].requests[: 1 if is_nan_in_one else None])

    @rule()
    def clear_caches(self):
        while self.rig.in_flight:
            self.rig.record()
        self.rig.kv_cache.forget_free()
        self.rig.encoder_cache.clear()

    @invariant()
    def no_request_is_lost_and_no_slot_is_shared(self):
        rig = self.rig
        assert Counter(rig.scheduler.requests()) == Counter(list(rig.live))
        held = [request.slot for request in rig.live if request.slot is not None]
        assert len(held) == len(set(held)) == len(rig.slots) - rig.kv_cache.free

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.drain()


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=250, stateful_step_count=40, derandomize=True, deadline=None)


def test_a_request_is_encoded_then_prefilled_in_chunks_then_decoded():
    rig = Rig()
    rig.add(images=[2], answer=3)  # 34 tokens
    assert kinds(rig.drain()) == "VPPPDD"


def test_further_prompts_reuse_the_images_prefix_and_share_one_prefill_and_the_decode_steps():
    for in_flight in (1, 2):
        rig = Rig(slots=4, in_flight=in_flight)
        first, *further = (rig.add(images=[2], text=[token]) for token in (7, 8, 9, 10))
        batches = rig.drain()
        assert kinds(batches) == "VPPPPDD"
        prefill, decode = batches[4:6]
        assert (prefill.requests, [entry.step.tokens for entry in prefill.entries]) == (further, [[8], [9], [10]])
        assert len(prefill.copies) == 3 and decode.requests == [first, *further]


def test_longer_texts_on_one_image_share_a_prefill_from_where_they_part():
    rig = Rig(slots=3)
    rig.device.cost = lambda entries: 1.0
    _, *further = (rig.add(text=text) for text in ([7, 7], [7, *[8] * 7], [9] * 7))
    prefill = rig.drain()[2]
    assert prefill.requests == further and [entry.step.tokens[:2] for entry in prefill.entries] == [[7, 8], [9, 9]]


def test_the_prefill_budget_keeps_a_running_request_moving():
    for budget, longest_wait in ((1, 1), (2 * CHUNK, 2), (2048, 6)):
        rig = Rig(budget=budget)
        rig.add(answer=50)
        while kinds([rig.step()]) != "D":
            pass
        rig.add(images=[2, 2])
        assert max(map(len, kinds(rig.drain()).replace("V", "").split("D"))) == longest_wait


def test_images_whose_requests_are_cancelled_do_not_starve_a_running_one():
    rig = Rig(budget=5)
    rig.add(answer=50)
    while kinds([rig.step()]) != "D":
        pass
    passes = ""
    for image in range(3, 23):
        doomed = rig.add(image, images=[image])
        passes += kinds([rig.launch()])
        rig.end(doomed)
        rig.record()
    assert passes.count("D") >= 3


def test_a_small_call_gets_a_slot_although_more_large_calls_wait_than_there_are_slots():
    rig = Rig(slots=2)
    for owner in "abc" * 20:
        rig.add(owner)
    small = rig.add("small")
    before = set()
    while small in rig.live:
        before |= set(rig.step().requests)
    assert len(before) <= 5


def queue(**options):
    rig = Rig(slots=4, **options)
    for image in range(3, len(IMAGES)):
        rig.add(image, images=[image], answer=4 + image % 3)
    return rig, rig.drain()


def test_on_a_ragged_device_images_share_passes_and_decode_steps_ride_on_prefills():
    (_, apart), (rig, together) = queue(), queue(in_flight=2, is_ragged=True)
    assert "M" not in kinds(apart) and kinds(together).count("M") > 15 and len(together) < 0.7 * len(apart)
    assert max(len(each.images) for each in together if isinstance(each, VisionBatch)) == 2
    assert all(before for batch, before in rig.launched[1:] if isinstance(batch, VisionBatch))


def test_a_second_pass_in_flight_adds_no_pass_and_keeps_the_device_fed():
    (_, one), (rig, two) = queue(), queue(in_flight=2)
    assert Counter(kinds(two)) == Counter(kinds(one))
    assert all(before for batch, before in rig.launched[1:] if isinstance(batch, VisionBatch))
    assert sum(before for _, before in rig.launched) > len(two) / 2


def test_a_running_request_waits_for_at_most_one_image_that_has_no_slot():
    rig = Rig(slots=1, in_flight=2)
    first, *_ = (rig.add(images=[image], answer=9) for image in range(3, 8))
    while first in rig.live:
        rig.step()
    assert kinds(batch for batch, _ in rig.launched).count("V") == 2


def test_a_batch_is_halved_only_where_rows_are_what_costs():
    for free_rows, widest in ((0, 4), (200, 8)):
        rig = Rig(slots=8, in_flight=2, is_ragged=True, free_rows=free_rows)
        for _ in range(8):
            rig.add(answer=20)
        assert len(rig.drain()[-6].requests) == widest
