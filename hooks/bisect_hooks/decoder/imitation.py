"""The decoder as an imitation of a server: whole sequences in one pass, rounded to a format or with another Spec.

It runs on numpy, a layer at a time, so a model that is never held whole can be tried many times over.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bisect_hooks.core.formats import FLOATS, round_to, roundoff, widen
from bisect_hooks.core.replies import Rounding
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Tokens, Weight
from bisect_hooks.decoder import model, rope
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.decoder.referee import Exact

UNROUNDED = Rounding("float32", "float32", "float32")
_BLOCK = 1 << 22  # scores, or values of the output layer, held at a time


@dataclass(frozen=True)
class Rounded(Exact):
    rounding: Rounding = UNROUNDED

    def store(self, name: str, x: np.ndarray) -> np.ndarray:
        return round_to(x, self.rounding.activations)

    def project(self, name: str, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return round_to(x, self.rounding.inputs or "float32") @ weight.swapaxes(-1, -2)


def last_logits(
    checkpoint: Checkpoint, spec: Spec, rounding: Rounding, sequences: Sequence[tuple[Tokens, int]]
) -> list[np.ndarray]:
    """For each pair of tokens and a count, the logits [row, token] of that many last positions."""
    math, outside = Rounded(rounding=rounding), checkpoint.weights(None)
    head_format = rounding.head or rounding.weights
    with np.errstate(all="ignore"):
        states = [
            _embed(math, spec, outside, tokens, head_format if spec.tied else rounding.weights)
            for tokens, _ in sequences
        ]
        for index in range(len(spec.layers)):
            weights = {
                name: _rounded(weight.values, weight.format, rounding.weights)
                for name, weight in checkpoint.weights(index).items()
            }
            states = [_layer(math, spec, index, weights, x) for x in states]
        small = {name: widen(weight.values) for name, weight in outside.items() if weight.values.ndim == 1}
        last = np.concatenate([x[-count:] for x, (_, count) in zip(states, sequences)])
        last = model.norm(math, spec, small, "final_norm", last)
        head, step, blocks = outside["logits"], max(_BLOCK // spec.hidden, 1), []
        for start in range(0, len(head.values), step):
            part = {"logits": _rounded(head.values[start : start + step], head.format, head_format)}
            if "logits.bias" in small:
                part["logits.bias"] = small["logits.bias"][start : start + step]
            blocks.append(model.logits(math, spec, part, last))
    checkpoint.release()
    return np.split(np.concatenate(blocks, axis=-1), np.cumsum([count for _, count in sequences])[:-1])


def _rounded(values: np.ndarray, stored: str, format: str) -> np.ndarray:
    fits = format in FLOATS and roundoff(format) <= roundoff(stored)
    return widen(values) if fits or values.ndim == 1 else round_to(values, format)


def _embed(math: Rounded, spec: Spec, outside: dict[str, Weight], tokens: Tokens, format: str) -> np.ndarray:
    table, positions = outside["embed"], np.arange(len(tokens))
    weights = {name: weight.values for name, weight in outside.items()}
    # Only the rows that are used are rounded. They come in order, so each position is its own token.
    weights["embed"] = _rounded(table.values[list(tokens)], table.format, format)
    return model.embed(math, spec, weights, positions, positions)


def _layer(math: Rounded, spec: Spec, index: int, weights: model.Weights, x: np.ndarray) -> np.ndarray:
    kind, positions = spec.layers[index], np.arange(len(x))

    def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        step, blocks = max(_BLOCK // (spec.heads * len(x)), 1), []
        for start in range(0, len(x), step):
            end = start + step
            mask = model.visible(kind.window, positions[start:end], positions[:end])
            blocks.append(model.attention(math, spec, q[start:end], k[:end], v[:end], mask))
        return np.concatenate(blocks)

    turn = kind.rope and rope.rotation(kind.rope, rope.angles(kind.rope, positions, np.array(len(x))))
    return model.layer(math, spec, index, weights, x, turn, attend, lambda _, value: value)
