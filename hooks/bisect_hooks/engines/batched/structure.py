"""One rank's model: its modules by role, and which channels of each tensor it holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import BY_HEAD, CACHES, IN_LAYER, STATES, label
from bisect_hooks.core.source import place_of
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Operation, Origin, Shard
from bisect_hooks.engines.batched.lora import is_wrapper
from bisect_hooks.engines.batched.runner import Runner
from bisect_hooks.engines.torch.layout import is_other_modality, is_rotary
from bisect_hooks.modules.places import Place, find_places, origins


class Structure:
    def __init__(self, runner: Runner, spec: Spec, names: Mapping[str, str]) -> None:
        self.spec, self.rank, self.ranks, self._package = spec, runner.rank, runner.ranks, runner.package
        modules = runner.model.named_modules(remove_duplicate=False)  # layers share their RoPE
        # With LoRA, what is called wraps the module that has the weight.
        self.called = {path: module for path, module in modules if "base_layer" not in path.split(".")}
        self.modules = {path: m.base_layer if is_wrapper(m) else m for path, m in self.called.items()}
        self._paths = {module: path for path, module in reversed(self.modules.items())}
        self._packed: dict[str, list[str]] = {}
        for module in self.modules.values():
            self._packed |= getattr(module, "packed_modules_mapping", None) or {}
        self._roots = self._layers()
        # By layer: the module that is handed q, k and v, and the one that carries a state.
        self.attention = self._by_layer(runner.is_attention)
        self.mixers = self._by_layer(runner.has_state) if self.ranks == 1 else {}
        self.places = find_places(self.modules, self._roots, names)
        # Where the reference judges, our names may be missing, and modules are paired with its own by their weights.
        self.by_weights = bool(spec.unsupported) and self.ranks == 1
        if self.by_weights:
            self.places += self._other_places()
        self._rotates = any(map(is_rotary, self.modules.values()))

    def origins(self) -> dict[str, Origin]:
        sources = {path: self._source(module) for path, module in self.modules.items()}
        found = origins(self.places, sources)
        for place in self.places:
            origin = found[label(place.layer, place.tensors[0])]
            found |= {label(place.layer, name): origin for name in self._names(place)}
        for layer, attention in self.attention.items():
            holder = self._paths[attention].rpartition(".")[0]
            for name in (*CACHES, *(name for names in self.operand_names(layer) for name in names)):
                found.setdefault(label(layer, name), Origin(f"{holder} ({name})", sources[holder]))
        for layer, mixer in self.mixers.items():
            found |= {label(layer, name): Origin(f"{self._paths[mixer]} ({name})") for name in STATES}
        return found

    def operations(self) -> Iterator[Operation]:
        for place in self.places if self.by_weights else ():
            module, paths, names = self.modules[place.path], self._part_paths(place), self._names(place)
            if place.named or place.role == "experts" or len(paths) != len(names):
                continue
            if place.layer is None and place.role != place.path:  # the embeddings and the head have our names
                continue
            if isinstance(getattr(module, "weight", None), torch.Tensor) or hasattr(module, "input_size"):
                has_bias = isinstance(getattr(module, "bias", None), torch.Tensor)
                for path, name in zip(paths, names):
                    weights = (name, f"{name}.bias") if has_bias else (name,)
                    yield Operation(place.layer, path, name, self.input_of(place), weights)

    def operand_names(self, layer: int) -> tuple[tuple[str, ...], ...]:
        """Our names for the q, the k and the v that attention is handed."""
        rotates = self._rotates if self.spec.unsupported else self.spec.layers[layer].rope
        if not self.by_weights:
            return (("q_rope",), ("k_rope",), ()) if rotates else ((), (), ())
        if rotates:
            return ("q_rope",), ("k_rope", "k_cache:input"), ("v_cache:input",)
        return ("attn:query",), ("k_cache:input",), ("v_cache:input",)

    def input_of(self, place: Place) -> str | None:
        """The name of a module's input, where no other module has put it out."""
        is_projection_back = hasattr(self.modules[place.path], "input_is_parallel")
        if self.by_weights and is_projection_back and place.role not in IN_LAYER:
            return f"{place.role}:input"
        return place.input

    def split(self, place: Place, values: torch.Tensor, axis: int) -> dict[str, torch.Tensor]:
        """The part of `values` for each of the module's tensors; none if they cannot be told apart."""
        names = self._names(place)
        if len(names) == 1:
            return {names[0]: values}
        sizes = getattr(self.modules[place.path], "output_partition_sizes", ())
        fits = len(sizes) == len(names) and sum(sizes) == values.shape[axis]
        return dict(zip(names, values.split(sizes, axis))) if fits else {}

    def shard(self, tensor: str, held: int) -> Shard | None:
        """For a tensor of which this rank has `held` channels. None if that is all of it."""
        if tensor in BY_HEAD:
            heads = self.spec.kv_heads if tensor[0] in "kv" else self.spec.heads
            pieces = min(heads, self.ranks)  # with more ranks than heads, neighbours hold the same one
        else:
            pieces = self.ranks if tensor in ("gate", "up", "act") else 1
        if pieces <= 1:
            return None
        own_piece = self.rank * pieces // self.ranks
        return Shard(self.rank, own_piece * held, pieces * held)

    def _names(self, place: Place) -> tuple[str, ...]:
        """Of a module's outputs, side by side: ours, or else the checkpoint's paths of what it has fused."""
        paths = self._part_paths(place)
        return paths if len(paths) > 1 and place.path.endswith(f".{place.role}") else place.tensors

    def _part_paths(self, place: Place) -> tuple[str, ...]:
        """Within the layer."""
        path = place.path if place.layer is None else place.path.removeprefix(f"{self._roots[place.layer]}.")
        holder, dot, name = path.rpartition(".")
        return tuple(holder + dot + part for part in self._packed.get(name, [name]))

    def _other_places(self) -> list[Place]:
        """Modules with a weight beside the layers that have no name of ours, such as a last norm."""
        trunk, placed = self._roots[0].rsplit(".", 2)[0], {place.path for place in self.places}
        return [
            Place(None, f"{trunk}.{name}", f"{trunk}.{name}")
            for name, module in self.modules.get(trunk, torch.nn.Module()).named_children()
            if f"{trunk}.{name}" not in placed and getattr(getattr(module, "weight", None), "ndim", 0) == 1
        ]

    def _by_layer(self, is_wanted: Callable[[Any], bool]) -> dict[int, Any]:
        """A layer with several, as latent attention may have, is left out."""
        found = [list(filter(is_wanted, self.modules[root].modules())) for root in self._roots]
        return {layer: modules[0] for layer, modules in enumerate(found) if len(modules) == 1}

    def _layers(self) -> list[str]:
        lists = [
            path
            for path, module in self.modules.items()
            if isinstance(module, torch.nn.ModuleList) and len(module) == len(self.spec.layers)
            if not is_other_modality(path)
        ]
        if not lists:
            raise Refusal("The model has no list of as many layers as its config, so it cannot be watched.")
        stack = max(lists, key=lambda path: sum(1 for _ in self.modules[path].modules()))
        return [f"{stack}.{number}" for number in range(len(self.spec.layers))]

    def _source(self, module: Any) -> str | None:
        """The library's shared layers say nothing of a model."""
        home = type(module).__module__
        shared = home.startswith("torch.") or (home.startswith(f"{self._package}.") and ".layers." in home)
        return None if shared else place_of(type(module).forward)
