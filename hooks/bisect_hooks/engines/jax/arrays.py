"""Chooses rows and makes sketches on the device, so that only those reach the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bisect_hooks.core.tap import Arrays


@dataclass(frozen=True)
class Unpadded:
    """`batch[index, :length]`, not yet cut out: JAX would copy it."""

    batch: Any  # [sequence, row, channel]
    index: int
    length: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.batch.shape[2]


@jax.jit
def _gather(batch: Any, index: Any, rows: Any) -> Any:
    return batch[index, rows]


@jax.jit
def _project(batch: Any, index: Any, matrix: Any) -> Any:
    return batch[index].astype(jnp.float32) @ matrix


class JaxArrays(Arrays):
    def take(self, values: Unpadded, rows: np.ndarray | None) -> np.ndarray:
        if rows is None or jax.default_backend() == "cpu":  # where the host's view is free
            return super().take(np.asarray(values.batch)[values.index, : values.length], rows)
        return super().take(_gather(values.batch, values.index, rows), None)

    def project(self, values: Unpadded, matrix: np.ndarray) -> np.ndarray:
        return np.asarray(_project(values.batch, values.index, matrix))[: values.length]


JAX = JaxArrays()
