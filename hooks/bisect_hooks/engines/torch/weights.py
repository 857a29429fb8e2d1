"""A model's weights as loaded, under our names and in our layout: views, wherever the layout allows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from bisect_hooks.core.names import LINEARS
from bisect_hooks.core.types import Weight
from bisect_hooks.engines.torch.arrays import PLAIN_FLOATS, format_of, to_host
from bisect_hooks.engines.torch.layout import HookPoint, Layout, is_in_tower, is_other_modality
from bisect_hooks.engines.torch.ranks import slab_of, whole
from bisect_hooks.engines.torch.towers.structure import tower_roots

_EXPERT_PARTS = {"gate": ("w1", "gate_proj"), "up": ("w3", "up_proj"), "mlp_out": ("w2", "down_proj")}


class FoundWeight(NamedTuple):
    name: str  # ours
    values: torch.Tensor  # in our layout
    path: str  # the model's own name
    parameters: list[torch.Tensor]  # that the values came from: several where experts were stacked


def find_weights(model: Any, layout: Layout, layer: int | None) -> list[FoundWeight]:
    found = [each for point in layout.points if point.layer == layer for each in _of_point(point)]
    if layer is None:
        found += _embeddings(model, layout)
        stacked = tuple(f"{each.path}." for each in layout.layers)
        towers = tower_roots(model)
        outside = [(path, p) for path, p in model.named_parameters() if not path.startswith(stacked)]
        rest = [(path, path, p) for path, p in outside if not is_in_tower(path, towers)]
    else:
        block = layout.layers[layer]
        found += _experts(*block.experts) if block.experts else ()
        rest = [(name, f"{block.path}.{name}", p) for name, p in block.module.named_parameters()]
    named = {id(parameter) for weight in found for parameter in weight.parameters}
    found += [
        FoundWeight(name, whole(parameter), path, [parameter])
        for name, path, parameter in rest
        if id(parameter) not in named and not is_other_modality(path)
    ]
    return found


def read_weights(model: Any, layout: Layout, layer: int | None, autocast: str | None) -> dict[str, Weight]:
    return {
        name: Weight(
            weight_on_host(values),
            format_of(values.dtype),
            path,
            autocast if name in LINEARS else None,
            slab_of(parameters[0]) if parameters[0].shape == values.shape else None,
        )
        for name, values, path, parameters in find_weights(model, layout, layer)
        if values.dtype in PLAIN_FLOATS and not values.is_meta
    }


def weight_on_host(values: torch.Tensor) -> Any:
    """The reference's weights are still in their files, and know how to show themselves."""
    values = values.detach()
    return values.on_host() if hasattr(values, "on_host") else to_host(values)


def _holder(path: str, module: Any) -> tuple[str, Any]:
    """The module with the weight: this one, or the first inside a patch's wrapper."""
    for inner_path, inner in module.named_modules(prefix=path):
        if isinstance(getattr(inner, "weight", None), torch.Tensor):
            return inner_path, inner
    return path, None


def _of_point(point: HookPoint) -> Iterator[FoundWeight]:
    if not point.owns_weight:
        return
    path, module = _holder(point.path, point.module)
    for kind, suffix in (("weight", ""), ("bias", ".bias")):
        parameter = getattr(module, kind, None)
        if not isinstance(parameter, torch.Tensor):
            continue
        values = whole(parameter)
        values = values.T if kind == "weight" and type(module).__name__ == "Conv1D" else values
        unit, left = divmod(len(values), sum(point.shares))
        parts = () if left else values.split([unit * share for share in point.shares])
        for name, part in zip(point.tensors, parts):
            yield FoundWeight(name + suffix, part, f"{path}.{kind}", [parameter])


def _embeddings(model: Any, layout: Layout) -> Iterator[FoundWeight]:
    paths = {module: path for path, module in model.named_modules()}
    for name, module in (
        ("embed", model.get_input_embeddings()),
        ("embed.positions", layout.position_table),
        ("logits", model.get_output_embeddings()),
    ):
        if module in paths:
            yield from _of_point(HookPoint(None, (name,), paths[module], module, owns_weight=True))


def _experts(path: str, experts: Any) -> Iterator[FoundWeight]:
    if isinstance(experts, torch.nn.ModuleList):
        for name, spellings in _EXPERT_PARTS.items():
            for own in spellings:
                parameters: list[Any] = [
                    getattr(getattr(each, own, None), "weight", None) for each in experts
                ]
                if all(parameter is not None for parameter in parameters):
                    stacked = torch.stack([whole(parameter) for parameter in parameters])
                    yield FoundWeight(name, stacked, f"{path}.*.{own}.weight", parameters)
        return
    fused, down = getattr(experts, "gate_up_proj", None), getattr(experts, "down_proj", None)
    if not isinstance(fused, torch.Tensor) or not isinstance(down, torch.Tensor) or down.ndim != 3:
        return
    count, hidden, width = down.shape
    if fused.shape == (count, 2 * width, hidden):  # some models store them [expert, in, out] instead
        both = whole(fused)
        yield FoundWeight("gate", both[:, :width], f"{path}.gate_up_proj", [fused])
        yield FoundWeight("up", both[:, width:], f"{path}.gate_up_proj", [fused])
        yield FoundWeight("mlp_out", whole(down), f"{path}.down_proj", [down])
