"""The GPU backends' layouts are built here from their descriptions: no GPU has filled them."""

import numpy as np
import pytest
import torch

from bisect_hooks.engines.batched.paged import Pages

BLOCKS, POSITIONS = np.array([3, 1]), np.arange(20)
KEYS, VALUES = torch.randn(2, 4, 16, 2, 8, generator=torch.Generator().manual_seed(0))  # block, slot, head
WRITTEN = tuple(half[BLOCKS].reshape(32, -1)[:20] for half in (KEYS, VALUES))


@pytest.mark.parametrize(
    "cache",
    [
        torch.stack([KEYS, VALUES]),
        torch.stack([KEYS, VALUES], 1),
        torch.stack([KEYS, VALUES]).transpose(2, 3),
        torch.cat([KEYS, VALUES], -1).transpose(1, 2),
        torch.stack([KEYS.permute(0, 2, 3, 1).flatten(2), VALUES.transpose(1, 2).flatten(2)], 2).view(
            4, 2, 16, 16
        ),
    ],
)
def test_the_layout_that_is_found_reads_other_positions_too(cache):
    pages = Pages(cache, BLOCKS, 16)
    keys, values = pages.read(pages.find_layout(POSITIONS, WRITTEN), np.array([31]))
    assert torch.equal(keys[0], KEYS[1, 15].flatten()) and torch.equal(values[0], VALUES[1, 15].flatten())


@pytest.mark.parametrize(
    "cache", [torch.stack([VALUES, KEYS]), torch.stack([KEYS, VALUES]).to(torch.uint8), torch.zeros(0)]
)
def test_a_layout_that_is_not_known_is_not_guessed(cache):
    assert Pages(cache, BLOCKS, 16).find_layout(POSITIONS, WRITTEN) is None
