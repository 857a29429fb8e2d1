"""Attention for a trial's rows, with the scores, the mask and the heads open to change."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bisect_cli.judge.allowance import operands
from bisect_cli.judge.causes.hypothesis import Sample
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder import model
from bisect_hooks.decoder.referee import EXACT


@dataclass(frozen=True)
class StepKeys:
    """What the rows of one step attend to."""

    rows: np.ndarray
    keys: np.ndarray  # [kv head, key, channel], zero where unknown
    values: np.ndarray


@dataclass(frozen=True)
class Attention:
    spec: Spec
    window: int | None
    positions: np.ndarray  # [row]
    q: np.ndarray  # [row, head, channel]
    contexts: list[StepKeys]
    known: np.ndarray  # [row, key]: the keys that existed in the row's step

    @classmethod
    def of(cls, context: FaultContext, sample: Sample) -> Attention | None:
        """None unless the culprit is attention, and this reproduces the referee's."""
        spec, whole, rows = context.spec, context.compared, sample.rows
        names = operands("attn", context.tensors)
        if rows.tensor != "attn" or rows.layer is None or len(names) != 3:
            return None
        if not spec or not context.keys or not context.values or rows.layer >= len(spec.layers):
            return None
        q, k, v = (context.tensors[name] for name in names)
        if [x.shape[1] / spec.head_dim for x in (q, k, v)] != [spec.heads, spec.kv_heads, spec.kv_heads]:
            return None
        for fresh in (True, False):
            contexts, known = [], np.zeros((len(sample.index), context.keys.length), bool)
            for (some, keys), (_, values) in zip(
                context.keys.contexts(whole.steps, whole.positions, k, fresh),
                context.values.contexts(whole.steps, whole.positions, v, fresh),
            ):
                ours = np.flatnonzero(rows.steps == whole.steps[some[0]])
                if len(ours):
                    known[ours] = finite = np.isfinite(keys.sum(1) + values.sum(1))
                    kept = (model.by_head(spec, np.where(finite[:, None], x, 0)) for x in (keys, values))
                    contexts.append(StepKeys(ours, *(x.swapaxes(0, 1) for x in kept)))
            window, heads = spec.layers[rows.layer].window, model.by_head(spec, q[sample.index])
            attention = cls(spec, window, rows.positions, heads, contexts, known)
            if sample.is_referee(attention.output()):
                return attention
        return None

    @cached_property
    def ages(self) -> np.ndarray:
        """[row, key]"""
        return self.positions[:, None] - np.arange(self.known.shape[1])

    @cached_property
    def mask(self) -> np.ndarray:
        return model.visible(self.window, self.positions, np.arange(self.known.shape[1])) & self.known

    @cached_property
    def products(self) -> np.ndarray:
        return self.multiply(self.q)

    @cached_property
    def scores(self) -> np.ndarray:
        return self.capped(self.products * self.spec.attn_scale)

    def capped(self, scores: np.ndarray) -> np.ndarray:
        return model.soft_cap(EXACT, scores, self.spec.attn_softcap)

    def multiply(self, q: np.ndarray, shift: int = 0) -> np.ndarray:
        """[row, head, key]. With `shift`, each head takes the KV head that many places after its own."""
        return self._by_step(q, [_shifted(c.keys, shift).swapaxes(1, 2) for c in self.contexts])

    def output(
        self, scores: np.ndarray | None = None, mask: np.ndarray | None = None, shift: int = 0
    ) -> np.ndarray:
        """[row, channel]"""
        scores, mask = self.scores if scores is None else scores, self.mask if mask is None else mask
        weights = model.softmax(EXACT, np.where(mask[:, None], scores, np.float32(-1e30)))
        mixed = self._by_step(weights, [_shifted(c.values, shift) for c in self.contexts])
        return mixed.reshape(len(mixed), -1)

    def values_of(self, row: int) -> np.ndarray:
        """[kv head, key, channel]"""
        return next(keys.values for keys in self.contexts if row in keys.rows)

    def _by_step(self, x: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
        grouped = x.reshape(len(x), self.spec.kv_heads, -1, x.shape[-1])
        out = np.empty((*grouped.shape[:-1], matrices[0].shape[-1]), np.float32)
        for keys, matrix in zip(self.contexts, matrices):
            out[keys.rows] = grouped[keys.rows] @ matrix
        return out.reshape(*x.shape[:-1], -1)


def _shifted(heads: np.ndarray, shift: int) -> np.ndarray:
    return np.roll(heads, -shift, axis=0) if shift else heads
