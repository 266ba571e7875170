"""The Triton kernels with no card: run in Triton's interpreter, and compiled for each architecture."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from la_neuron.engine.backends.base import Entry
from la_neuron.engine.backends.cuda.layout import TextLayout, bucket
from la_neuron.engine.backends.input_builder import _row_mask
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.decoding.sequence import Step
from la_neuron.engine.graphs import CacheShape
from la_neuron.engine.model.attention import Segment, attend
from tests.support.recorded import ROOT

triton = pytest.importorskip("triton")

from la_neuron.engine.backends.cuda import images, kernels  # noqa: E402
from tests.engine.cuda import plain_kernels  # noqa: E402

CACHE = CacheShape(slots=4, length=200, spare=24)
DECODES = [
    Entry(2, Step(70, [5, 6, 7], (73,))),
    Entry(0, Step(33, [5], reads=range(33, 34))),
    Entry(3, Step(1, [4] * 9, (2, 5, 10))),  # a chain, whose windows straddle tiles
]
MIXED = [Entry(1, Step(20, [3] * 110, (130,)), is_prefill=True), *DECODES]


def table_of(entries, heads, key_heads):
    config = RELEASE.text_config.model_copy(update={"num_attention_heads": heads, "num_key_value_heads": key_heads})
    layout, rows = TextLayout(config, CACHE, 64), bucket(sum(each.step.rows for each in entries))
    buffer = np.empty(layout.size(rows), np.int32)
    layout.fill(buffer, rows, entries)
    return layout.row_table(torch.from_numpy(buffer), rows), layout.tile_rows(rows)


def attention_with(module, entries, heads, key_heads, size):
    """What the rows read, and the cache afterwards. Whatever no step may read is NaN."""
    torch.manual_seed(0)
    table, tile_rows = table_of(entries, heads, key_heads)
    cache = torch.full((2, CACHE.slots, key_heads, CACHE.positions, size), torch.nan)
    for slot, step, *_ in entries:
        cache[:, slot, :, : step.start].normal_()
    fused, angles = (
        torch.randn(len(table.token), (heads + 2 * key_heads) * size),
        torch.randn(len(table.token), size // 2),
    )
    queries = module.rotate(fused, angles.cos(), angles.sin(), table.place, *cache, CACHE.positions)
    read = module.attend(queries, *cache, table.tiles, tile_rows, table.sees_below, table.window_start)
    return read[: sum(each.step.rows for each in entries)], cache, queries


def compare_in_the_interpreter():
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, *rest):  # numpy 2.4 no longer turns an array of one number into an int
        patch_tensor(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._patch_lang_tensor = with_index
    for case in ((DECODES, 16, 2, 128), (MIXED, 16, 2, 32), (MIXED, 6, 2, 24), (DECODES[:1], 4, 2, 32)):
        ours, plain = (attention_with(each, *case) for each in (kernels, plain_kernels))
        assert ours[0].isfinite().all()
        torch.testing.assert_close(ours, plain, equal_nan=True, atol=1e-5, rtol=1e-4)

    fused, angles, places = torch.randn(5, 3 * 16 * 72), torch.randn(5, 36), 16 * torch.arange(5, dtype=torch.int32)
    ours, plain = torch.zeros(2, 3, 5, 16, 72)  # as the vision encoder calls it
    for module, made in ((kernels, ours), (plain_kernels, plain)):
        made[0] = module.rotate(fused, angles.cos(), angles.sin(), places, made[1], made[2], 1)
    torch.testing.assert_close(ours, plain)

    gate, up = 5 * torch.randn(2, 7, 700)
    torch.testing.assert_close(kernels.gate(gate, up), plain_kernels.gate(gate, up))
    for rows in (1, 33, 70):
        given = torch.randn(rows, 100), torch.randint(-127, 128, (100, 150), dtype=torch.int8), torch.rand(150, 1)
        torch.testing.assert_close(
            kernels.int8_product(*given), plain_kernels.int8_product(*given), atol=1e-3, rtol=1e-4
        )


def test_the_kernels_match_plain_pytorch_on_ragged_batches():
    """Triton reads TRITON_INTERPRET when it is imported."""
    code = "from tests.engine.cuda.test_kernels import compare_in_the_interpreter as compare; compare()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=ROOT, check=True)


@pytest.mark.parametrize("entries", [DECODES, MIXED])
def test_the_tables_attention_is_the_masked_graphs(entries):
    """The rule of what a row sees is written twice: as a mask for the rectangular graphs, and as ranges here."""
    read, cache, queries = attention_with(plain_kernels, entries, 8, 1, 32)
    first = 0
    for slot, step, *_ in entries:
        own = torch.from_numpy(_row_mask(len(step.tokens), tuple(at - step.start for at in step.windows)))
        sees, rows = torch.cat([torch.ones(step.rows, step.start), own], dim=1) > 0, slice(first, first + step.rows)
        segment = Segment(*cache[:, slot, :, : step.start + step.rows].expand(-1, 8, -1, -1), sees[None])
        torch.testing.assert_close(read[rows].transpose(0, 1), attend(queries[rows].transpose(0, 1), segment))
        first += step.rows


def test_pytorchs_flash_attention_takes_the_call():
    queries, starts = torch.empty(128, 16, 72, dtype=torch.bfloat16, device="meta"), torch.empty(17, dtype=torch.int32)
    assert images.attend_in_images(queries, queries, queries, starts.to("meta"), None).shape == queries.shape


def launch_each_kernel(dtype):
    """At the real model's widths, for few rows and for many."""
    for entries in (DECODES, MIXED):
        table, tile_rows = table_of(entries, 16, 2)
        rows, cache = len(table.token), torch.empty(2, CACHE.slots, 2, CACHE.positions, 128, dtype=dtype)
        fused, turn = torch.empty(rows, 2560, dtype=dtype), torch.empty(rows, 64)
        queries = kernels.rotate(fused, turn, turn, table.place, *cache, CACHE.positions)
        kernels.attend(queries, *cache, table.tiles, tile_rows, table.sees_below, table.window_start)
        kernels.int8_product(queries.flatten(1), torch.empty(2048, 2560, dtype=torch.int8), torch.empty(2560, 1))
    heads = torch.empty(rows, 16, 72, dtype=dtype)
    kernels.rotate(torch.empty(rows, 3 * 1152, dtype=dtype), turn, turn, table.place, heads, heads, 1)
    kernels.gate(fused, fused)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "dtype"), [*((each, torch.bfloat16) for each in (80, 86, 89, 90, 120)), (86, torch.float32)]
)
def test_the_kernels_compile_and_fit_a_consumer_cards_shared_memory(architecture, dtype, monkeypatch, tmp_path):
    """Through the launches themselves, so with the very arguments and alignments that a card would get."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    compiled, run = [], triton.JITFunction.run
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k | {"warmup": True})))
    launch_each_kernel(dtype)
    assert {each.name for each in compiled} == {"_rotate", "_attend", "_gate", "_int8_product"}
    assert all(each.asm["cubin"] and each.metadata.shared <= 99 * 1024 for each in compiled)
