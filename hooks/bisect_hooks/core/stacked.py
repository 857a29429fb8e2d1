"""A mixture's experts as one weight, without copying them out of their files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bisect_hooks.core.lazy_array import LazyArray


class Stacked(LazyArray):
    """Stands for `np.stack(matrices)`. One expert can be taken for nothing."""

    def __init__(self, matrices: Sequence[np.ndarray]) -> None:
        super().__init__((len(matrices), *matrices[0].shape), matrices[0].dtype)
        self._matrices = matrices

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._matrices[int(index)] if isinstance(index, int | np.integer) else np.asarray(self)[index]

    def whole(self) -> np.ndarray:
        return np.stack(list(self._matrices))
