"""transformers' tensor parallelism: this process's rank, and which part of each tensor and weight it holds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import IN_LAYER, OUTSIDE
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tap import HOST, Arrays, Tap
from bisect_hooks.core.types import Shard, Site, Slab
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.modules.places import INPUT_OF

# The tensors that may be split by channel, each with the one whose linear tells its whole width.
_AS_WIDE_AS = {
    "q": "q",
    "q_norm": "q",
    "q_rope": "q",
    "k": "k",
    "k_norm": "k",
    "k_rope": "k",
    "k_cache": "k",
    "v": "v",
    "v_cache": "v",
    "attn": "attn",
    "gate": "gate",
    "up": "up",
    "act": "act",
}


def rank_count(settings: Settings) -> int:
    launched = int(text) if (text := os.environ.get("WORLD_SIZE", "")).isdecimal() else 1
    # Cluster schedulers set WORLD_SIZE for whatever runs in a job, so only torchrun itself makes it the default.
    ranks = settings.get("tensor_parallel", launched if "TORCHELASTIC_RUN_ID" in os.environ else 1)
    if ranks > 1 and ranks != launched:
        raise Refusal(
            f"tensor_parallel={ranks} needs {ranks} processes, and this launch has {launched}. Record the side "
            f"with `torchrun --nproc-per-node {ranks} -m bisect_cli record ...`, then compare the trace."
        )
    if ranks > 1 and "device" in settings:
        raise Refusal("With tensor_parallel, transformers gives each rank its device. Leave device out.")
    return ranks


def loading_arguments(ranks: int) -> dict[str, Any]:
    config = getattr(transformers, "DistributedConfig", None)
    if config is not None and "tp_size" in getattr(config, "__dataclass_fields__", ()):
        return {"distributed_config": config(tp_size=ranks)}
    return {"tp_plan": "auto"}


def check_sharded(model: Any) -> None:
    if not any(_is_spread(parameter) for parameter in model.parameters()):
        raise Refusal(
            f"transformers {transformers.__version__} made no DTensor of this model's weights, so what each rank "
            "holds cannot be told. Use another release, or record with one process."
        )


def exchange(word: str) -> list[str]:
    words = [""] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(words, word)
    return words


def whole(parameter: Any) -> torch.Tensor:
    """A collective call when the parameter is sharded: every rank must read the same weights in the same order."""
    return parameter.full_tensor() if _is_spread(parameter) else parameter


def slab_of(parameter: Any) -> Slab | None:
    for axis, placement in enumerate(getattr(parameter, "placements", ())):
        mesh = parameter.device_mesh
        if type(placement).__name__ == "Shard" and mesh.size(axis) == mesh.size():
            dim = placement.dim % parameter.ndim
            return Slab(dim, *_chunk(parameter.shape[dim], mesh.get_local_rank(axis), mesh.size()))
    return None


def whole_widths(layout: Layout) -> dict[tuple[int | None, str], int]:
    """A sharded weight keeps its whole shape, and so tells that of the tensors on either side of it."""
    widths = {}
    for point in layout.points:
        matrices = (parameter for parameter in point.module.parameters() if parameter.ndim == 2)
        if point.owns_weight and (weight := next(matrices, None)) is not None:
            for name, share in zip(point.tensors, point.shares):
                widths[point.layer, name] = weight.shape[0] * share // sum(point.shares)
                if name in INPUT_OF:
                    widths[point.layer, INPUT_OF[name]] = weight.shape[1]
    return widths


class RankTap:
    """Tells a tap which channels this rank holds. A tensor for which that cannot be told is left out."""

    replaces = False

    def __init__(self, tap: Tap, widths: Mapping[tuple[int | None, str], int], rank: int, ranks: int) -> None:
        self._tap, self._widths, self._rank, self._ranks = tap, widths, rank, ranks

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> None:
        if site.tensor not in (*IN_LAYER, *OUTSIDE) or _is_spread(values):
            return
        held = values.shape[1]
        width = (
            self._widths.get((site.layer, _AS_WIDE_AS[site.tensor]), 0)
            if site.tensor in _AS_WIDE_AS
            else held
        )
        start, stop = _chunk(width, self._rank, self._ranks)
        if held == width:
            self._tap(site, positions, values, format, arrays)
        elif held == stop - start:
            self._tap(site, positions, values, format, arrays, Shard(self._rank, start, width))


def _is_spread(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose class has moved between releases


def _chunk(size: int, rank: int, ranks: int) -> tuple[int, int]:
    """As `torch.chunk` cuts: the last ranks get less when the size does not divide."""
    step = -(-size // ranks)
    return min(rank * step, size), min((rank + 1) * step, size)
