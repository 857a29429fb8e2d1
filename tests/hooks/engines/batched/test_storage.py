"""The caches here are made by hand. vLLM's and SGLang's own kernels fill theirs in those engines' tests."""

import numpy as np
import pytest
import torch

from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.batched.paged import Pages
from bisect_hooks.engines.batched.storage import cache_storage

FLOAT8, BLOCKS, POSITIONS = torch.float8_e4m3fn, np.array([3, 1]), np.arange(20)
HALVES = torch.randn(2, 4, 2, 16, 8, generator=torch.Generator().manual_seed(0))  # block, head, slot
WRITTEN = tuple(half[BLOCKS].transpose(1, 2).reshape(32, -1)[:20] for half in HALVES)


def read_back(cache, name, scales=(1.0, 1.0)):
    pages = Pages(cache, BLOCKS, 16, cache_storage(name, 8, scales, FLOAT8))
    layout = pages.find_layout(POSITIONS, WRITTEN)
    return layout and pages.read(layout, POSITIONS)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("auto", None),
        ("bfloat16", "bfloat16"),
        ("fp8", "float8_e4m3"),
        ("fp8_e5m2", "float8_e5m2"),
        ("fp8_per_token_head", "float8_e4m3"),
        ("int8_per_token_head", "int8/64"),
        ("int4_per_token_head", "int4/64"),
        ("nvfp4", "int4/64"),
        ("float4_e2m1fn_x2", "int4/64"),
        ("turboquant_k3v4_nc", "int3/64"),
    ],
)
def test_a_cache_is_held_to_the_bits_that_it_keeps(name, format):
    assert cache_storage(name, 64, (1.0, 1.0), FLOAT8).format == format


def test_a_format_whose_name_says_nothing_is_refused():
    with pytest.raises(Refusal, match="cache in novel"):
        cache_storage("novel", 64, (1.0, 1.0), FLOAT8)


def test_an_fp8_cache_is_read_with_its_layers_scales_and_with_no_others():
    cache = torch.cat([HALVES[0] / 0.5, HALVES[1] / 4], -1).to(FLOAT8).view(torch.uint8)
    torch.testing.assert_close(read_back(cache, "fp8", (0.5, 4.0)), WRITTEN, rtol=2**-4, atol=2**-8)
    assert read_back(cache, "fp8") is None


def test_an_int8_cache_is_read_with_the_scale_that_ends_each_head():
    scales = HALVES.abs().amax(-1, keepdim=True) / 127
    heads = torch.cat([(HALVES / scales).round().to(torch.int8), scales.view(torch.int8)], -1)
    found = read_back(torch.cat(list(heads), -1), "int8_per_token_head")
    torch.testing.assert_close(found, WRITTEN, rtol=0, atol=float(scales.max()) / 2)


def test_a_cache_that_packs_its_values_is_not_guessed_at():
    assert read_back(torch.cat(list(HALVES), -1).to(torch.uint8), "int4_per_token_head") is None


def test_a_block_that_the_kernel_cuts_into_several_is_read_across_them():
    pages = Pages(torch.cat(list(HALVES), -1), np.array([1]), 32)
    keys, _ = pages.read("block, head, slot, K then V", np.array([17]))
    assert torch.equal(keys[0], HALVES[0, 3, :, 1].flatten())
