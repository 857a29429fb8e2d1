"""Which module makes which of our tensors, worked out from a model's structure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import rename
from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder.modules import FINAL_NORMS, INPUT_OF, ROLES

_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_ACTIVATIONS = ("act", "act_fn", "activation_fn")
_OTHER_MODALITIES = ("vision", "visual", "audio", "multi_modal")


@dataclass(frozen=True)
class Point:
    """A module whose output (or input) is one tensor, or several side by side."""

    layer: int | None
    tensors: tuple[str, ...]
    path: str
    module: nn.Module
    at: str = "output"  # or "input"; "linear": the product made inside it; "weight": made, but read elsewhere
    shares: tuple[int, ...] = (1,)  # of the channels, for each tensor
    owns_weight: bool = False


@dataclass(frozen=True)
class Layer:
    path: str
    module: nn.Module
    attention: Point | None
    experts: tuple[str, nn.Module] | None  # with its path


@dataclass(frozen=True)
class Layout:
    trunk: str  # the path of the text model: embeddings, layers and final norm
    layers: tuple[Layer, ...]
    points: tuple[Point, ...]
    position_table: nn.Module | None
    rotates: bool


def is_other_modality(path: str) -> bool:
    return any(word in path for word in _OTHER_MODALITIES)


def find_layout(model: Any, spec: Spec, names: Mapping[str, str]) -> Layout:
    modules = {path: module for path, module in model.named_modules() if not is_other_modality(path)}
    stack = _find_stack(modules, len(spec.layers))
    trunk = stack.rpartition(".")[0]
    layers, points = [], [Point(None, ("embed",), f"{stack}.0", modules[stack][0], "input")]
    for number, module in enumerate(modules[stack]):
        reader = _LayerReader(number, f"{stack}.{number}", module, spec)
        layers.append(reader.layer)
        points += reader.points
    beside = {name: (path, child) for name, path, child in _children(trunk, modules[trunk])}
    points += [Point(None, ("final_norm",), *beside[n], owns_weight=True) for n in FINAL_NORMS if n in beside]
    tables = [beside[name][1] for name in _POSITION_TABLES if name in beside]
    return Layout(
        trunk,
        tuple(layers),
        tuple(_renamed(points, modules, names)),
        next((table for table in tables if isinstance(table, nn.Embedding)), None),
        any(_is_rotary(module) or hasattr(module, "rotary_dim") for module in modules.values())
        or (not spec.unsupported and any(layer.rope for layer in spec.layers)),
    )


def _find_stack(modules: Mapping[str, nn.Module], count: int) -> str:
    lists = [path for path, module in modules.items() if isinstance(module, nn.ModuleList) and len(module)]
    if not lists:
        raise Refusal("The model keeps no list of layers to watch. Run it with engine=python and an entry.")
    return min(lists, key=lambda path: (len(modules[path]) != count, path.count(".")))


def _children(path: str, module: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    return ((name, f"{path}.{name}".lstrip("."), child) for name, child in module.named_children())


def _is_rotary(module: nn.Module) -> bool:
    return "rotary" in type(module).__name__.lower()


def _renamed(points: list[Point], modules: Mapping[str, nn.Module], names: Mapping[str, str]) -> list[Point]:
    """The user's table wins: it takes both the module and the name from whatever had them."""
    for path, module in modules.items() if names else ():
        if ours := rename(names, path):
            named = Point(ours[0], (ours[1],), path, module, owns_weight=hasattr(module, "weight"))
            points = [
                point
                for point in points
                if (point.layer, point.tensors) != (named.layer, named.tensors)
                and (point.module is not module or point.at == "input")
            ] + [named]
    return points


class _LayerReader:
    """Walks one layer. It looks through modules that it does not know, such as a patch's wrappers."""

    def __init__(self, number: int, path: str, module: nn.Module, spec: Spec) -> None:
        self._number, self._path, self._spec = number, path, spec
        self._blocks: dict[str, Point] = {}
        self._experts: tuple[str, nn.Module] | None = None
        self.points: list[Point] = []
        self._walk(path, module, "layer")
        self.points += [*self._blocks.values(), Point(number, ("out",), path, module)]
        self.layer = Layer(path, module, self._blocks.get("attention"), self._experts)

    def _walk(self, parent_path: str, parent: nn.Module, block: str) -> None:
        table = dict(ROLES[block])
        if hasattr(parent, "pre_feedforward_layernorm") or hasattr(parent, "post_feedforward_layernorm"):
            # The MLP's norms have names of their own here, so this one is on the attention's output.
            table["post_attention_layernorm"] = "post_attn_norm"
        if block == "mlp" and hasattr(parent, "experts"):
            self._add_experts(parent_path, parent)
            return
        for name, path, module in _children(parent_path, parent):
            role = table.get(name)
            if role in ("attention", "mlp") and role not in self._blocks:
                made = "attn_out" if role == "attention" else "mlp_out"
                self._blocks[role] = Point(self._number, (made,), path, module)
                self._walk(path, module, role)
            elif role is not None and role not in ROLES:
                self._add(role, path, module, block)
            elif next(module.children(), None) is not None:
                self._walk(path, module, block)
            elif not (
                name in _ACTIVATIONS or _is_rotary(module) or isinstance(module, nn.Dropout | nn.Identity)
            ):
                self.points.append(Point(self._number, (path[len(self._path) + 1 :],), path, module))

    def _add(self, role: str, path: str, module: nn.Module, block: str) -> None:
        point = Point(self._number, (role,), path, module, owns_weight=True)
        if role == "qkv":
            shares = (self._spec.heads, self._spec.kv_heads, self._spec.kv_heads)
            point = replace(point, tensors=("q", "k", "v"), shares=shares)
        elif role == "gate_up":
            point = replace(point, tensors=("gate", "up"), shares=(1, 1))
        elif role in INPUT_OF:
            self.points.append(Point(self._number, (INPUT_OF[role],), path, module, "input"))
            # What flows on is the block's output, which a patch may have changed after the projection.
            point = point if block == "layer" else replace(point, at="weight")
        self.points.append(point)

    def _add_experts(self, parent_path: str, parent: nn.Module) -> None:
        self._experts = f"{parent_path}.experts", parent.experts
        for name, path, module in _children(parent_path, parent):
            if name in ("gate", "router"):
                # A router that is more than a Linear has chosen its experts by the time it returns.
                at = "output" if type(module) is nn.Linear else "linear"
                self.points.append(Point(self._number, ("router",), path, module, at, owns_weight=True))
