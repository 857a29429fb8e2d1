"""Words for what was measured of an adapter's update in a weight."""

from __future__ import annotations

from collections.abc import Iterator

from bisect_cli.judge.results import Cause
from bisect_cli.judge.updates import SIGMAS, Share
from bisect_hooks.core.types import Update

_TARGETS = "Check that this module is among those that are merged or served, and under the same name."
_SCALING = "Compare lora_alpha, r and use_rslora with adapter_config.json, and merge the adapter only once."
_TOKENS = "Resize the embeddings before the adapter is loaded, and save or serve its embedding and head too."
_CLOSE = 0.03  # between a measured factor and that of a known mistake


def of_share(name: str, share: Share, kind: Update, quantised: bool) -> Cause:
    """B's weight, where the update is that of A's adapter."""
    subject = f"B's weight of {name}"
    if share.parts:
        factors = f"between {_factor(min(share.parts))} and {_factor(max(share.parts))} times, by row"
        return _cause(f"{subject} holds the adapter's update unevenly: {factors}.", _TARGETS)
    if _is_none(share):
        hint = " A merge into weights that are quantised already can round it away." if quantised else ""
        return _cause(f"{subject} lacks the adapter's update: it is the base model's.", _TARGETS + hint)
    return _scaled(subject, share.factor, share.noise, kind)


def of_share_in_a(name: str, share: Share, kind: Update) -> Cause:
    """A's weight was measured, where only B has an adapter on it."""
    if _is_none(share):
        return _cause(
            f"B adds an adapter's update to a weight of {name} that is the same as A's without it.",
            "If A is the merge, B has the adapter applied twice: load it on the base model. "
            "Else give A the adapter too.",
        )
    if share.parts:
        return _cause(f"A's weight of {name} holds only a part of the update of B's adapter.", _TARGETS)
    return _scaled(
        f"Going by A's, B's weight of {name}", 1 / share.factor, share.noise / share.factor**2, kind, True
    )


def dropped_rows(name: str, rows: range, absent: bool) -> Cause:
    tokens = f"token {rows[0]:,}" if len(rows) == 1 else f"tokens {rows[0]:,} to {rows[-1]:,}"
    how = "lacks the rows" if absent else "has other values in the rows"
    return _cause(f"B's weight of {name} {how} that the adapter added, for {tokens}.", _TOKENS)


def not_adapted(name: str, rank: int) -> Cause:
    return _cause(
        f"B's adapter leaves the weight of {name} alone, and A's differs from it by a matrix of rank {rank} or "
        "less, as by an update that B lacks.",
        _TARGETS,
    )


def _scaled(subject: str, factor: float, noise: float, kind: Update, is_wrong_kind: bool = False) -> Cause:
    """With `is_wrong_kind`, the numbers of `kind` are those of the update that is wrong."""
    tolerance = _CLOSE * abs(factor) + SIGMAS * noise / 2
    likely = [words for due, words in _mistakes(kind, is_wrong_kind) if abs(factor - due) <= tolerance]
    if kind.alpha and factor > 0:
        used, due = (kind.alpha, kind.alpha / factor) if is_wrong_kind else (kind.alpha * factor, kind.alpha)
        likely.append(f"lora_alpha is {_factor(used)} and not {_factor(due)}")
    reasons = f", as when {', or '.join(likely)}" if likely else ""
    return _cause(f"{subject} holds the adapter's update {_factor(factor)} times{reasons}.", _SCALING)


def _mistakes(kind: Update, is_wrong_kind: bool) -> Iterator[tuple[float, str]]:
    yield 2.0, "the adapter is applied twice"
    if kind.rank < 2 or not kind.alpha:
        return
    root = kind.rank**0.5
    is_stabilised = abs(kind.scale * root / kind.alpha - 1) < _CLOSE
    if is_stabilised == is_wrong_kind:
        yield root, f"alpha is divided by the root of the rank {kind.rank} (use_rslora) and not by the rank"
    else:
        yield 1 / root, f"alpha is divided by the rank {kind.rank} and not by its root (use_rslora)"
    if kind.scale and not is_wrong_kind:
        yield 1 / kind.scale, f"the scaling of {_factor(kind.scale)} is left out"


def _is_none(share: Share) -> bool:
    return not share.parts and abs(share.factor) <= SIGMAS * share.noise + 0.003


def _factor(value: float) -> str:
    return f"{round(value, 3) + 0:.3g}"


def _cause(evidence: str, advice: str) -> Cause:
    return Cause(kind="weights", evidence=evidence, advice=advice)
