"""The mask type, `Result.masks`, and the wiring of transformers' SAM 2."""

import json
import pickle
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks

from la_neuron import CheckpointError, Detection, InputError, LaNeuronWarning, Result
from la_neuron.core.results.masks import Mask
from la_neuron.core.results.sam import DEVIATION, MEAN, Sam, load_sam, sam_identity
from la_neuron.core.results.segmenting import BATCH, segment
from tests.support.sam import BLANK, ELL, LOOSE, SIZE, TIGHT, picture

pytestmark = [pytest.mark.filterwarnings("error::la_neuron.LaNeuronWarning"), pytest.mark.usefixtures("sam")]


def result_of(*places, image=None):
    image = image or picture()
    return Result(tuple(Detection("cat", each, 0.9, 0) for each in places), image.size, classes=["cat"], preview=image)


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.98, 1])
def test_the_encoding_is_that_of_pycocotools(share):
    pixels = np.random.default_rng(0).random((40, 30)) < share
    mask, theirs = Mask.from_pixels(pixels), coco_masks.encode(np.asfortranarray(pixels, np.uint8))
    assert mask.to_coco() == theirs | {"counts": theirs["counts"].decode()}
    assert (mask.pixels() == pixels).all() and mask.area == mask.shape().area == pixels.sum()
    x, y, width, height = coco_masks.toBbox(theirs)
    assert mask.bounds() == ((x, y, x + width, y + height) if share else None)
    for size in [(90, 80), (10, 8)]:
        assert (mask.resized(size).pixels() == Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)).all()


def test_boxes_and_points_get_masks_from_one_encoding(sam):
    masks = result_of((25.0, 20.0), LOOSE).masks()
    assert [(each.dtype, (each == ELL).all()) for each in masks] == [(bool, True)] * 2
    assert sam.views == [SIZE] and result_of().masks() == []


def test_a_result_keeps_its_masks_for_its_model_and_image(sam):
    result = result_of(LOOSE, TIGHT)
    assert result.to_supervision().mask is None
    result.masks()
    for each in (result, result[1:], result.filter(0.5), pickle.loads(pickle.dumps(replace(result, preview=None)))):
        assert np.array_equal(each.masks(), [ELL] * len(each))
        assert np.array_equal(each.to_supervision().mask, [ELL] * len(each))
    result.masks(picture())
    assert sam.prompts == 2
    result.masks(model="other/sam")
    assert sam.prompts == 4 and sam.models[-1] == "other/sam"
    shifted = np.roll(ELL, 1, axis=0)
    assert (result.masks(picture(shifted), "other/sam")[0] == shifted).all()
    assert result[0].moved(1, 1).mask is None


def test_masks_are_at_full_resolution():
    result, half = result_of(LOOSE), picture(ELL[::2, ::2])
    with pytest.raises(InputError, match=r"result\.masks\(image\)"):
        replace(result, preview=half).masks()
    assert (result.masks(half)[0] == ELL[::2, ::2]).all()
    assert (result.to_supervision().mask[0] == ELL).all() and (result.masks()[0] == ELL).all()


def test_a_drawing_tints_the_mask_and_nothing_else():
    result = result_of(BLANK[:2])
    plain = np.asarray(result.draw(colours="red"))
    result.masks()
    tinted = np.asarray(result.draw(colours="red"))[::3, ::3]
    assert ((tinted != plain[::3, ::3]).any(axis=2) == ELL).all() and tuple(tinted[20, 25]) == (128, 0, 0)


@pytest.mark.parametrize("pixels", [ELL, ~ELL, np.pad([[True]], ((20, 43), (100, 27)))], ids=["none", "all", "speck"])
def test_a_box_with_no_fitting_mask_is_its_own(pixels):
    with pytest.warns(LaNeuronWarning, match="no object for 1 of"):
        [mask] = result_of(BLANK, image=picture(pixels)).masks()
    assert mask[10:30, 90:120].all() and mask.sum() == 600


def test_specks_and_what_is_far_from_the_box_are_dropped():
    pixels = ELL.copy()
    pixels[5, 65] = pixels[20:30, 100:110] = True
    assert (result_of(LOOSE, image=picture(pixels)).masks()[0] == ELL).all()


def test_small_boxes_in_a_large_image_share_closer_views_in_little_memory(sam):
    image = Image.new("L", (8000, 6000), 255)
    image.paste(0, (7960, 5960, 7992, 5992))
    boxes = [(7958 + step / 10, 5958, 7994, 5994) for step in range(3 * BATCH)]
    tracemalloc.start()
    masks = [each for batch in segment(image, [*boxes, (0, 0, 9, 9)], "m") for each in batch.values()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [each.bounds() for each in masks] == [(7960, 5960, 7992, 5992)] * len(boxes) + [None]
    assert sam.views == [(1024, 1024)] * 2 and max(sam.batches) == BATCH and peak < 8000 * 6000 / 4


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from transformers import Sam2Config, Sam2Model

    widths, folder = [8, 16, 32, 64], tmp_path_factory.mktemp("sam")
    backbone = {"hidden_size": 8, "embed_dim_per_stage": widths, "blocks_per_stage": [1] * 4, "image_size": [64, 64]}
    vision = {
        "backbone_config": backbone | {"model_type": "sam2_hiera_det_model", "window_size_per_stage": [4, 4, 2, 2]},
        "backbone_channel_list": widths[::-1],
        "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        "fpn_hidden_size": 32,
    }
    torch.manual_seed(0)
    config = Sam2Config(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2},
        initializer_range=0.5,
    )
    Sam2Model(config).save_pretrained(folder)
    return folder


def test_transformers_gets_the_pixels_and_prompts_that_it_expects(tiny):
    from transformers import Sam2Model

    ours, theirs, image = load_sam(tiny), Sam2Model.from_pretrained(tiny), picture(ELL[:, :64])
    assert load_sam(str(tiny)) is ours
    pixels = torch.tensor((np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None]
    with torch.no_grad():
        box = theirs(pixels, input_boxes=torch.tensor([[[16.0, 8, 32, 48]]]), multimask_output=False)
        point = theirs(pixels, input_points=torch.tensor([[[[16.0, 8]]]]))
    embeddings = ours.encode(image)
    boxes, points = (
        ours.decode(embeddings, [[0.1] * len(each), each]) for each in ([0.25, 0.125, 0.5, 0.75], [0.25, 0.125])
    )
    assert np.allclose(boxes[1], box.pred_masks[0, 0, 0], atol=0.01) and not np.allclose(*boxes, atol=0.01)
    assert np.allclose(points[1], point.pred_masks[0, 0, point.iou_scores.argmax()], atol=0.01)


def test_a_full_gpu_leaves_it_on_the_cpu(tiny, monkeypatch):
    from transformers import Sam2Model

    def to(device):
        if device == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")

    network = Sam2Model.from_pretrained(tiny)
    monkeypatch.setattr(network, "to", to)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    crowded = Sam(torch, network)
    with pytest.warns(LaNeuronWarning, match="on the CPU.*out of memory"):
        embeddings = crowded.encode(picture())
    assert crowded.decode(embeddings, [(0.5, 0.5)]).shape == (1, 16, 16)


def test_what_is_no_whole_sam_is_refused(tiny, tmp_path):
    folder, config = shutil.copytree(tiny, tmp_path / "sam"), json.loads((tiny / "config.json").read_text())
    before = sam_identity(folder)
    deeper = {"mask_decoder_config": config["mask_decoder_config"] | {"num_hidden_layers": 3}}
    for change, cause in [({"model_type": "bert"}, "'bert'"), (deeper, "lacks weights")]:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(CheckpointError, match=cause):
            load_sam(folder)
    assert sam_identity(folder) != before
    with pytest.raises(CheckpointError, match=r"cannot load .* as SAM 2"):
        load_sam(tmp_path / "absent")


def test_a_missing_folder_is_not_taken_for_a_hub_id():
    with pytest.raises(CheckpointError, match="there is no such folder"):
        load_sam("./no-such-sam")
