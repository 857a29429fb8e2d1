"""A side of several processes under `jax.distributed`: joining them, and reading arrays that span them."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from bisect_hooks.core.errors import Refusal, first_line, if_it_crashes
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.types import Shard, Slab

_LOOPBACK = ("127.0.0.1:", "localhost:", "[::1]:")


def join(settings: Settings) -> None:
    """Must come before JAX first looks for devices. Waits for every process."""
    # A job's variables reach everything in it, so they count only for a side that asks for several devices.
    inherited = os.environ.get("JAX_COORDINATOR_ADDRESS") if settings.get("tensor_parallel", 1) > 1 else None
    address = settings.get("coordinator", inherited)
    if not address:
        if "processes" in settings or "rank" in settings:
            raise Refusal("processes and rank need a coordinator. Add -s coordinator=HOST:PORT.")
        return
    if address != "auto" and not address.rpartition(":")[2].isdecimal():
        raise Refusal(f"The coordinator is HOST:PORT or auto, not {address}.")
    count = _number(settings, "processes", "JAX_NUM_PROCESSES", "WORLD_SIZE")
    rank = _number(settings, "rank", "JAX_PROCESS_ID", "RANK")
    if count is not None and rank is not None and rank >= count:
        raise Refusal(f"rank={rank} is not one of {count} processes. Ranks count from 0.")
    if_it_crashes(
        "Check that every process was started, and that each can reach the coordinator's free port."
    )
    try:
        jax.distributed.initialize(
            None if address == "auto" else address,
            count,
            rank,
            cluster_detection_method=None if address == "auto" or None in (count, rank) else "deactivate",
            # JAX would listen on every interface, even for processes that are all on this host.
            coordinator_bind_address=address if address.startswith(_LOOPBACK) else None,
        )
    except (ValueError, RuntimeError) as error:
        raise Refusal(
            f"jax.distributed cannot start: {first_line(error)}. Check coordinator, processes and rank."
        ) from None
    if_it_crashes(None)


def exchange(word: str) -> list[str]:
    rows = multihost_utils.process_allgather(np.frombuffer(word.encode(), np.uint8))
    return [row.tobytes().decode() for row in rows]


def whole(x: Any) -> np.ndarray:
    """On the host. A collective call when `x` is split between processes: each must make it."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = _replicate(x.sharding.mesh)(x)
    return np.asarray(x)


def held(x: Any, gather: bool = False) -> Iterator[tuple[np.ndarray, Shard | None]]:
    """This process's channels of `x` [batch, row, channel]. Any other kind of split is gathered."""
    local = not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
    if gather or local or x.sharding.shard_shape(x.shape)[:2] != x.shape[:2]:
        yield whole(x), None
        return
    for start, data in {shard.index[2].start or 0: shard.data for shard in x.addressable_shards}.items():
        yield np.asarray(data), Shard(jax.process_index(), start, x.shape[2])


def slab_of(weight: Any) -> Slab | None:
    if weight.is_fully_addressable:
        return None
    for axis, size in enumerate(weight.shape):
        bounds = [shard.index[axis].indices(size) for shard in weight.addressable_shards]
        start, stop = min(bound[0] for bound in bounds), max(bound[1] for bound in bounds)
        if stop - start < size:
            return Slab(axis, start, stop)
    return None


@functools.cache
def _replicate(mesh: Any) -> Any:
    return jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))


def _number(settings: Settings, key: str, *variables: str) -> int | None:
    given = (os.environ.get(name, "") for name in variables)
    return settings.get(key, next((int(text) for text in given if text.isdecimal()), None))
