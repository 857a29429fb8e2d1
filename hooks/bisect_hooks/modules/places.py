"""Which module makes which tensor, from the paths alone, in a library that names modules as checkpoints do."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bisect_hooks.core.names import CACHES, label, rename
from bisect_hooks.core.types import Origin


def _table(**ours: str) -> dict[str, str]:
    return {own: name for name, spellings in ours.items() for own in spellings.split()}


# The names that models give their modules, by the block that holds them.
ROLES = {
    "layer": _table(
        attention="self_attn attn attention self_attention",
        mlp="mlp feed_forward ffn block_sparse_moe",
        attn_norm="input_layernorm ln_1 attention_norm",
        post_attn_norm="post_self_attn_layernorm",
        mlp_norm="post_attention_layernorm pre_feedforward_layernorm ln_2 ffn_norm",
        post_mlp_norm="post_feedforward_layernorm post_mlp_layernorm",
        up="fc1",
        mlp_out="fc2",
    ),
    "attention": _table(
        q="q_proj",
        k="k_proj",
        v="v_proj",
        qkv="qkv_proj c_attn",
        q_norm="q_norm q_layernorm",
        k_norm="k_norm k_layernorm",
        attn_out="o_proj out_proj c_proj dense",
    ),
    "mlp": _table(
        gate="gate_proj",
        up="up_proj c_fc fc1 fc_in dense_h_to_4h",
        gate_up="gate_up_proj",
        mlp_out="down_proj c_proj fc2 fc_out dense_4h_to_h",
    ),
}
FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layernorm", "final_layer_norm")
INPUT_OF = {"attn_out": "attn", "mlp_out": "act"}
_MAKES = {
    "qkv": ("q", "k", "v"),
    "gate_up": ("gate", "up"),
    "rope": ("q_rope", "k_rope"),
    "moe": ("mlp_out",),
}
_OUTSIDE = {
    **dict.fromkeys(FINAL_NORMS, "final_norm"),
    **_table(embed="embed_tokens wte tok_embeddings embed_in", logits="lm_head embed_out"),
    "wpe": "embed.positions",
}
_EXPERTS = ("experts", "switch_mlp")
_ROPES = ("rope", "rotary_emb")
ACTIVATIONS = ("act", "act_fn", "activation", "activation_fn")
_WEIGHTLESS = (*ACTIVATIONS, "attn", "dropout")


@dataclass(frozen=True)
class Place:
    """A module, and its part in the model: one of our names, a key of `_MAKES`, `experts`, or its own name."""

    layer: int | None
    role: str
    path: str
    named: bool = False  # by the user's table
    own_input: str | None = None  # a name for an input that is no tensor of ours

    @property
    def tensors(self) -> tuple[str, ...]:
        return _MAKES.get(self.role, (self.role,))

    @property
    def input(self) -> str | None:
        """The tensor that can be read only as this module's input."""
        return INPUT_OF.get(self.role, self.own_input)


def find_places(
    paths: Collection[str], layers: Sequence[str], names: Mapping[str, str], blocks: bool = False
) -> list[Place]:
    """`paths` are those of all modules, and `layers` those of the layers, in order. `names` wins.

    With `blocks`, each layer's `attention` and `mlp` are among the places too.
    """
    trunk = layers[0].split(".")[:-2]
    places = [
        Place(None, _OUTSIDE[parts[-1]], path)
        for path in paths
        if (parts := path.split("."))[-1] in _OUTSIDE and parts[:-1] in (trunk, trunk[:-1])
    ]
    children: dict[str, list[str]] = {}
    for path in paths:
        parent, _, name = path.rpartition(".")
        children.setdefault(parent, []).append(name)
    for number, root in enumerate(layers):
        for path, role in _roles(root, "layer", children, set()):
            if blocks or role not in ROLES:
                places.append(Place(number, role or path[len(root) + 1 :], path))
        places.append(Place(number, "out", root))
    for path in paths if names else ():
        if ours := rename(names, path):
            places = [p for p in places if p.path != path and (p.layer, p.role) != ours]
            places.append(Place(*ours, path, named=True))
    return places


def _roles(
    parent: str, block: str, children: Mapping[str, list[str]], found: set[str]
) -> Iterator[tuple[str, str | None]]:
    """Each module under `parent` with its role, or None. It looks through unknown ones, such as a patch's wrappers."""
    names, table = children.get(parent, []), dict(ROLES[block])
    if block == "layer" and {"pre_feedforward_layernorm", "post_feedforward_layernorm"} & set(names):
        # The MLP's norms have names of their own here, so this one is on the attention's output.
        table["post_attention_layernorm"] = "post_attn_norm"
    if block == "mlp" and set(names) & set(_EXPERTS):
        roles = {"gate": "router", "router": "router"} | dict.fromkeys(_EXPERTS, "experts")
        yield from ((f"{parent}.{name}", roles[name]) for name in names if name in roles)
        return
    for name in names:
        path, role = f"{parent}.{name}", table.get(name)
        holds_experts = any(child in _EXPERTS for child in children.get(path, ()))
        if block == "layer" and holds_experts:
            role = "mlp"
        if role in found:  # only the first of its kind has our name
            role = None
        if role is not None:
            found.add(role)
            yield path, "moe" if role == "mlp" and holds_experts else role
            if role in ROLES:
                yield from _roles(path, role, children, found)
        elif name in _ROPES:
            yield path, "rope"
        elif name in _WEIGHTLESS:
            continue
        elif path in children:
            yield from _roles(path, block, children, found)
        else:
            yield path, None


def origins(places: Sequence[Place], sources: Mapping[str, str | None]) -> dict[str, Origin]:
    """`sources` has the `file:line` of each module whose code belongs to the model. Its holder's serves the rest."""
    found: dict[str, Origin] = {}
    for place in places:
        holder = place.path.rpartition(".")[0]
        source = sources.get(place.path) or sources.get(holder)
        found |= {label(place.layer, name): Origin(place.path, source) for name in place.tensors}
        if place.input:
            found[label(place.layer, place.input)] = Origin(f"input of {place.path}", source)
        if place.role == "attn_out":
            found |= {label(place.layer, name): Origin(f"{holder} ({name})", source) for name in CACHES}
    return found
