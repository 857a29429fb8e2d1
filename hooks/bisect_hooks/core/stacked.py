"""A mixture's experts as one weight, without copying them out of their files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Stacked(NDArrayOperatorsMixin):
    """Stands for `np.stack(matrices)`. One expert can be taken for nothing; any other use makes the whole array."""

    def __init__(self, matrices: Sequence[np.ndarray]) -> None:
        self._matrices = matrices
        self.dtype, self.shape = matrices[0].dtype, (len(matrices), *matrices[0].shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._matrices)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._matrices[int(index)] if isinstance(index, int | np.integer) else np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.stack(list(self._matrices)), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        arrays = (np.asarray(each) if isinstance(each, Stacked) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)
