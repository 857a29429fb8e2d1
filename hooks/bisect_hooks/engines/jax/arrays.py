"""Chooses rows and makes sketches on the device, so that only those reach the host."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bisect_hooks.core.tap import HOST, Arrays


@dataclass(frozen=True)
class Unpadded:
    """`batch[index, :length]`, not yet cut out: JAX would copy it."""

    batch: Any  # [sequence, row, channel]
    index: int
    length: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.batch.shape[2]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joined:
    """Small tensors side by side. A jitted function's result costs far more to make and fetch than one row does."""

    arrays: dict[str, Any]  # by type: [sequence, row, channel]
    # Of each tensor: its name, its type, its first channel, and one past its last.
    places: tuple[tuple[str, str, int, int], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tensors: dict[str, Any]) -> Joined:
        by_type: dict[str, list[Any]] = {}
        places = []
        for name, tensor in tensors.items():
            earlier = by_type.setdefault(tensor.dtype.name, [])
            start = sum(other.shape[-1] for other in earlier)
            places.append((name, tensor.dtype.name, start, start + tensor.shape[-1]))
            earlier.append(tensor)
        return cls({kind: jnp.concatenate(parts, axis=-1) for kind, parts in by_type.items()}, tuple(places))

    def on_host(self) -> dict[str, np.ndarray]:
        host = {kind: HOST.take(array, None) for kind, array in self.arrays.items()}
        return {name: host[kind][..., start:stop] for name, kind, start, stop in self.places}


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
