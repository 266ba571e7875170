"""The tuned CPU path, against the plain modules in float32."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from la_neuron import DeviceError, NeuronDetector, SettingsError
from la_neuron.cli.tools.verify import mean_box_iou
from la_neuron.engine.backends import cpu
from la_neuron.engine.backends.eager import EagerBackend
from la_neuron.engine.backends.placement import eager_profile
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.model.attention import Segment, attend
from tests.support.recorded import FIXTURES, GENERATIONS, ROOT, SAMPLE, SHAPES, TINY

IMAGES = sorted({FIXTURES / case["image"] for case in GENERATIONS})
needs_onednn = pytest.mark.skipif(not cpu.has_onednn(), reason="oneDNN's kernels need an x86-64 processor")
needs_bfloat16 = pytest.mark.skipif(not cpu.has_bfloat16(), reason="this processor has no bfloat16 instructions")
NARROW = [
    pytest.param({"quantize": "int8"}, marks=needs_onednn, id="int8"),
    pytest.param({"dtype": "bfloat16"}, marks=needs_bfloat16, id="bfloat16"),
    pytest.param({"dtype": "bfloat16", "quantize": "int8"}, marks=needs_bfloat16, id="both"),
]


@pytest.fixture(scope="module")
def reference():
    with NeuronDetector(EagerBackend(Checkpoint(TINY), "float32", eager_profile("cpu", None, 8))) as plain:
        return plain.detect_batch(IMAGES, SHAPES, temperature=0)


def test_in_float32_it_gives_the_plain_modules_answers(eager, reference):
    ours = eager.detect_batch(IMAGES, SHAPES, temperature=0)
    assert [each.token_ids for each in ours] == [each.token_ids for each in reference]


@pytest.mark.parametrize("options", NARROW)
def test_narrow_arithmetic_keeps_the_boxes(reference, options):
    with NeuronDetector.from_checkpoint(TINY, **options) as narrow:
        assert sum(map(len, reference)) > 50
        assert mean_box_iou(narrow.detect_batch(IMAGES, SHAPES, temperature=0), reference) >= 0.95


@pytest.mark.parametrize("options", NARROW)
def test_a_rows_result_does_not_depend_on_its_batch(options):
    requests = [(image, labels) for image in IMAGES[:4] for labels in (SHAPES, SHAPES[:1], SHAPES[::-1])]
    with NeuronDetector.from_checkpoint(TINY, **options, draft_rows=64) as detector:
        together = detector.detect_batch(requests, alternatives=0)
    with NeuronDetector.from_checkpoint(TINY, **options, slots=1) as detector:
        alone = [
            detector.clear_caches() or detector.detect(*each, alternatives=0, speculate=False) for each in requests
        ]
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]
    ours, theirs = ([token.probability for each in results for token in each.tokens] for results in (together, alone))
    assert np.abs(np.subtract(ours, theirs)).max() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_in_blocks_reads_a_window_that_straddles_two(dtype):
    torch.manual_seed(0)
    rows, window = 2 * cpu.ATTENDING_ROWS + 5, slice(cpu.ATTENDING_ROWS - 3, cpu.ATTENDING_ROWS + 3)
    sees = torch.ones(rows, rows).tril().bool()
    sees[window, window] = True
    own = Segment(*torch.randn(2, 2, rows, 8, dtype=dtype), sees.repeat(2, 3, 1))
    cached = Segment(*torch.randn(2, 2, 9, 8, dtype=dtype), torch.arange(9) < torch.tensor([4, 9])[:, None, None])
    queries = torch.randn(2, 3 * rows, 8, dtype=dtype)
    read = cpu.CpuLayers(dtype, None).attend_in_text(queries, own, cached)
    widened = (Segment(keys.float(), values.float(), mask) for keys, values, mask in (own, cached))
    torch.testing.assert_close(read, attend(queries.float(), *widened).to(dtype))


def int8_error():
    """With one channel sixty times the size of the rest, as a trained decoder has."""
    torch.manual_seed(0)
    x, weight, bias = torch.randn(9, 256), torch.randn(48, 256), torch.randn(48)
    x[:, 7], weight[:, 7] = 60 * x[:, 7], weight[:, 7] / 60
    expected = x @ weight.T + bias
    return float((cpu.PackedInt8Linear(weight, bias, torch.float32)(x) - expected).norm() / expected.norm())


@needs_onednn
def test_int8_survives_an_outlier_channel_with_or_without_vnni():
    command = [sys.executable, "-c", "from tests.engine.test_cpu import int8_error; print(int8_error())"]
    without = subprocess.check_output(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, cwd=ROOT)
    has_vnni = torch.cpu._is_vnni_supported()
    assert int8_error() < (0.05 if has_vnni else 0.06) and float(without) < 0.06


@needs_onednn
def test_the_command_takes_int8_for_a_checkpoint(cli):
    status, out, _ = cli("detect", TINY, SAMPLE, "--labels", "circle", "--quantize", "int8", "--draft-rows", "32")
    assert status == 0 and out.count("circle") == 2


@needs_onednn
def test_int8_runs_in_bfloat16_without_its_instructions_as_a_run_from_a_gpu_needs(reference, monkeypatch):
    monkeypatch.setattr(cpu, "can_pack", lambda dtype: dtype == "float32")
    with NeuronDetector.from_checkpoint(TINY, dtype="bfloat16", quantize="int8") as narrow:
        assert mean_box_iou(narrow.detect_batch(IMAGES[:8], SHAPES, temperature=0), reference[:8]) >= 0.95


def test_what_int8_cannot_do_is_refused_by_name(monkeypatch):
    with pytest.raises(SettingsError, match="'int8' or None"):
        NeuronDetector.from_checkpoint(TINY, quantize="int4")
    with pytest.raises(SettingsError, match="quantize is for a checkpoint"):
        NeuronDetector.open(FIXTURES / "stored" / "artifact-1-cpu", quantize="int8")
    monkeypatch.setattr(cpu, "has_onednn", lambda: False)
    with pytest.raises(DeviceError, match="x86-64"):
        NeuronDetector.from_checkpoint(TINY, quantize="int8")
    assert len(NeuronDetector.from_checkpoint(TINY).detect(SAMPLE, "circle")) == 2


def test_only_a_large_model_gets_bfloat16_unasked(thin_twin, eager):
    with NeuronDetector.from_checkpoint(thin_twin, max_patches=256) as twin:
        assert twin.engine.backend.dtype == ("bfloat16" if cpu.has_bfloat16() else "float32")
        assert twin.detect(SAMPLE, "circle", temperature=0).labels == ["circle", "circle"]
    assert eager.engine.backend.dtype == "float32"
