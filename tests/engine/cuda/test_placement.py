"""Which device a checkpoint gets, what fits there, and the commands on a machine with cards."""

import re
import weakref

import pytest
import torch

from la_neuron import (
    DeviceError,
    InputError,
    LaNeuronWarning,
    NeuronDetector,
    PromptError,
    RayPool,
    detect_dataset,
    read_results,
)
from la_neuron.core.images.sizing import official_sizes, patch_count
from la_neuron.engine.backends import placement
from la_neuron.engine.backends.cuda.memory import GIB, Footprint, full_size
from la_neuron.engine.backends.eager import PlainBackend
from la_neuron.engine.backends.placement import Wishes, place
from la_neuron.engine.backends.registry import plan_variant
from la_neuron.engine.checkpoint.config import MAX_SEQUENCE, RELEASE
from la_neuron.serving.replicas import place_replicas
from scripts import gpu_check
from tests.support.folders import write_grey
from tests.support.recorded import FIXTURES, SAMPLE, TINY

SCREEN_PATCHES = 10_764


def fit(gib, **wishes):
    given = {"dtype": "bfloat16", "quantize": None, "max_patches": None, "slots": None} | wishes
    footprint = Footprint(RELEASE, **given, is_tuned=True, feature_cache_bytes=2**28)
    found = footprint.fit(int(gib * GIB))
    assert found is None or footprint.total(found) <= gib * GIB
    return found


def test_what_the_real_model_gets_on_each_card():
    assert (fit(78).slots, fit(78).cache_length, fit(78).patches) == (64, MAX_SEQUENCE, full_size(RELEASE))
    assert fit(22).slots >= 32 and fit(15).patches == full_size(RELEASE)
    assert fit(7.5) is None and fit(7, quantize="int8").patches >= SCREEN_PATCHES
    assert fit(15, slots=2).cache_length == MAX_SEQUENCE and fit(15, max_patches=2048).slots > 2 * fit(15).slots


def test_more_memory_never_gives_a_smaller_image_and_the_cache_always_holds_it():
    fits = [fit(gib / 4, quantize="int8") for gib in range(24, 200)]
    assert [each.patches for each in fits] == sorted(each.patches for each in fits)
    assert all(each.cache_length > each.patches // 4 + 2048 + 256 for each in fits)


def test_at_full_size_no_image_is_smaller_than_the_official_code_makes_it():
    sizes = (
        official_sizes((width, height), 25_600, 14) for width in range(700, 7200, 13) for height in range(700, 4000, 29)
    )
    assert 25_600 < max(patch_count(each[1], 14) for each in sizes if each) <= full_size(RELEASE)


@pytest.mark.parametrize(
    ("free", "wishes", "advice"),
    [
        (7.5, {}, "try --quantize int8$"),
        (15, {"slots": 64, "max_patches": 25_600}, "try fewer --slots$"),
        (11, {"dtype": "float32"}, "try --dtype bfloat16$"),
        (7, {"max_patches": 32_768}, "try a lower --max-patches and --quantize int8$"),
        (3.5, {}, "Even with --quantize int8 it needs 5.9.* --device cpu"),
    ],
)
def test_a_card_that_is_too_small_says_what_to_try(cards, free, wishes, advice):
    cards.free = [free]
    with pytest.raises(DeviceError, match=f"cuda:0 has {free:.2f} GiB free.*{advice}"):
        place(RELEASE, "cuda", Wishes.of(wishes))
    with pytest.warns(LaNeuronWarning, match=f"runs on the CPU.*{advice}"):
        assert place(RELEASE, "auto", Wishes.of(wishes)).device == "cpu"


def test_auto_passes_over_a_card_that_is_full(cards):
    cards.free = [2, 24]
    assert place(RELEASE, "auto", Wishes()).device == "cuda:1"


def test_an_old_card_or_a_broken_triton_runs_plain_pytorch_and_says_why(cards, monkeypatch):
    assert place(RELEASE, "auto", Wishes()).is_tuned
    monkeypatch.setattr(placement, "_try_triton", lambda _: open("gcc"))  # noqa: PTH123, SIM115
    for cards.capability, reason in (((7, 5), "Ampere"), ((8, 6), "Triton does not work.*gcc")):
        with pytest.warns(LaNeuronWarning, match=reason):
            placed = place(RELEASE, "auto", Wishes())
        assert (placed.device, placed.is_tuned, placed.limits.slots) == ("cuda:0", False, 8)


@pytest.fixture
def as_a_real_model(monkeypatch):
    """The demo model's own limit would hide the device's."""
    monkeypatch.setattr("la_neuron.engine.backends.placement.is_demo_model", lambda _: False)


def test_the_card_is_the_default_and_the_command_says_so(cards, cli, as_a_real_model):
    flags = ["--labels", "circle", "--temperature", "0"]
    status, out, errors = cli("detect", TINY, SAMPLE, *flags)
    assert (status, out.count("circle")) == (0, 2)
    assert re.search(r"Running on cuda .*bfloat16\), with 12 slots and images of up to 25,600 patches", errors)
    assert "Running on eager (cpu" in cli("detect", TINY, SAMPLE, *flags, "--device", "cpu")[2]
    assert "cuda (" in repr(NeuronDetector.from_pretrained(TINY)) and "cpu" in repr(
        NeuronDetector.from_checkpoint(TINY)
    )
    cards.free = []
    assert "Running on eager (cpu" in cli("detect", TINY, SAMPLE, *flags, "--device", "auto")[2]


def test_if_loading_runs_out_of_memory_after_all_auto_takes_the_cpu(cards, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("la_neuron.engine.backends.cuda.backend.load_parts", run_out)
    with pytest.raises(DeviceError, match="does not fit in the memory of cuda:0"):
        NeuronDetector.open(TINY, device="cuda")
    with pytest.warns(LaNeuronWarning, match="runs on the CPU"):
        assert "eager (cpu" in repr(NeuronDetector.open(TINY))


def test_short_slots_never_shrink_an_image_and_refuse_a_prompt_that_they_cannot_hold(cards, eager, monkeypatch):
    monkeypatch.setattr(
        "la_neuron.engine.backends.cuda.memory.MAX_SEQUENCE", 2832
    )  # as short as a full card leaves them
    detector = NeuronDetector.open(TINY, max_patches=1024, slots=1)
    ours, theirs = (each.predict(SAMPLE, "!" * 700, max_new_tokens=1) for each in (detector, eager))
    assert ours.stats.prompt_tokens == theirs.stats.prompt_tokens > 956
    with pytest.raises(PromptError, match="fewer slots"):
        detector.predict(SAMPLE, "!" * 2400)


def test_closing_frees_the_cards_memory_and_an_encoded_image_holds_none(cards):
    with torch.inference_mode():
        detector = NeuronDetector.open(TINY, max_patches=1024, slots=2)
    with detector:
        backend, encoded = detector.engine.backend, detector.encode(SAMPLE)
        expected = detector.detect(SAMPLE, "circle").token_ids
        held = [backend._cache, backend.text.lm_head.weight, *detector.engine._encoder_cache._features.values()]
        held = list(map(weakref.ref, held))
        detector.clear_caches()
        again = detector.detect(encoded, "circle")
        assert (again.token_ids, again.stats.passes_of("vision"), held[2]()) == (expected, 0, None)
    assert [each() is None for each in held] == [True] * 3


def test_an_artifact_takes_auto(needs_xla):
    assert "xla" in repr(NeuronDetector.open(FIXTURES / "stored/artifact-2-cpu", device="auto"))


@pytest.mark.parametrize(("first", "then"), [("cpu", "auto"), ("auto", "cpu")])
def test_a_run_resumes_on_another_device_as_it_began(cards, cli, tmp_path, first, then):
    out = tmp_path / "out.jsonl"
    for level, device in enumerate((first, then)):
        write_grey(tmp_path / "data" / f"{level}.png", level)
        flags = ["--labels", "circle", "--out", out, "--max-new-tokens", 6, "--device", device]
        status, _, errors = cli("detect", TINY, tmp_path / "data", *flags, *["--quantize", "int8"] * (not level))
        assert status == 0 and ("Running on cuda" in errors) == (device == "auto")
    variants = [line.origin.model_variant for line in read_results(out)]
    began, default = (plan_variant(TINY, {"device": each, "quantize": "int8"})[0] for each in (first, then))
    assert variants == [began] * 2 and began != default


def test_lines_of_two_variants_are_named_as_such(cli, tmp_path):
    outs = [tmp_path / f"{patches}.jsonl" for patches in (64, 128)]
    for level, out in enumerate(outs):
        cli(
            "detect",
            TINY,
            write_grey(tmp_path / f"{level}.png", level),
            "--labels",
            "circle",
            "--out",
            out,
            "--max-patches",
            out.stem,
        )
    outs[0].write_text(outs[0].read_text() + outs[1].read_text())
    assert "two variants of the model" in cli("detect", TINY, SAMPLE, "--labels", "circle", "--out", outs[0])[2]


def test_a_loaded_detector_resumes_with_the_recorded_size_unless_it_was_given_one(cards, tmp_path):
    out, images = tmp_path / "out.jsonl", [write_grey(tmp_path / "1.png", 1), SAMPLE]
    detect_dataset(NeuronDetector.from_checkpoint(TINY, max_patches=256), images[:1], "circle", out=out)
    with pytest.raises(InputError, match="max_patches was 256 and is now 512"):
        detect_dataset(NeuronDetector.open(TINY, dtype="float32", max_patches=512), images, "circle", out=out)
    detector = NeuronDetector.open(TINY, dtype="float32")
    detect_dataset(detector, images, "circle", out=out)
    assert "scaled down from 448×448 to 224×224" in list(read_results(out))[-1].result.notices[0]
    assert not detector.detect(SAMPLE, "circle").notices


def replicas(count, monkeypatch, **options):
    monkeypatch.setattr("la_neuron.serving.replicas.read_model_config", lambda _: RELEASE)
    return [each.keywords for each in place_replicas(str(TINY), count, options).loaders]


def test_replicas_spread_over_the_cards_that_have_room_and_answer_alike(cards, monkeypatch):
    cards.free = [78, 2, 11]
    found = replicas(None, monkeypatch)
    [notice] = place_replicas(str(TINY), None, {}).notices
    assert "cuda:1 has 2.00 GiB free" in notice
    assert [(each["device"], each["memory_share"]) for each in found] == [("cuda:0", 1), ("cuda:2", 1)]
    assert {each["max_patches"] for each in found} == {fit(11).patches}
    assert [each["device"] for each in replicas(2, monkeypatch, device="cuda:0")] == ["cuda:0"] * 2
    assert replicas(2, monkeypatch, device="cpu") == [{"device": "cpu"}] * 2


def test_replicas_on_one_card_share_its_memory_or_are_refused(cards, monkeypatch):
    cards.free = [40]
    [loader, _] = place_replicas(str(TINY), 2, {}).loaders
    cards.shares.clear()
    assert "cuda (" in repr(loader()) and 19 < placement.free_bytes("cuda:0") / GIB < 20
    cards.shares.clear()
    with pytest.raises(DeviceError, match="holds only 4 of 8 replicas"):
        replicas(8, monkeypatch, device="cuda")
    cards.shares.clear()
    assert [each["device"] for each in replicas(8, monkeypatch)] == ["cuda:0"] * 4
    cards.free, cards.shares = [2], {}
    assert replicas(3, monkeypatch) == [{"device": "cpu"}] * 3


def test_rays_workers_take_a_gpu_when_asked_though_the_driver_has_none(as_a_real_model):
    on_cpus, on_gpus = RayPool(TINY, 2), RayPool(TINY, device="cuda")
    assert (on_cpus.variant(None).max_patches, on_gpus.variant(None).max_patches) == (4096, 25_600)
    assert (on_cpus._planned["device"], on_gpus._planned["device"], on_gpus._resource) == ("cpu", "cuda", "GPU")


def test_doctor_finds_the_card_and_a_kernel_that_is_wrong(cards, cli, monkeypatch):
    from la_neuron.engine.backends.cuda import kernels

    status, out, _ = cli("doctor")
    assert status == 0 and re.search(r"cuda:0 +simulated card, with 24.0 GiB free", out)
    assert "images of up to 25,600 patches" in out and "1.000 in float32" in out and "SDK" not in out
    monkeypatch.setattr(kernels, "gate", lambda gate, up: gate * up)
    status, out, _ = cli("doctor")
    assert status == 1 and "gives other answers than plain PyTorch" in out
    cards.free = []
    assert "sees no card" in cli("doctor")[1]


@pytest.mark.slow
def test_bench_on_a_card(cards, cli):
    status, out, _ = cli("bench", TINY, "--workloads", "prompts", "--repeats", "1")
    assert status == 0 and "cuda (" in out and re.search(r"device busy, % +\d", out)
    assert re.search(r"real model on an inf2, ms \(estimate\) +-", out)


def test_the_gpu_check_fails_on_a_wrong_answer(cards, monkeypatch, tmp_path, capsys):
    right, wrong = (FIXTURES / "generations.jsonl").read_text().splitlines()[:2]
    (tmp_path / "images").symlink_to(FIXTURES / "images")
    monkeypatch.setattr(gpu_check, "FIXTURES", tmp_path)
    for lines, status in (([right], 0), ([right, wrong.replace('"token_ids": [', '"token_ids": [7, ')], 1)):
        (tmp_path / "generations.jsonl").write_text("\n".join(lines))
        assert gpu_check.main() == status
        assert capsys.readouterr().out.count(f"1 of {len(lines)} recorded answers are exact") == 2
    cards.capability = (7, 5)
    monkeypatch.setattr(placement, "PlainBackend", lambda source, _, *rest: PlainBackend(source, "cpu", *rest))
    with pytest.raises(DeviceError, match="the CUDA back end did not load"):
        gpu_check.main()
