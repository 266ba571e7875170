"""The scheduler alone. The tests play the model runner, on a KV cache that holds token identities."""

from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from la_neuron.checkpoint.config import WINDOW, read_config
from la_neuron.decoding.sampling import Vocabulary
from la_neuron.decoding.sequence import Sequence
from la_neuron.engine.encoder_cache import EncoderCache
from la_neuron.engine.kv_cache import KVCacheManager
from la_neuron.engine.lookahead import Lookahead
from la_neuron.engine.scheduler import DecodeBatch, EngineRequest, PrefillBatch, Scheduler, VisionBatch
from la_neuron.graphs import GraphPlan
from la_neuron.inputs.picture import ModelImage
from la_neuron.inputs.prompts import Prompt
from la_neuron.profiles import Profile
from la_neuron.settings import DecodeSettings
from tests.support.recorded import TINY

VOCABULARY = Vocabulary(read_config(TINY))
ONE_TOKEN_A_STEP = DecodeSettings(generation_mode="slow", speculate=False)
IMAGES = [ModelImage(np.full((1, 1, 3), at, np.uint8), (4, tokens), False) for at, tokens in enumerate((2, 8, 30))]
CHUNK = 12


class Rig:
    def __init__(self, slots=2, budget=2048, can_copy=True, encoder_bytes=2**20):
        self.kv_cache, self.encoder_cache = KVCacheManager(slots, [1, slots], can_copy), EncoderCache(encoder_bytes)
        plan = GraphPlan(Profile(patches=4, context_rows=CHUNK, cache_length=4096, slots=slots), can_copy)
        self.scheduler = Scheduler(plan, self.kv_cache, self.encoder_cache, Lookahead(plan, float), budget)
        self.slots = [[] for _ in range(slots)]
        self.live = {}  # each request, and the length at which its answer ends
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

    def step(self):
        batch = self.scheduler.schedule(self.now)
        assert (batch is None) == (not self.live), "it idles while there is work"
        if isinstance(batch, VisionBatch):
            assert batch.image not in self.encoder_cache
            self.encoder_cache.put(batch.image, np.full(batch.image.tokens, IMAGES.index(batch.image)))
        elif batch:
            self.run(batch)
        return batch

    def run(self, batch):
        for request in batch.requests:
            if request.copy_from is not None:
                self.slots[request.slot] = list(self.slots[request.copy_from])
        if isinstance(batch, PrefillBatch):
            assert sum(step.rows for step in batch.steps.values()) <= CHUNK
            assert len({tuple(self.slots[each.slot][: step.start]) for each, step in batch.steps.items()}) == 1
        for request, step in batch.steps.items():
            sequence, end = request.sequence, step.end
            identity = [*request.prompt.identity, *sequence.tokens[len(request.prompt.token_ids) :]]
            assert self.slots[request.slot][: step.start] == identity[: step.start], "it reads what is not its own"
            assert 0 < step.rows <= (CHUNK if isinstance(batch, PrefillBatch) else WINDOW)
            needed = [(at, image) for at, image in request.prompt.images if at < end and step.start < at + image.tokens]
            given = [(at, IMAGES[features[0]]) for at, features in getattr(batch, "features", [])]
            assert given == needed
            self.slots[request.slot][step.start :] = identity[step.start : end]
            sequence.cached = end
            sequence.tokens += [100 + request.number] * len(step.reads)
        self.scheduler.update(batch)
        for request in batch.requests:
            if len(request.sequence.tokens) == self.live[request]:
                self.end(request)

    def drain(self):
        batches = []
        while batch := self.step():
            batches.append(batch)
            assert len(batches) < 5000, "it makes no progress"
        return batches


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        slots=st.integers(1, 4),
        budget=st.sampled_from([1, 20, 2048]),
        can_copy=st.booleans(),
        encoder_bytes=st.sampled_from([0, 2**20]),
    )
    def start(self, **options):
        self.rig = Rig(**options)

    @rule(
        owner=st.sampled_from("abc"),
        images=st.lists(st.integers(0, 2), min_size=1, max_size=2),
        text=st.lists(st.integers(7, 8), max_size=9),
        answer=st.integers(1, 9),
        seconds=st.none() | st.integers(1, 5),
    )
    def arrive(self, seconds, **request):
        self.rig.add(**request, deadline=seconds and self.rig.now + seconds)

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            batch = self.rig.step()
            assert not batch or len(batch.requests) == 1 or not any(each.suspect for each in batch.requests)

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

    @precondition(lambda self: self.rig.live)
    @rule(culprit_is_known=st.booleans())
    def fail_a_pass(self, culprit_is_known):
        rig = self.rig
        batch = rig.scheduler.schedule(rig.now)
        culprits = batch.requests[:1] if culprit_is_known or len(batch.requests) == 1 else []
        if not isinstance(batch, VisionBatch):
            rig.slots = [[] for _ in rig.slots]
            rig.scheduler.preempt_all([] if culprits else batch.requests, rig.now)
        for request in culprits:
            rig.end(request)

    @rule()
    def clear_caches(self):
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
TestScheduler.settings = settings(max_examples=150, stateful_step_count=40, derandomize=True, deadline=None)


def test_a_request_is_encoded_then_prefilled_in_chunks_then_decoded():
    rig = Rig()
    rig.add(images=[2], answer=3)  # 34 tokens
    assert list(map(type, rig.drain())) == [VisionBatch, *[PrefillBatch] * 3, *[DecodeBatch] * 2]


def test_further_prompts_reuse_the_images_prefix_and_share_one_prefill_and_the_decode_steps():
    rig = Rig(slots=4)
    first, *further = (rig.add(images=[2], text=[token]) for token in (7, 8, 9, 10))
    *_, prefill, decode, _ = rig.drain()
    assert (prefill.requests, [step.tokens for step in prefill.steps.values()]) == (further, [[8], [9], [10]])
    assert isinstance(prefill, PrefillBatch) and decode.requests == [first, *further]


def test_the_prefill_budget_keeps_a_running_request_moving():
    for budget, longest_wait in ((1, 1), (2 * CHUNK, 2), (2048, 6)):
        rig = Rig(budget=budget)
        rig.add(answer=50)
        while not isinstance(rig.step(), DecodeBatch):
            pass
        rig.add(images=[2, 2])
        passes = "".join(type(batch).__name__[0] for batch in rig.drain()).replace("V", "")
        assert max(map(len, passes.split("D"))) == longest_wait


def test_a_small_call_gets_a_slot_although_more_large_calls_wait_than_there_are_slots():
    rig = Rig(slots=2)
    for owner in "abc" * 20:
        rig.add(owner)
    small = rig.add("small")
    before = set()
    while small in rig.live:
        before |= set(rig.step().requests)
    assert len(before) <= 5
