"""Which module of a transformers model makes which of our tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import IN_LAYER, is_within
from bisect_hooks.core.spec import Spec
from bisect_hooks.engines.torch.towers.structure import caller_of, is_bare_container, tower_roots
from bisect_hooks.modules.places import ACTIVATIONS, Place, find_places

_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_OTHER_MODALITIES = ("vision", "visual", "audio", "multi_modal")
_BLOCK_OUTPUTS = {"attention": "attn_out", "mlp": "mlp_out", "moe": "mlp_out"}


@dataclass(frozen=True)
class HookPoint:
    """A module whose output (or input) is one of our tensors, or several side by side."""

    layer: int | None
    tensors: tuple[str, ...]
    path: str
    module: nn.Module
    at: str = "output"  # or "input"; "linear": the product made inside it; "weight": made, but read elsewhere
    shares: tuple[int, ...] = (1,)  # of the channels, for each tensor
    owns_weight: bool = False


@dataclass(frozen=True)
class Member:
    """Any module at all, for an architecture of which every module is watched."""

    layer: int | None
    name: str  # its path within the layer, or its whole path outside the layers
    path: str
    module: nn.Module
    caller: str  # the path of the module whose code makes its inputs
    output: str | None  # the name of its first output; None where a HookPoint has that, or it is not watched
    input: str | None


@dataclass(frozen=True)
class Layer:
    path: str
    module: nn.Module
    attention: HookPoint | None
    experts: tuple[str, nn.Module] | None  # with its path


@dataclass(frozen=True)
class Layout:
    trunk: str  # the path of the text model: embeddings, layers and final norm
    layers: tuple[Layer, ...]
    points: tuple[HookPoint, ...]
    members: tuple[Member, ...]  # none for an architecture that the built-in decoder knows
    position_table: nn.Module | None
    rotates: bool

    @property
    def layer_paths(self) -> list[str]:
        return [layer.path for layer in self.layers]


def is_other_modality(path: str) -> bool:
    return any(word in path for word in _OTHER_MODALITIES)


def is_in_tower(path: str, roots: Sequence[str]) -> bool:
    """Some models keep a tower inside their decoder, where only its name tells it."""
    return is_other_modality(path) or any(is_within(path, root) for root in roots)


def layer_of(path: str, layers: Sequence[str]) -> int | None:
    """The number of the layer that a module lies in. `layers` are their paths."""
    return next((number for number, layer in enumerate(layers) if is_within(path, layer)), None)


def text_modules(model: Any) -> dict[str, nn.Module]:
    """By path. A module that layers share is there once for each of them."""
    modules, towers = model.named_modules(remove_duplicate=False), tower_roots(model)
    return {path: module for path, module in modules if not is_in_tower(path, towers)}


def find_stack(modules: Mapping[str, nn.Module]) -> str:
    """The path of the list of layers: of all lists of modules, the one that holds the most."""
    lists = [path for path, module in modules.items() if isinstance(module, nn.ModuleList) and len(module)]
    if not lists:
        raise Refusal("The model keeps no list of layers to watch. Run it with engine=python and an entry.")
    return max(lists, key=lambda path: sum(1 for _ in modules[path].modules()))


def find_layout(model: Any, spec: Spec, names: Mapping[str, str], every_module: bool) -> Layout:
    modules = text_modules(model)
    stack = find_stack(modules)
    trunk, roots = stack.rpartition(".")[0], [f"{stack}.{number}" for number in range(len(modules[stack]))]
    places = find_places(modules, roots, names, blocks=True)
    points = [
        point for place in places for point in _points(place, modules[place.path], spec, places, every_module)
    ]
    if not any(point.tensors == ("embed",) for point in points):
        points.insert(0, HookPoint(None, ("embed",), roots[0], modules[roots[0]], "input"))

    layers = []
    for number, root in enumerate(roots):
        paths = {place.role: place.path for place in places if place.layer == number}
        attention = next((point for point in points if point.path == paths.get("attention")), None)
        experts = (paths["experts"], modules[paths["experts"]]) if "experts" in paths else None
        layers.append(Layer(root, modules[root], attention, experts))
    tables = [getattr(modules[trunk], name, None) for name in _POSITION_TABLES]
    has_rotary = any(is_rotary(module) or hasattr(module, "rotary_dim") for module in modules.values())
    return Layout(
        trunk,
        tuple(layers),
        tuple(points),
        members=tuple(_members(model, modules, roots, points)) if every_module else (),
        position_table=next((table for table in tables if isinstance(table, nn.Embedding)), None),
        rotates=has_rotary or (not spec.unsupported and any(layer.rope for layer in spec.layers)),
    )


def is_rotary(module: nn.Module) -> bool:
    return "rotary" in type(module).__name__.lower()


def _points(
    place: Place, module: nn.Module, spec: Spec, places: list[Place], every_module: bool
) -> Iterator[HookPoint]:
    point = HookPoint(place.layer, place.tensors, place.path, module, owns_weight=True)
    if place.named:
        yield replace(point, owns_weight=hasattr(module, "weight"))
    elif place.role in _BLOCK_OUTPUTS:
        yield replace(point, tensors=(_BLOCK_OUTPUTS[place.role],), owns_weight=False)
    elif place.role == "qkv":
        yield replace(point, shares=(spec.heads or 1, spec.kv_heads or 1, spec.kv_heads or 1))
    elif place.role == "gate_up":
        yield replace(point, shares=(1, 1))
    elif place.role == "router":
        # A router that is more than a Linear has chosen its experts by the time it returns.
        yield replace(point, at="output" if type(module) is nn.Linear else "linear")
    elif place.input:
        yield HookPoint(place.layer, (place.input,), place.path, module, "input")
        # What flows on is the block's output, which a patch may have changed after the projection.
        in_block = any(p.role in _BLOCK_OUTPUTS and place.path.startswith(f"{p.path}.") for p in places)
        yield replace(point, at="weight" if in_block else "output")
    elif place.role in (*IN_LAYER, "final_norm"):
        yield replace(point, owns_weight=place.role != "out")
    elif every_module or place.layer is None or place.role in ("experts", "rope"):
        return
    elif not (is_rotary(module) or isinstance(module, nn.Dropout | nn.Identity)):
        yield replace(point, owns_weight=False)  # such as a module that a patch added


def _members(
    model: Any, modules: Mapping[str, nn.Module], roots: list[str], points: list[HookPoint]
) -> Iterator[Member]:
    """A name with a colon belongs to what stands before the colon: see `names.shown`."""
    stack, numbers = roots[0].rpartition(".")[0], {root: number for number, root in enumerate(roots)}
    at = {(point.path, point.at): point for point in points}
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    left_out: list[str] = []
    for path, module in modules.items():
        if is_within(stack, path) or path.startswith(tuple(left_out)):
            continue
        # Each expert gets its own few tokens, and a RoPE table is judged where attention uses it.
        if is_rotary(module) or path.endswith(".experts"):
            left_out.append(f"{path}.")
        is_bias_table = isinstance(module, nn.Embedding) and path.endswith("bias")  # by pairs of positions
        if is_rotary(module) or is_bias_table or is_bare_container(module):
            continue
        root = ".".join(path.split(".")[: stack.count(".") + 2])
        layer = numbers.get(root)
        name = path if layer is None else path[len(root) + 1 :] or "layer"
        output: str | None = f"{name}:output" if name in IN_LAYER else name
        if (path, "output") in at or module is head:
            output = None
        elif (path, "weight") in at:
            output = f"{at[path, 'weight'].tensors[0]}:projection"
        elif module is table:
            output = "embed:tokens"
        elif (
            name.rpartition(".")[2] in ACTIVATIONS
            and "." in name
            and (path.rpartition(".")[0], "output") in at
        ):
            output = "act:function"
        input = None if (path, "input") in at or module is head else f"{name}:input"
        yield Member(layer, name, path, module, caller_of(path, modules), output, input)
