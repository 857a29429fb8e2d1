import numpy as np
import pytest

from bisect_cli.judge.cache import check_cache, check_inherited
from bisect_hooks.core.history import History
from bisect_hooks.core.types import Rows, Site

KEYS = np.random.default_rng(0).standard_normal((6, 8), np.float32)


@pytest.mark.parametrize(
    ("held", "failing"),
    [([0, 1, 2, 3, 4, 5], []), ([2, 3, 4, 5], []), ([0, 1, 3, 4, 5], [2]), ([0, 1, 2, 3, 4], [5])],
    ids=["whole", "oldest evicted", "a hole", "newest lost"],
)
def test_only_the_oldest_positions_may_be_missing(held, failing):
    written = Rows(Site(0, 0, 0, 0, "k_rope"), np.arange(6), KEYS)
    cached = Rows(Site(0, 0, 0, 0, "k_cache"), np.zeros(0, int), KEYS[:0], held=np.array(held))
    rows = check_cache(0, "k_cache", History(7, [written], [cached]))
    assert rows.positions[rows.failing].tolist() == failing


@pytest.mark.parametrize(("factor", "failing"), [(1.0, []), (1.01, [2])])
def test_entries_that_prefix_caching_skipped_are_held_to_the_other_side(factor, failing):
    site, kept = Site(0, 0, 0, 0, "k_rope"), KEYS[:4].copy()
    kept[2] *= factor
    own = History(7, [Rows(site, np.arange(4, 6), KEYS[4:])], [Rows(site, np.arange(4), kept)])
    rows = check_inherited(0, "k_cache", own, History(7, [Rows(site, np.arange(6), KEYS)]))
    assert rows.positions.tolist() == [0, 1, 2, 3] and rows.positions[rows.failing].tolist() == failing
