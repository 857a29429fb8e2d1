"""What a GGUF's tensors are called in transformers, by the `gguf` package's own tables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import gguf

from bisect_hooks.core.names import IN_LAYER
from bisect_hooks.modules.places import ROLES, find_places

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(?:\.(weight|bias))?")
_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


@dataclass(frozen=True)
class Name:
    """`blk.3.attn_q.bias` is in layer 3, and has the stem `attn_q`."""

    layer: int | None
    stem: str
    bias: bool
    spellings: tuple[str, ...]  # the paths that checkpoints have for its module, within the layer
    role: str | None  # the tensor that it makes, where we have a name for that


def name_tensors(architecture: str, tensors: Collection[str]) -> dict[str, Name]:
    """RoPE's tables are left out: they are no weights, and belong to the Spec."""
    spellings = _spellings(architecture)
    post_norms = any(".post_ffw_norm." in tensor for tensor in tensors)
    names = {}
    for tensor in tensors:
        match = _NAME.fullmatch(tensor)
        if match is None or match[2].startswith("rope_"):
            continue
        layer = None if match[1] is None else int(match[1])
        paths = tuple(spellings.get((layer is not None, match[2]), ()))
        role = _role_outside(paths) if layer is None else _role_in_layer(paths, post_norms)
        names[tensor] = Name(layer, match[2], match[3] == "bias", paths, role)
    return names


def _spellings(architecture: str) -> dict[tuple[bool, str], list[str]]:
    """By whether it is in a layer, and its stem. An architecture newer than the package gets Llama's."""
    table = gguf.get_tensor_name_map(_ARCHITECTURES.get(architecture, gguf.MODEL_ARCH.LLAMA), 1)
    found: dict[tuple[bool, str], list[str]] = {}
    for path, (_, name) in table.mapping.items():
        if path != name:
            key = name.startswith("blk.0."), name.removeprefix("blk.0.")
            found.setdefault(key, []).append(path.partition(".0.")[2] if key[0] else path)
    return found


def _role_outside(paths: Sequence[str]) -> str | None:
    """By the first spelling alone: among the others, `norm` stands for several things."""
    places = find_places([path.rpartition(".")[2] for path in paths[:1]], ["layers.0"], {})
    return next((place.role for place in places if place.layer is None), None)


def _role_in_layer(paths: Iterable[str], post_norms: bool) -> str | None:
    """With `post_norms`, the MLP's norms have names of their own, as in `find_places`."""
    in_layer = ROLES["layer"] | ({"post_attention_layernorm": "post_attn_norm"} if post_norms else {})
    for path in paths:
        first, *rest = path.split(".")
        role = in_layer.get(first)
        if rest:
            role = {"gate": "router", **ROLES[role]}.get(rest[-1]) if role in ROLES else None
        if role in (*IN_LAYER, "qkv"):
            return role
    return None
