import numpy as np
import pytest

from bisect_cli.judge.cache import check_cache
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
