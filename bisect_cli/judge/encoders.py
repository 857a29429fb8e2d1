"""The outputs of a model with no decoder, in its own terms: cosine, label, order, and the verdict."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.faults import Fault
from bisect_cli.judge.outputs import kl
from bisect_cli.judge.towers import TowerEvidence, is_named
from bisect_cli.judge.verdict import Decision, Demands, Gap

# With no faulty operation, embeddings further apart than this diverge. Healthy int8 graphs stay above 0.95.
LEAST_COSINE = 0.9
MOST_LABELLED_ROWS = 64  # over which a KL is taken; a masked language model has a whole vocabulary in each


@dataclass(frozen=True)
class Result:
    """One request on both sides."""

    a: np.ndarray  # [row, channel]; of many rows, only the first
    b: np.ndarray
    cosine: float | None = None  # of the row in which it is least
    kl: float | None = None  # the mean over rows
    same_label: float | None = None  # the share of rows


def result_of(gives: str, a: np.ndarray, b: np.ndarray) -> Result:
    """Both are [row, channel], and of one shape."""
    if gives == "score":
        return Result(a, b)
    if gives in ("label", "labels"):
        rows = np.unique(np.linspace(0, len(a) - 1, MOST_LABELLED_ROWS, dtype=int))
        mean = float(np.mean([kl(a[row], b[row]) for row in rows]))
        return Result(
            a[:1].copy(), b[:1].copy(), kl=mean, same_label=float(np.mean(a.argmax(1) == b.argmax(1)))
        )
    return Result(a[:1].copy(), b[:1].copy(), cosine=float(_cosines(a, b).min()))


def same_order(gives: str, results: Sequence[Result]) -> bool | None:
    """Whether both sides rank the requests alike: scores as they are, and embeddings by their likeness to the first."""
    sides = [result.a for result in results], [result.b for result in results]
    if gives == "score" and len(results) > 1:
        keys = [[rows[0, 0] for rows in side] for side in sides]
    elif gives == "embedding" and len(results) > 2:
        keys = [[_cosines(side[0], rows)[0] for rows in side[1:]] for side in sides]
    else:
        return None
    first, second = (np.argsort(each, kind="stable") for each in keys)
    return bool(np.array_equal(first, second))


def decide_for_encoders(
    faults: Sequence[Fault],
    evidence: TowerEvidence,
    results: Collection[Result],
    unlike_inputs: Collection[str],
    demands: Demands,
) -> Decision:
    divergences = [result.kl for result in results if result.kl is not None]
    mean_kl = float(np.mean(divergences)) if divergences else None
    if faults:
        return Decision("diverge", mean_kl, demands.max_kl)
    gap, ignored = next(_gaps(evidence, len(results), unlike_inputs, demands), None), bool(evidence.ignored)
    cosines = [result.cosine for result in results if result.cosine is not None]
    if (mean_kl or 0) > demands.max_kl or min(cosines, default=1) < LEAST_COSINE:
        is_rounding = not gap and not ignored
        return Decision(
            "diverge", mean_kl, demands.max_kl, gap, ignored, "precision" if is_rounding else None
        )
    return Decision("inconclusive" if gap else "agree", mean_kl, demands.max_kl, gap, ignored)


def _gaps(
    evidence: TowerEvidence, requests: int, unlike_inputs: Collection[str], demands: Demands
) -> Iterator[Gap]:
    if requests < demands.requests:
        yield Gap("prompts")
    if unlike_inputs:
        yield Gap("inputs", tensor=min(unlike_inputs))
    if evidence.unjudged or all(point.layer is None for point in evidence.compared.values()):
        yield Gap("towers")
    if evidence.suspect_tiles:
        yield Gap("tiles", rows=evidence.suspect_tiles)
    judged = [point for point in evidence.compared.values() if not is_named(demands.ignore, point)]
    if not judged:
        yield Gap("all ignored")
    for pattern in demands.require:
        if not any(is_named([pattern], point) for point in judged):
            yield Gap("required", tensor=pattern)


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[row]. Zero where only one is zeros, or where either is not finite."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        cosines = (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return np.where((a == b).all(1), 1.0, np.nan_to_num(cosines))
