"""One rank's model: its modules by role, and which channels of each tensor it holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import BY_HEAD
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Origin, Shard
from bisect_hooks.modules.places import Place, find_places, origins


class Structure:
    def __init__(self, model: Any, spec: Spec, names: Mapping[str, str]) -> None:
        self.spec = spec
        self.rank, self.ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        self.modules = dict(model.named_modules(remove_duplicate=False))  # layers share their RoPE
        # By layer, the module that is handed q, k and v, and owns the cache.
        self.attention: dict[int, Any] = {}
        layers = self._layers()
        for number, root in enumerate(layers):
            for module in self.modules[root].modules():
                if type(module).__name__ == "Attention" and hasattr(module, "kv_cache"):
                    self.attention[number] = module
        self.places = find_places(self.modules, layers, names)

    def origins(self) -> dict[str, Origin]:
        return origins(self.places, {path: _source(module) for path, module in self.modules.items()})

    def split(self, place: Place, values: torch.Tensor, axis: int) -> list[torch.Tensor]:
        """The part of `values` for each of the module's tensors; none if they cannot be told apart."""
        if len(place.tensors) == 1:
            return [values]
        sizes = getattr(self.modules[place.path], "output_partition_sizes", ())
        fits = len(sizes) == len(place.tensors) and sum(sizes) == values.shape[axis]
        return list(values.split(sizes, axis)) if fits else []

    def shard(self, tensor: str, held: int) -> Shard | None:
        """For a tensor of which this rank has `held` channels. None if that is all of it."""
        if tensor in BY_HEAD:
            heads = self.spec.kv_heads if tensor[0] in "kv" else self.spec.heads
            pieces = min(heads, self.ranks)  # with more ranks than heads, neighbours hold the same one
        else:
            pieces = self.ranks if tensor in ("gate", "up", "act") else 1
        return (
            Shard(self.rank, self.rank * pieces // self.ranks * held, pieces * held) if pieces > 1 else None
        )

    def _layers(self) -> list[str]:
        lists = [
            path
            for path, module in self.modules.items()
            if isinstance(module, torch.nn.ModuleList) and len(module) == len(self.spec.layers)
            if any(hasattr(inner, "kv_cache") for inner in module.modules())
        ]
        if not lists:
            raise Refusal(
                "vLLM's model has no list of as many layers as its config, so it cannot be watched."
            )
        return [f"{lists[0]}.{number}" for number in range(len(self.spec.layers))]


def _source(module: Any) -> str | None:
    """vLLM's shared layers say nothing of a model."""
    code = getattr(type(module).forward, "__code__", None)
    if code is None or type(module).__module__.startswith(("torch.", "vllm.model_executor.layers.")):
        return None
    return f"{code.co_filename}:{code.co_firstlineno}"
