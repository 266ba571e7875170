"""`region` searches one window, and answers in the whole image's pixels."""

import json

import numpy as np
import pytest
import torch

from la_neuron import (
    Evaluation,
    ImageError,
    InputError,
    LaNeuronWarning,
    SettingsError,
    detect_dataset,
    export_results,
    read_results,
    score_results,
)
from la_neuron.cli.main import build_parser
from la_neuron.core.queries.tasks import parse_settings
from tests.support.media import LEFT, TOP, with_sample
from tests.support.recorded import SAMPLE, SHAPES, TINY


def same_boxes(found, expected):
    return [each.label for each in found] == [each.label for each in expected] and all(
        np.allclose(ours.coordinates, theirs.coordinates) for ours, theirs in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize(
    ("task", "query", "settings"),
    [
        ("detect", SHAPES, {}),
        ("detect", SHAPES, {"tile": 168}),
        ("point", "circle", {}),
        ("ground_gui", "square", {}),
        ("detect_text", None, {"max_new_tokens": 40}),
    ],
)
def test_a_region_gives_its_crops_answer_in_the_whole_images_pixels(eager, task, query, settings):
    scene, region = with_sample()
    alone = eager.run(SAMPLE, query, task, **settings)
    *streamed, result = eager.stream(scene, query, task, region=region, **settings)
    assert len(alone) and same_boxes(result, [each.moved(LEFT, TOP) for each in alone])
    assert (result.image_size, result.answer) == (scene.size, alone.answer)
    assert all(LEFT <= each.centre[0] <= region[2] and TOP <= each.centre[1] <= region[3] for each in streamed)


def test_a_large_region_is_scaled_with_a_notice_and_refined_inside_itself(small_detector):
    scene, region = with_sample()
    call = small_detector.submit(scene, "circle", "point", region=region, refine=True)
    _, *crops = (each.prompt.region for each in call.result() and call.completions)
    assert crops and all(x1 >= LEFT and y1 >= TOP and x2 <= region[2] and y2 <= region[3] for x1, y1, x2, y2 in crops)
    assert small_detector.point(scene, "circle", region=region).notices[0].startswith("the region was scaled down")


@pytest.fixture
def small_detector(eager):
    with type(eager).from_checkpoint(TINY, max_patches=144) as detector:
        yield detector


@pytest.mark.parametrize(
    "given",
    [
        [10, 20, 30, 40],
        (10.6, 20.2, 29.1, 39.9),
        np.array([10, 20, 30, 40]),
        torch.tensor([10.0, 20, 30, 40]),
        *("10,20,30,40", "10, 20, 30, 40", "(10, 20, 30, 40)", "[10.5 20 30 40]"),
    ],
    ids=repr,
)
def test_a_region_is_taken_as_people_have_it(given):
    assert parse_settings("detect", {"region": given}).region == (10, 20, 30, 40)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *((each, "four numbers") for each in ((1, 2, 3), 5, "us-east-1", (0, 0, float("nan"), 5), "0,0,inf,5")),
        ((100, 100, 50, 50), "not a width and a height"),
        ((0.1, 0.1, 0.5, 0.9), "not as shares"),
    ],
)
def test_what_is_no_region_is_refused(given, words):
    with pytest.raises(SettingsError, match=words):
        parse_settings("detect", {"region": given})


def test_what_lies_outside_the_image_is_ignored(eager):
    assert eager.detect(SAMPLE, SHAPES, region=(-50, -50, 9000, 9000)) == eager.detect(SAMPLE, SHAPES)
    with pytest.raises(ImageError, match=r"sample.png has .* so the region \(9000, 0, 9100, 50\) lies outside it"):
        eager.detect(SAMPLE, SHAPES, region=(9000, 0, 9100, 50))


def test_a_run_with_a_region_resumes_and_is_trained_on_only_if_asked(eager, cli, tmp_path):
    (scene, region), out = with_sample(), tmp_path / "out.jsonl"
    scene.save(tmp_path / "scene.png")
    flags = ["--labels", ",".join(SHAPES), "--region", ",".join(map(str, region)), "--out", out]
    assert cli("detect", TINY, tmp_path / "scene.png", *flags)[0] == 0
    [line] = read_results(out)
    assert same_boxes(line.result, eager.detect(scene, SHAPES, region=region))
    assert detect_dataset(eager, tmp_path / "scene.png", SHAPES, out=out, region=region).already_done == 1
    with pytest.raises(InputError, match="only a region was searched"):
        export_results(out, tmp_path / "coco.json")
    export_results(out, tmp_path / "coco.json", keep_unanswered=True)
    with pytest.warns(LaNeuronWarning, match="outside it count as missed"):
        score_results(out, tmp_path / "coco.json")


def test_the_official_evaluation_takes_no_region():
    with pytest.raises(SettingsError, match="whole images"):
        Evaluation("labelled.jsonl", region=(0, 0, 9, 9))


@pytest.mark.parametrize("command", [["detect", "sagemaker://a"], ["eval"], ["sagemaker", "invoke", "a"]], ids=str)
def test_the_flag_still_takes_an_aws_region(command):
    given = build_parser(command[:1]).parse_args([*command, "x", "--region", "eu-west-1", "--region", "0,0,9,9"])
    assert (given.aws_region, given.region) == ("eu-west-1", "0,0,9,9")


def test_the_flag_for_output_type(cli, eager):
    line = json.loads(cli("detect", TINY, SAMPLE, "--phrase", "square", "--output-type", "point", "--out", "-")[1])
    assert line["points"] and line["token_ids"] == eager.ground_gui(SAMPLE, "square", "point").token_ids
