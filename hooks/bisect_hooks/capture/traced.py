"""Taps on JAX tracers. A callback carries all that places its value, so callbacks may come in any order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bisect_hooks.capture import pieces
from bisect_hooks.capture.pieces import Catch, Piece, Point
from bisect_hooks.core.arithmetic import JAX_DEFAULT_MATMUL, approximation_on

_IN_CACHE_KEY = jax.make_user_context(None) if hasattr(jax, "make_user_context") else None


@contextlib.contextmanager
def compiled_with_taps(hooks: object) -> Iterator[None]:
    """What was jitted before has no callbacks and must be traced anew; what is jitted here must not run later."""
    with contextlib.ExitStack() as stack:
        if _IN_CACHE_KEY is None:
            jax.clear_caches()
            stack.callback(jax.clear_caches)
        else:
            stack.enter_context(_IN_CACHE_KEY(("taps", hooks)))
        stack.callback(jax.effects_barrier)
        yield


def note_device(catch: Catch) -> None:
    catch.device = jax.default_backend()
    catch.arithmetic["approximation"] = approximation_on(jax.devices()[0].device_kind)
    if jax.config.jax_default_matmul_precision not in ("highest", "float32"):
        catch.arithmetic["matmul"] = JAX_DEFAULT_MATMUL.get(catch.device, "float32")


def stage(point: Point, x: Any, layer: Any, positions: Any, sharded: Sequence[Any]) -> None:
    axes = [*sharded, *[None] * (x.ndim - len(sharded))] if sharded else []
    blocks = [(jax.lax.axis_index(axis), jax.lax.psum(1, axis)) if axis else (0, 1) for axis in axes]
    places = None if positions is None else jnp.asarray(positions)
    _emit(point, jax.lax.stop_gradient(x), places, (layer, blocks))


def _emit(point: Point, x: Any, positions: Any, indices: Any) -> None:
    """Under `vmap`, JAX would call back once for each element, and not say which. So the axis is put back."""

    @jax.custom_batching.custom_vmap
    def emit(*values: Any) -> tuple[()]:
        jax.debug.callback(functools.partial(_receive, point), *values)
        return ()

    @emit.def_vmap
    def mapped(size: int, batched: Any, *values: Any) -> tuple[tuple[()], tuple[()]]:
        if any(jax.tree.leaves(batched[2])):  # over layers or shards
            for index in range(size):
                _emit(point, *jax.tree.map(functools.partial(_element, index), list(values), list(batched)))
        else:
            _emit(point, values[0] if batched[0] else jnp.stack([values[0]] * size), *values[1:])
        return (), ()

    emit(x, positions, indices)


def _element(index: int, value: Any, batched: bool) -> Any:
    return value[index] if batched else value


def _receive(point: Point, x: Any, positions: Any, indices: Any) -> None:
    if (catch := pieces.current) is not None:
        note_device(catch)
        layer = None if indices[0] is None else int(indices[0])
        places = None if positions is None else pieces.whole_numbers(positions)
        blocks = tuple((int(block), int(count)) for block, count in indices[1])
        catch.pieces.append(Piece(point, layer, pieces.to_host(x), places, blocks))
