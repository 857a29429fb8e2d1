"""Finds a decoder's layers, and the part that each unit plays in its layer, from the flow of data alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bisect_hooks.engines.exported.graph import PASSING, Flow, Node
from bisect_hooks.engines.exported.units import LINEAR, NORM, Unit

FUSED_ATTENTION = (
    "Attention",
    "QAttention",
    "MultiHeadAttention",
    "GroupQueryAttention",
    "ScaledDotProductAttention",
)
_VIEWS = (*PASSING, "Reshape", "Transpose")


@dataclass
class Layer:
    input: str
    output: str
    attention: Node  # the fused operator, or the product of queries and keys
    units: list[Unit]
    roles: dict[str, Unit] = field(default_factory=dict)  # by our names
    rotated: dict[str, str] = field(default_factory=dict)  # `q_rope` and `k_rope`, where they are tensors


def find_layers(flow: Flow, units: Sequence[Unit], logits: str) -> list[Layer]:
    """A layer begins at the last tensor of the residual stream before an attention."""
    trunk = flow.trunk(logits)
    on_trunk, used = set(trunk), flow.upstream([logits], ())
    attentions: dict[str, list[Node]] = {}
    norm_inputs = {unit.output: unit.input for unit in units if unit.kind == NORM}
    for node in flow.nodes:
        is_product = node.kind == "MatMul" and len(flow.operands(node)) == 2
        if (is_product or node.kind in FUSED_ATTENTION) and node.outputs[0] in used:
            start = flow.gateway(node.outputs[0])
            while start not in on_trunk:
                start = flow.gateway(start)
            attentions.setdefault(start, []).append(node)
    for start, nodes in list(attentions.items()):
        # Where a fault has cut the residual off, the stream runs through the layer's own norm and attention.
        if nodes[-1].outputs[0] in on_trunk and (earlier := norm_inputs.get(flow.before(start))):
            attentions[earlier] = attentions.pop(start)
    starts = sorted(attentions, key=flow.order.__getitem__)
    if not starts or starts[0] == flow.source:
        return []
    layers = []
    for start, end in zip(starts, [*starts[1:], _last_output(flow, units, trunk, starts)]):
        inside = flow.upstream([end], [start]) - {start}
        layer = Layer(start, end, attentions[start][0], [unit for unit in units if unit.output in inside])
        _name_attention(flow, layer, attentions[start])
        _name_mlp(flow, layer)
        layers.append(layer)
    return layers


def has_heads_first(flow: Flow, tensor: str) -> bool:
    """Whether it is [batch, head, position, channel]: it has been transposed since its projection."""
    transposed = False
    while (node := flow.maker.get(tensor)) and node.kind != "MatMul":
        transposed ^= node.kind == "Transpose"
        tensor = flow.operands(node)[0]
    return transposed


def _last_output(flow: Flow, units: Sequence[Unit], trunk: list[str], starts: list[str]) -> str:
    """The last residual sum; or the norm after it, in a model whose layers end with one."""
    rest = trunk[trunk.index(starts[-1]) :]
    end = next((tensor for tensor in rest[::-1] if flow.is_made_by(tensor, ("Add",), 2)), rest[-1])
    norms = {unit.output for unit in units if unit.kind == NORM}
    if len(starts) > 1 and flow.before(starts[-1], _VIEWS) in norms:
        return next((tensor for tensor in rest[rest.index(end) :] if tensor in norms), end)
    return end


def _feeders(flow: Flow, layer: Layer, tensors: Iterable[str | None], kind: str) -> list[Unit]:
    """The units of a kind that come last before these tensors, with no linear in between."""
    stops = {unit.output for unit in layer.units if unit.kind in (kind, LINEAR)}
    reached = flow.upstream(filter(None, tensors), {*stops, layer.input})
    return [unit for unit in layer.units if unit.kind == kind and unit.output in reached]


def _name_attention(flow: Flow, layer: Layer, nodes: list[Node]) -> None:
    first, roles = nodes[0], layer.roles
    if first.kind in FUSED_ATTENTION:
        # Where q, k and v are packed, the first input stands for all three.
        operands = [first.input(n) if first.input(n) in flow.order else first.inputs[0] for n in range(3)]
    elif len(nodes) == 2:  # queries times keys, then the weights times the values
        operands = [*first.inputs[:2], nodes[1].inputs[1]]
    else:
        return
    linears = [unit for unit in layer.units if unit.kind == LINEAR]
    mixed = {nodes[-1].outputs[0]}
    stops = {layer.input, *(unit.output for unit in linears)}
    readers = [unit for unit in linears if mixed & flow.upstream([unit.node.inputs[0]], stops)]
    if len(readers) == 1:
        roles["attn_out"] = readers[0]

    sources = [_feeders(flow, layer, [operand], LINEAR) for operand in operands]
    if any(len(found) != 1 for found in sources):
        return
    q, k, v = (found[0] for found in sources)
    if len({q, k, v}) == 3:
        roles |= {"q": q, "k": k, "v": v}
    elif q is k is v and "attn_out" in roles:
        width = roles["attn_out"].weight.shape[1]
        shared = (q.weight.shape[0] - width) // 2
        _split(flow, layer, q, {"q": width, "k": shared, "v": shared})
    norms = _feeders(flow, layer, [q.input], NORM)
    if len(norms) == 1 and norms[0].input == flow.before(layer.input):
        roles["attn_norm"] = norms[0]
    for name, operand in zip("qk", operands):
        if name in roles and len(norms := _feeders(flow, layer, [operand], NORM)) == 1:
            roles[f"{name}_norm"] = norms[0]
        if rotated := _rotated(flow, layer, operand):
            layer.rotated[f"{name}_rope"] = rotated


def _rotated(flow: Flow, layer: Layer, operand: str) -> str | None:
    """The last tensor on the way from a projection to attention in which two parts of it have come together."""
    stops = {layer.input, *(unit.output for unit in layer.units)}
    joined = [
        tensor
        for tensor in flow.upstream([operand], stops) - stops
        if flow.is_made_by(tensor, ("Add", "Concat"), 2) or flow.maker[tensor].kind == "RotaryEmbedding"
    ]
    return max(joined, key=flow.order.__getitem__, default=None)


def _name_mlp(flow: Flow, layer: Layer) -> None:
    roles, named = layer.roles, {unit.node for unit in layer.roles.values()}
    stops = {layer.input, *(unit.output for unit in layer.units if unit.kind == LINEAR)}
    before_attention = flow.upstream(layer.attention.inputs, [layer.input])
    rest = [
        unit
        for unit in layer.units
        if unit.kind == LINEAR and unit.node not in named and unit.output not in before_attention
    ]
    if "attn_out" not in roles or len(rest) not in (2, 3):
        return
    *first, down = rest
    if any(unit.output not in flow.upstream([down.node.inputs[0]], stops) for unit in first):
        return
    roles["mlp_out"] = down
    width = down.weight.shape[1]
    if len(first) == 2:
        # The gate goes into an activation, and the other straight into the product of the two.
        plain = [u for u in first if [node.kind for node in flow.after(u.output)] == ["Mul"]]
        if len(plain) == 1:
            [up] = plain
            [gate] = [unit for unit in first if unit is not up]
            roles |= {"up": up, "gate": gate}
    elif first[0].weight.shape[0] == width:
        roles["up"] = first[0]
    else:
        _split(flow, layer, first[0], {"gate": width, "up": width})

    _name_norms(flow, layer, first[0])


def _name_norms(flow: Flow, layer: Layer, first_of_mlp: Unit) -> None:
    """A norm that the whole residual stream goes through has no name of ours."""
    roles, residual = layer.roles, flow.trunk(layer.output)
    after = {roles["attn_out"].output: "post_attn_norm", roles["mlp_out"].output: "post_mlp_norm"}
    feeding = _feeders(flow, layer, [first_of_mlp.input], NORM)
    for norm in [unit for unit in layer.units if unit.kind == NORM and unit not in roles.values()]:
        if name := after.get(flow.before(norm.input or "", _VIEWS)):
            roles[name] = norm
        elif norm in feeding and norm.output not in residual:
            roles["mlp_norm"] = norm


def _split(flow: Flow, layer: Layer, fused: Unit, widths: dict[str, int]) -> None:
    """Only where the parts lie end to end. A projection that is first cut into heads has them interleaved."""
    # An input that was flattened to a matrix gives an output that is shaped back.
    is_flat = fused.input is not None and flow.is_made_by(fused.input, ("Reshape",), 1)
    readers = flow.after(fused.output, (*PASSING, "Reshape") if is_flat else PASSING)
    is_cut = all(node.kind in ("Split", "Slice", *FUSED_ATTENTION) for node in readers)
    if is_cut and min(widths.values()) > 0 and sum(widths.values()) == fused.weight.shape[0]:
        parts = list(fused.parts(list(widths.values())))
        place = layer.units.index(fused)
        layer.units[place : place + 1] = parts
        layer.roles |= dict(zip(widths, parts))
