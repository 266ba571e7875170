"""The official worker's contract."""

import inspect
import re
import warnings

import pytest
from PIL import Image

from la_neuron import LaNeuronWarning, compile_model
from la_neuron.compat import LocateAnythingWorker
from la_neuron.compat.requests import read_request
from la_neuron.engine.profiles import Profile
from tests.support.recorded import FIXTURES, GENERATIONS, SAMPLE, TINY
from tests.support.scripted import box, scripted, tiny

STATS = re.compile(
    r"\nStatistic Info, num_tokens=(\d+); generate_time\(s\)=[\d.]+; tps=[\d.]+; forward_step=(\d+); "
    r"num_boxes=(\d+); bps=[\d.]+; prefill_time=[\d.]+; switch_to_ar=(\d+)\n"
)
BLANK = Image.new("RGB", (56, 56), "white")
ANSWER = "<ref>cat</ref>" + box(1, 2, 3, 4)


@pytest.fixture(scope="module")
def worker():
    import torch

    return LocateAnythingWorker(str(TINY), device="cpu", dtype=torch.float32)


def listening(answer=ANSWER, before_pass=None, **options):
    prompts = []
    detector = scripted(lambda prompt, _: prompts.append(prompt) or answer, before_pass)
    return LocateAnythingWorker(detector, **options), prompts


def test_answers_history_and_stats_are_the_official_ones(worker, capsys):
    kinds, decode, fallbacks = {"window": "mtp", "token": "ar"}, tiny()[0].tokenizer.decode, 0
    for case in GENERATIONS:
        reply = worker.predict(Image.open(FIXTURES / case["image"]), case["prompt"], **case["settings"])
        assert reply["answer"] == case["answer"]
        assert reply["history"] == [(kinds[kind], decode(tokens)) for kind, tokens in case["steps"]], case["case"]
        *counts, switches = map(int, STATS.fullmatch(reply["stats"]).groups())
        assert counts == [len(case["token_ids"]), len(case["steps"]), case["answer"].count("<box>")]
        assert reply["stats"] in capsys.readouterr().out
        fallbacks += switches
    assert fallbacks


def test_arguments_and_defaults():
    def described(method):
        parameters = list(inspect.signature(method).parameters.values())[1:]
        return " ".join(
            each.name if each.default is each.empty else f"{each.name}={each.default}" for each in parameters
        )

    sampling = "generation_mode=hybrid max_new_tokens=2048 temperature=0.7 top_p=0.9 top_k=0 repetition_penalty=1.1"
    visual = "visual_prompt=None visual_prompt_box=None visual_prompt_box_format=normalized_1000"
    assert described(LocateAnythingWorker.__init__) == (
        "model_path device=cuda dtype=bfloat16 use_batch_runtime=False attn=la_flash vision_attn=auto "
        "scheduler=pipeline group_size=0 strict_attn=False"
    )
    assert (
        described(LocateAnythingWorker.predict) == f"image question {sampling} verbose=True {visual} replace_text=None"
    )
    assert described(LocateAnythingWorker.predict_batch) == (
        f"requests {sampling} scheduler=None group_size=None verbose=True"
    )
    assert described(LocateAnythingWorker.detect_visual_prompt) == f"image {visual} kwargs"


def test_each_method_words_its_official_prompt():
    worker, prompts = listening()
    labels = [f"thing {number}" for number in range(20)]
    assert worker.detect(BLANK, labels, verbose=False) == {"answer": ANSWER + "<|im_end|>"}
    worker.detect_batch([(BLANK, "a</c>b")])
    for method in (worker.ground_single, worker.ground_multi, worker.ground_text, worker.ground_gui, worker.point):
        method(BLANK, "it")
    worker.ground_gui(BLANK, "OK", output_type="point")
    assert worker.detect_text(BLANK)["history"][0][0] == "mtp"
    assert prompts == [
        f"Locate all the instances that matches the following description: {'</c>'.join(labels)}.",
        "Locate all the instances that matches the following description: a</c>b.",
        "Locate a single instance that matches the following description: it.",
        "Locate all the instances that match the following description: it.",
        "Please locate the text referred as it.",
        "Locate the region that matches the following description: it.",
        "Point to: it.",
        "Point to: OK.",
        "Detect all the text in box format.",
    ]


def test_visual_prompts_stand_where_the_question_says():
    worker, prompts = listening()
    wide, example = Image.new("RGB", (224, 112)), "<image 2><img>{}</img>"
    worker.detect_visual_prompt(wide, visual_prompt_box=[0, 0, 250, 250])
    worker.detect_visual_prompt(wide, visual_prompt_box=[0, 0, 84, 28], visual_prompt_box_format="pixel")
    worker.predict(wide, "Point to: X now.", visual_prompt=BLANK, replace_text="X")
    worker.predict_batch([{"image": wide, "prompt": "Like <visual_prompt>!", "visual_prompt_image": BLANK}])
    opening = "Detect all the objects in the image that belong to the category set: "
    assert [prompt.replace("<IMG_CONTEXT>", "#") for prompt in prompts] == [
        f"{opening}{example.format('##')}.",
        f"{opening}{example.format('###')}.",
        f"Point to: {example.format('####')} now.",
        f"Like {example.format('####')}!",
    ]
    with pytest.raises(ValueError, match="needs an example"):
        worker.detect_visual_prompt(wide)
    with pytest.raises(ValueError, match="did you mean 'pixel'"):
        worker.detect_visual_prompt(wide, None, [0, 0, 9, 9], "pixels")


@pytest.mark.parametrize(
    ("question", "given", "expected"),
    [
        ("Like {visual_prompt}!", {"visual_prompt": BLANK}, "Like 2####!"),
        ("{visual_prompt} or <visual_prompt>", {"visual_prompt": BLANK}, "{visual_prompt} or 2####"),
        ("Find it.", {"visual_prompt": BLANK}, "Find it.\nVisual prompt: 2####"),
        ("Like <visual_prompt>!", {"visual_prompt": BLANK, "visual_prompt_box": [0, 0, 9, 9]}, "Like 2#!3####"),
    ],
)
def test_the_first_example_takes_the_marker_and_a_box_comes_first(question, given, expected):
    worker, prompts = listening()
    worker.predict(BLANK, question, **given)
    assert re.sub(r"<image |><img>|</img>", "", prompts[0]).replace("<IMG_CONTEXT>", "#") == expected


@pytest.mark.parametrize(
    ("box_format", "corners", "region"),
    [
        ("normalized_1", [0.1, 0.2, 0.5, 1], (20, 20, 100, 100)),
        ("normalized", [0.1, 0.2, 0.5, 1], (20, 20, 100, 100)),
        ("normalized_1000", [100, 200, 101, 500], (20, 20, 21, 50)),
        ("pixel", [30, 40, 10, 40], (30, 40, 31, 41)),
        ("pixel", [-5, 150, 500, 160], (0, 99, 200, 100)),
    ],
)
def test_a_box_is_cropped_to_at_least_one_pixel(box_format, corners, region):
    # It is wholly transparent, and an example keeps its colours all the same.
    image = Image.frombytes(
        "RGBA", (200, 100), bytes(value for y in range(100) for x in range(200) for value in (x, y, 0, 0))
    )
    _, crop, _ = read_request(image, "<visual_prompt>", None, corners, box_format).wording
    x, y, _ = crop.upright.getpixel((0, 0))
    assert (x, y, x + crop.size[0], y + crop.size[1]) == region


@pytest.mark.parametrize("corners", [[1, 2, 3], [0, 0, float("nan"), 1], [0, 0, float("inf"), 1], 5])
def test_a_box_is_four_numbers(corners):
    with pytest.raises(ValueError, match="visual_prompt_box should be four numbers"):
        read_request(BLANK, "a", None, corners)


def test_a_batch_keeps_its_order_and_shares_passes(worker):
    cases = [case for case in GENERATIONS if case["settings"] == GENERATIONS[1]["settings"]][:20]
    requests = [(Image.open(FIXTURES / case["image"]), case["prompt"]) for case in cases]
    requests[0] = {"image": requests[0][0], "question": requests[0][1]}
    before = worker.detector.stats.forward_passes
    replies = worker.predict_batch(requests, **cases[0]["settings"])
    assert [reply["answer"] for reply in replies] == [case["answer"] for case in cases]
    assert worker.detector.stats.forward_passes - before < sum(len(reply["history"]) for reply in replies)
    assert worker.predict_batch([]) == []


@pytest.mark.parametrize("request_", [(BLANK,), (BLANK, "a", None, None), {"image": BLANK}, (b"no image", "a")])
def test_a_malformed_request_is_a_value_error(worker, request_):
    with pytest.raises(ValueError):
        worker.predict_batch([(BLANK, "a"), request_])


def test_the_batch_runtime_has_its_own_shape():
    worker, _ = listening(use_batch_runtime=True)
    first, second = worker.detect_batch([(BLANK, ["cat"]), (BLANK, ["dog"])])
    assert list(first) == ["answer", "stats"]
    assert first["stats"] == second["stats"]
    assert STATS.fullmatch(first["stats"])[3] == "2"
    with pytest.raises(ValueError, match="hybrid"):
        worker.detect(BLANK, ["cat"], generation_mode="slow")
    assert "history" in worker.detect_visual_prompt(BLANK, BLANK, generation_mode="slow")  # it leaves that runtime


def test_options_that_mean_nothing_here_get_a_notice():
    with pytest.warns(LaNeuronWarning, match="ignoring attn='magi', scheduler='hold_ar', strict_attn=True"):
        worker, _ = listening(attn="magi", scheduler="hold_ar", strict_attn=True)
    with pytest.warns(LaNeuronWarning, match="ignoring group_size=4"):
        worker.predict_batch([], group_size=4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        listening()[0].detect(BLANK, ["cat"])


@pytest.mark.parametrize("options", [{}, {"dtype": "auto"}, {"dtype": "half"}])
def test_without_cuda_the_default_device_is_the_cpu(monkeypatch, options):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.warns(LaNeuronWarning, match="no CUDA device"):
        worker = LocateAnythingWorker(TINY, **options)
    assert "cpu, float32" in repr(worker.detector)


def test_a_loop_runs_on_as_it_does_officially():
    worker, _ = listening("<ref>cat</ref>" + box(1, 2, 3, 4) * 50)
    assert worker.detect(BLANK, ["cat"], max_new_tokens=60)["answer"].count("<box>") == 10


def test_an_image_has_its_official_size_or_a_notice(worker):
    before = worker.detector.stats.patches_used
    worker.point(Image.new("RGB", (1000, 850)), "circle", max_new_tokens=1)
    assert worker.detector.stats.patches_used - before == 72 * 62
    with pytest.warns(LaNeuronWarning, match="below its official size"):
        listening()[0].point(Image.new("RGB", (1000, 850)), "circle")


def test_exif_orientation_is_ignored_so_that_the_callers_size_fits(worker, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(SAMPLE).save(tmp_path / "turned.png", exif=exif)
    with pytest.warns(LaNeuronWarning, match="EXIF"):
        turned = worker.detect(Image.open(tmp_path / "turned.png"), ["circle"], verbose=False)
    assert turned == worker.detect(Image.open(SAMPLE), ["circle"], verbose=False)


def test_the_seed_chooses_the_draw(worker, monkeypatch):
    answers = []
    for seed in (0, 0, 1):
        monkeypatch.setattr(worker, "seed", seed)
        answers.append(
            worker.detect(SAMPLE, ["circle", "square"], generation_mode="slow", temperature=1.5, verbose=False)
        )
    assert answers[0] == answers[1] != answers[2]


def test_the_parsers_take_coordinates_as_written():
    answer = "<ref>a</ref>" + box(500, 500, 100, 1000) + box(250, 750) + "<box>None</box>" + box(1, 2, 3)
    assert LocateAnythingWorker.parse_boxes(answer, 200, 100) == [{"x1": 100.0, "y1": 50.0, "x2": 20.0, "y2": 100.0}]
    assert LocateAnythingWorker.parse_points(answer, 200, 100) == [{"x": 50.0, "y": 75.0}]


def test_an_artifact_is_a_model_too(needs_xla, tmp_path):
    case, buckets = GENERATIONS[0], Profile(patches=(288,), context_rows=(128,), cache_length=(160,), answer_tokens=16)
    artifact = compile_model(TINY, tmp_path / "artifact", buckets=buckets, progress=False)
    reply = LocateAnythingWorker(artifact).predict(FIXTURES / case["image"], case["prompt"], **case["settings"])
    assert reply["answer"] == case["answer"]
