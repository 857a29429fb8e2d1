"""What error an operation may honestly make.

An allowance follows from the operation, the number formats and the data, never from a model's name. u is the
unit roundoff of the narrowest format among an operation's inputs and its output.

    tensor                  worst honest row seen         allowance
    embed, logits, router   1.2 u                         4 u
    other linears           1.2 u                         R u
    norms, act              1.9 u                         4 u
    q_rope, k_rope          1.3 u                         R u + position * the roundoff of the angles
    attn                    0.9 u fused, 16 u eager       (R + 2 S) u, or R u if the scores stay in float32
    out                     1.6 u                         4 u of its largest operand
    a block of experts      2.6 u                         8 u
    several operations                                    the root sum of squares of their allowances

R runs from ROUNDINGS down to SPREAD_ROUNDINGS as a row spreads over more channels. S is the row's sensitivity
to rounded scores: the root of the sum, over heads and keys, of (probability * score * |value - output|)
squared, divided by the row's scale.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from bisect_cli.judge.rows import Compared
from bisect_hooks.core.arithmetic import split_roundings
from bisect_hooks.core.distance import CEILING, COARSE_CEILING, FLOOR, distance, norms, scales
from bisect_hooks.core.formats import coarsest, has_ties, integer_format, roundoff
from bisect_hooks.core.names import LINEARS, NORMS
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.storage import FLOAT16_GRAIN
from bisect_hooks.core.types import Description
from bisect_hooks.decoder.referee import Grid, Replay

ROUNDINGS = 4  # in u; the worst honest row of a single operation is 1.9
# A rounding costs 0.42 u on average and u at worst, which only a row held by a few channels can come near. So a
# row that is spread over many gets this, in an operation that rounds no factor common to the whole row.
SPREAD_ROUNDINGS = 1.7
BLOCK_ROUNDINGS = 8  # for a whole expert block (2.6), or a module of an architecture that we do not know
APPROXIMATIONS = 2  # times a function's own error: in GELU, 1 + tanh can cancel
UNKNOWN_SENSITIVITY = 8.0  # of attention to its scores, where it cannot be worked out

_ROUNDED_BY_CHANNEL = ("q", "k", "v", "attn_out", "gate", "up", "mlp_out", "q_rope", "k_rope", "attn")
_ATTENTION_END, _MLP_END = ("post_attn_norm", "attn_out"), ("post_mlp_norm", "mlp_out")
# Each operand of an operation is the first of its alternatives that the layer has. "in" is the layer's input.
_OPERANDS: dict[str, tuple[tuple[str, ...], ...]] = {
    "embed": (),
    **dict.fromkeys(("q", "k", "v"), (("attn_norm", "in"),)),
    "q_norm": (("q",),),
    "k_norm": (("k",),),
    "q_rope": (("q_norm", "q"),),
    "k_rope": (("k_norm", "k"),),
    "attn": (("q_rope", "q_norm", "q"), ("k_rope", "k_norm", "k"), ("v",)),
    "attn_out": (("attn",),),
    "post_attn_norm": (("attn_out",),),
    "mlp_norm": (("in",), _ATTENTION_END),
    **dict.fromkeys(("router", "gate", "up"), (("mlp_norm", "in"),)),
    "act": (("gate",), ("up",)),
    "mlp_out": (("act", "mlp_norm"), ("router",)),
    "post_mlp_norm": (("mlp_out",),),
    "out": (("in",), _ATTENTION_END, _MLP_END),
    "logits": (("final_norm", "in"),),
}


def operands(tensor: str, present: Collection[str]) -> list[str]:
    found = (
        next((name for name in names if name in present), None) for names in _OPERANDS.get(tensor, (("in",),))
    )
    return [name for name in found if name is not None]


@dataclass(frozen=True)
class Arithmetic:
    """How one side computes one layer."""

    description: Description
    input_formats: Mapping[str, str] = field(default_factory=dict)  # what its kernels round their inputs to
    # The error of weights that the referee could not get.
    slack: Mapping[str, float] = field(default_factory=dict)

    def sums_in_float16(self, tensor: str) -> bool:
        description = self.description
        if tensor in NORMS:
            return (description.norm_accumulate or description.accumulate) == "float16"
        if tensor == "attn":
            return "float16" in (description.accumulate, description.attention_accumulate)
        return tensor in LINEARS and description.accumulate == "float16"


@dataclass(frozen=True)
class Operand:
    """A tensor as the next operation gets it."""

    format: str
    carried: np.ndarray  # [row]: zero where it is the side's own, else the allowance of the span that made it


def judge_replay(
    layer: int | None, replay: Replay, grid: Grid, spec: Spec, arithmetic: Arithmetic, layer_input: Operand
) -> tuple[dict[str, Compared], dict[str, Operand]]:
    """Compare every tensor that the side recorded. One that it did not is judged as part of the next one's span."""
    compared, flows = {}, {"in": layer_input}
    for tensor, expected in replay.own.items():
        given = replay.given.get(tensor)
        if given is not None and given.values.shape != expected.shape:
            given = None
        inputs = operands(tensor, flows)
        made_in = given.format if given else arithmetic.description.dtype
        formats = [made_in, *(flows[name].format for name in inputs)]
        if tensor in (*LINEARS, "attn"):
            formats.append(arithmetic.description.matmul)
        # A quantised cache is left out, since the referee reads the side's own.
        if tensor == "attn" and not integer_format(arithmetic.description.attention_inputs):
            formats.append(arithmetic.description.attention_inputs)
        format = coarsest(formats)

        lengths = norms(expected)
        if tensor == "out":  # a residual sum can cancel, but its rounding goes by its operands
            lengths = np.max(
                [lengths, *(norms(replay.flowed[n]) for n in inputs if n in replay.flowed)], axis=0
            )
        scale = scales(lengths)
        carried = np.sqrt(sum((flows[name].carried ** 2 for name in inputs), np.zeros(len(scale))))
        with np.errstate(all="ignore"):
            allowances = _allowances(tensor, replay, grid, spec, arithmetic, inputs, format, scale, carried)
        flows[tensor] = Operand(made_in, np.where(given.present, 0, allowances) if given else allowances)
        if given:
            errors = np.where(given.present, distance(expected, given.values, scale), np.nan)
            allowances = np.where(_undecided(tensor, replay, spec, flows), np.inf, allowances)
            rows = grid.steps, grid.positions, expected, given.values
            compared[tensor] = Compared(layer, tensor, *rows, scale, errors, allowances, format)
    return compared, flows


def _allowances(
    tensor: str,
    replay: Replay,
    grid: Grid,
    spec: Spec,
    arithmetic: Arithmetic,
    inputs: list[str],
    format: str,
    scale: np.ndarray,
    carried: np.ndarray,
) -> np.ndarray:
    u = roundoff(format)
    block = bool(spec.unsupported) or (tensor == "mlp_out" and "act" not in replay.own)
    own = np.full(len(scale), (BLOCK_ROUNDINGS if block else ROUNDINGS) * u)
    narrow = format == arithmetic.description.dtype and u > FLOOR
    if narrow and not block and tensor in _ROUNDED_BY_CHANNEL:
        share = _concentration(replay.own[tensor])
        own = np.where(carried == 0, u * (SPREAD_ROUNDINGS + (ROUNDINGS - SPREAD_ROUNDINGS) * share), own)
    if tensor.endswith("_rope"):
        own += roundoff(arithmetic.description.angles) * grid.positions  # an angle is a rounded product
    if tensor == "attn":
        sensitivity = UNKNOWN_SENSITIVITY if replay.sensitivity is None else replay.sensitivity / scale
        if not (narrow and not block and arithmetic.description.exact_scores):
            own += 2 * np.nan_to_num(sensitivity) * u
        if arithmetic.description.accumulate == "float16":
            # A score is itself a sum over a head's channels, whose terms may be large though they cancel.
            own += 2 * roundoff("float16") * spec.head_dim**0.5 * (1 + np.nan_to_num(sensitivity))
        carried = carried * (1 + np.nan_to_num(sensitivity) / 2)
    if tensor in LINEARS:
        own += u * split_roundings(arithmetic.description.split_sums)
    if _has_function(tensor, spec, block):
        own += APPROXIMATIONS * arithmetic.description.approximation
    if arithmetic.sums_in_float16(tensor):
        # Each of a sum's n additions rounds, and the errors add up like a random walk.
        widths = [replay.flowed[name].shape[1] for name in inputs if name in replay.flowed]
        own += roundoff("float16") * np.sqrt(
            grid.positions + 1 if tensor == "attn" else max(widths, default=1)
        )
    if tensor in arithmetic.input_formats:
        # The referee rounds the input as the kernel does, but lands on the same grid only from the same input.
        exact = (carried == 0) & (not block)
        for name in replay.flowed.keys() & inputs:
            exact &= ~has_ties(replay.flowed[name], arithmetic.input_formats[tensor])
        own += roundoff(arithmetic.input_formats[tensor]) * np.where(exact, 1, 4 * ROUNDINGS)
    if format == "float16":
        own += FLOAT16_GRAIN * replay.own[tensor].shape[1] ** 0.5 / scale
    ceiling = COARSE_CEILING if tensor == "attn" and ROUNDINGS * u > CEILING else CEILING
    allowances = np.clip(np.nan_to_num(np.hypot(own, carried), nan=ceiling), FLOOR, ceiling)
    return allowances + ROUNDINGS * arithmetic.slack.get(tensor, 0.0)


def _has_function(tensor: str, spec: Spec, block: bool) -> bool:
    """Whether it is made with an activation, a softmax or a soft cap."""
    return block or tensor in ("act", "attn") or (tensor == "logits" and bool(spec.logit_softcap))


def _concentration(values: np.ndarray) -> np.ndarray:
    """[row]: 1 when one channel holds the row, and 1/sqrt(n) when n channels share it equally."""
    shares = np.square(values / norms(values)[:, None].astype(np.float32))
    return np.nan_to_num(norms(shares), nan=1.0)


def _undecided(tensor: str, replay: Replay, spec: Spec, flows: Mapping[str, Operand]) -> np.ndarray | bool:
    """Rows in which the last expert chosen and the first left out are level: either choice is honest."""
    router = replay.flowed.get("router")
    if router is None or not 0 < spec.top_k < router.shape[1] or tensor not in (*_MLP_END, "out"):
        return False
    if tensor != "mlp_out" and "mlp_out" in replay.given:
        return False
    ranked = -np.sort(-router, axis=1)
    gap = ranked[:, spec.top_k - 1] - ranked[:, spec.top_k]
    return gap <= 2 * roundoff(flows["router"].format) + flows["router"].carried * np.abs(router).max(1)
