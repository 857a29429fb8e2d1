import numpy as np
import pytest

from bisect_hooks.core import kept_logits
from bisect_hooks.core.distance import norms
from bisect_hooks.core.row_blocks import BLOCK_ROWS, in_blocks, take_rows

VALUES = np.random.default_rng(0).normal(size=(2 * BLOCK_ROWS + 5, 7)).astype(np.float32)
SCATTERED = np.random.default_rng(1).integers(-1, len(VALUES), BLOCK_ROWS + 3)


@pytest.mark.parametrize("index", [0, -1, slice(3, None, 9), SCATTERED, VALUES[:, 0] > 0, (slice(None), 2)])
def test_rows_in_blocks_read_as_the_array_does(index):
    np.testing.assert_array_equal(in_blocks(len(VALUES), VALUES.__getitem__)[index], VALUES[index])


def test_chosen_rows_are_measured_without_being_joined(monkeypatch):
    rows = take_rows(in_blocks(len(VALUES), VALUES.__getitem__), SCATTERED)
    monkeypatch.delattr(type(rows), "whole")
    np.testing.assert_array_equal(norms(rows), norms(VALUES[SCATTERED]))


def test_logits_that_wait_on_disk_come_back_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_logits, "IN_MEMORY_BYTES", 100)
    kept = kept_logits.KeptLogits(tmp_path)
    for step, row in enumerate(VALUES):
        kept.put((0, 0, step), row)
        np.testing.assert_array_equal(kept.get((0, 0, step // 2)), VALUES[step // 2])
    kept.clear()
    assert kept.get((0, 0, 0)) is None
    assert not list(tmp_path.iterdir())
