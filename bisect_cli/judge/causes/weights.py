"""The mistake in a wrong weight. Its rows stand in for a tensor's, so each guess passes the same test."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from bisect_cli.judge.causes.groups import group_cause
from bisect_cli.judge.causes.hypothesis import LEFT_OVER, Hypothesis, Sample, listed, number, times
from bisect_cli.judge.causes.norm import OFFSET, offset_words
from bisect_cli.judge.causes.precision import roundings
from bisect_cli.judge.faults import WeightContext
from bisect_cli.judge.results import Cause, Finding
from bisect_cli.judge.rows import Compared
from bisect_hooks.core.distance import FLOOR, distance, median, norms, scales
from bisect_hooks.core.formats import integer_format, widen
from bisect_hooks.core.names import NORMS
from bisect_hooks.core.storage import storage_error
from bisect_hooks.core.types import Weight

_CONVERT = "Convert or load the model again, and check how this tensor is mapped."
_PACKING = "Check what wrote this weight and, if it was quantised, how its values and scales are packed."
_BLOCK = 1 << 22
_FEW_ROWS = 0.25  # a share so small that the rows are named, even if the claim fits the sound ones too
_WORD = 8  # values of 4 bits in an integer of 32
_SMALLEST_GROUP = 16  # a number fitted to fewer values would fit too much


def weight_cause(context: WeightContext, found: Finding, who: str) -> Cause:
    """That the values differ has been tested already, so there is always a cause."""
    subject = f"{who}'s weight of {context.name}"
    reference, weight = context.reference.get(context.name), context.actual.get(context.name)
    if not reference or not weight:
        by = "in shape, or is not finite" if found.error is None else f"by about {found.error:.2g}"
        return Cause(
            kind="weights", evidence=f"{subject} differs {by}, going by its fingerprint.", advice=_CONVERT
        )
    due, shape = reference.values, weight.values.shape
    if due.shape != shape:
        turned = due.ndim > 1 and due.swapaxes(-1, -2).shape == shape
        turned = turned and not _compare(context, due.swapaxes(-1, -2), weight)[0].any()
        verb = "is transposed: it has" if turned else "has"
        evidence = f"{subject} {verb} the shape {list(shape)}, not {list(due.shape)}."
        return Cause(kind="weights", evidence=evidence, advice=_CONVERT)

    if weight.quantizer and (cause := group_cause(reference, weight, subject)):
        return cause
    failing, rows = _compare(context, due, weight)
    where = f"{listed('row', np.flatnonzero(failing))} of {len(failing):,}"
    evidence = f"{subject} differs{'' if failing.all() or not failing.any() else f' in {where}'}"
    evidence += (
        " and is not finite" if found.error is None else f", by up to {found.error:.2g} of a row's size"
    )
    if failing.any():
        mistakes = _Mistakes(context, Sample.of(rows, rows.actual.shape[1], who, ""), subject)
        sample = mistakes.sample
        fit = sample.best(mistakes.within()) or next(
            filter(None, map(sample.test, mistakes.other_layers())), None
        )
        if fit:
            kind = "weights" if fit.hypothesis.kind == "weights" else "quantization"
            is_local = not fit.everywhere or failing.mean() < _FEW_ROWS
            evidence = fit.hypothesis.claim + (f", in {where}" if is_local else "")
            return Cause(kind=kind, evidence=f"{evidence}.", advice=fit.hypothesis.advice)
    return Cause(
        kind="weights", evidence=f"{evidence}; no known mistake gives these values.", advice=_CONVERT
    )


def _compare(context: WeightContext, due: np.ndarray, weight: Weight) -> tuple[np.ndarray, Compared]:
    """Which rows fail, and a part of the rows that is small enough to work on."""
    expected, actual = _rows(due), _rows(weight.values)
    step = max(_BLOCK // expected.shape[1], 1)
    formats = {weight.format, context.reference[context.name].format}
    formats = {format for format in formats if format == weight.format or integer_format(format)}

    def some(index: np.ndarray) -> Compared:
        x, y = widen(expected[index]), widen(actual[index])
        scale = scales(norms(x))
        larger = np.fmax(np.abs(x), np.abs(y))  # the side rounded its own values, which may be the larger
        honest = [sum(storage_error(z, format) for format in formats) + np.zeros(len(x)) for z in (x, larger)]
        errors, allowed = distance(x, y, scale), np.fmax(np.fmax(honest[0], median(honest[0])) / scale, FLOOR)
        loose = np.fmax(honest[1] / np.fmax(scale, norms(y)), allowed)
        allowed = np.where(errors > loose, loose, allowed)
        return Compared(
            context.layer, context.name, 0 * index, index, x, y, scale, errors, allowed, weight.format
        )

    everything = np.arange(len(expected))
    failing = np.concatenate([some(everything[start : start + step]).failing for start in everything[::step]])
    kept = [index[:: len(index) // 128 + 1] for index in (np.flatnonzero(failing), np.flatnonzero(~failing))]
    return failing, some(np.sort(np.concatenate(kept)))


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


class _Mistakes:
    def __init__(self, context: WeightContext, sample: Sample, subject: str) -> None:
        self.sample, self._context, self._subject = sample, context, subject
        self._due, self._index = context.reference[context.name].values, sample.rows.positions

    def within(self) -> Iterator[Hypothesis]:
        context, sample, due = self._context, self.sample, self._due
        expected, actual = sample.rows.expected, sample.rows.actual
        yield self._is("all zeros", np.zeros_like(expected))
        if context.name in NORMS:
            for change in (1, -1):
                words = offset_words(context.spec.norm_offset if context.spec else 0, change)
                claim = f"{self._subject} is off by {change:+}, as when a conversion {words}"
                yield Hypothesis("weights", claim, OFFSET, expected + change)
        if due.ndim > 1:
            yield self._is("transposed", self._pick(due.swapaxes(-1, -2).reshape(due.shape)))
            if due.shape[-1] != due.shape[-2]:
                turned = due.reshape(*due.shape[:-2], due.shape[-1], due.shape[-2]).swapaxes(-1, -2)
                yield self._is("transposed", self._pick(turned))
        outside = context.reference_at(None) if context.name == "logits" else {}
        for name, values in self._alike({**outside, **context.reference}):
            if (context.name, name) == ("logits", "embed"):
                claim = f"{sample.who}'s output head is the embedding, though the model has a head of its own"
                yield Hypothesis(
                    "weights", claim, "Check whether the config ties the word embeddings.", values
                )
            elif name != context.name:
                yield self._is(f"that of {name}", values)
        if context.name in ("q", "k") and due.ndim == 2:
            yield from self._permutations()
        factor = sample.factor(expected)
        if np.linalg.norm((factor * expected - actual)[sample.failing]) < LEFT_OVER * np.linalg.norm(
            actual[sample.failing]
        ):
            yield self._is(f"{times(factor)} times what it should be", factor * expected, 1)
        shift = float((actual - expected)[sample.failing].mean())
        yield self._is(f"off by {number(shift)} in every value", expected + shift, 1)
        yield from self._packings()
        yield from roundings(sample, self._subject)

    def other_layers(self) -> Iterator[Hypothesis]:
        context, own = self._context, self._context.layer
        if context.spec and own is not None:
            for layer in sorted(range(len(context.spec.layers)), key=lambda layer: abs(layer - own))[1:]:
                for name, values in self._alike(context.reference_at(layer)):
                    if name == context.name:
                        yield self._is(f"that of layer {layer}", values)

    def _permutations(self) -> Iterator[Hypothesis]:
        """Converters reorder each head's rows from two halves to pairs, and engines' readers undo that."""
        spec, count = self._context.spec, len(self._due)
        right = count // spec.head_dim if spec else 0
        orders = {
            heads: np.arange(count).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
            for heads in range(1, min(count // 4, 256) + 1)
            if count % (2 * heads) == 0
        }
        for heads, order in orders.items():
            how = (
                f"as {heads} heads, though it has {right}"
                if right and heads != right
                else f"as {heads} heads"
            )
            tried = [
                (f"permuted for interleaved RoPE, {how}", order),
                (
                    f"permuted back from interleaved RoPE without having been permuted, {how}",
                    np.argsort(order),
                ),
            ]
            if right in orders and heads != right:
                tried.append((tried[0][0], order[np.argsort(orders[right])]))
                tried.append(
                    (f"permuted back from interleaved RoPE, {how}", orders[right][np.argsort(order)])
                )
            for words, rows in tried:
                hypothesis = self._is(words, widen(self._due[rows[self._index]]))
                yield replace(
                    hypothesis, advice="Permute q by the number of heads and k by that of KV heads, once."
                )

    def _packings(self) -> Iterator[Hypothesis]:
        rows = self.sample.rows
        count, width = rows.expected.shape

        def packed(how: str, values: np.ndarray, freedom: int = 0) -> Hypothesis:
            return Hypothesis(
                "weights", f"{self._subject} has {how}", _PACKING, values.reshape(count, width), freedom
            )

        if width % 2 == 0:
            how = "neighbouring values swapped, as when the two nibbles of each byte are"
            yield packed(how, rows.expected.reshape(count, -1, 2)[..., ::-1])
        if width % _WORD == 0:
            # Which value of a word each place holds, by which it goes with best.
            x, y = (values[self.sample.failing].reshape(-1, _WORD) for values in (rows.expected, rows.actual))
            order = np.argmax(y.T @ x, axis=1)
            if len(set(order)) == _WORD:
                how = f"each {_WORD} values packed in the order {', '.join(map(str, order))}"
                yield packed(how, rows.expected.reshape(count, -1, _WORD)[..., order], 1)
        declared = (integer_format(rows.format) or (0, None))[1]
        for size in dict.fromkeys((declared or width, width, 8, 32, 64, 128, 256)):
            if width % size or size % 2:
                continue
            halves = rows.expected.reshape(count, -1, 2, size // 2)
            how = f"the halves of each block of {size} swapped, as when the two nibbles of each byte are"
            yield packed(how, halves[:, :, ::-1])
            for values in (halves, halves.reshape(count, -1, size // 2, 2)):
                yield packed(
                    f"its values packed in the wrong order, in blocks of {size}", values.swapaxes(2, 3)
                )
            if size < _SMALLEST_GROUP or self._due.ndim < 2:
                continue
            x, y = (values.reshape(count, -1, size) for values in (rows.expected, rows.actual))
            groups, freedom = "each row" if size == width else f"each group of {size}", 2 + (size < width)
            gains = np.nan_to_num((x * y).sum(-1, keepdims=True) / (x * x).sum(-1, keepdims=True))
            if np.linalg.norm(gains * x - y) < LEFT_OVER * np.linalg.norm(y):
                low, high = (number(f(gains[self.sample.failing])) for f in (np.min, np.max))
                how = f"a wrong scale for {groups}, by factors from {low} to {high}"
                if low == high:
                    how = f"a wrong scale, by a factor of {low}"
                yield packed(how, gains * x, freedom)
            shifts = (y - x).mean(-1, keepdims=True)
            how = f"a wrong zero point: {groups} is shifted, by up to {number(np.abs(shifts).max())}"
            yield packed(how, x + shifts, freedom)
            jumps = np.sign(y - x) * np.abs(y - x).mean(-1, keepdims=True)
            yield packed(
                "a wrong zero point: signed and unsigned values are confused", x + jumps, freedom + 2
            )

    def _alike(self, weights: Mapping[str, Weight]) -> Iterator[tuple[str, np.ndarray]]:
        return (
            (name, self._pick(w.values)) for name, w in weights.items() if w.values.shape == self._due.shape
        )

    def _pick(self, values: np.ndarray) -> np.ndarray:
        return widen(_rows(values)[self._index])

    def _is(self, what: str, values: np.ndarray, freedom: int = 0) -> Hypothesis:
        return Hypothesis("weights", f"{self._subject} is {what}", _CONVERT, values, freedom)
