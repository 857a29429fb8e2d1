"""A bare graph has no config, tokenizer or pooling of its own, and is lent the other side's."""

from __future__ import annotations

from dataclasses import replace

from bisect_cli.case.settings import DEFAULT_ENGINE, default_engine
from bisect_cli.case.types import Case, Side
from bisect_hooks.core.settings import CHECKPOINT
from bisect_hooks.engines import engine_info


def with_lenders(case: Case) -> Case:
    return replace(case, a=_borrowing(case.a, case.b), b=_borrowing(case.b, case.a))


def _borrowing(side: Side, other: Side) -> Side:
    lender = other.settings.get(CHECKPOINT.key) if _borrows(other) else _checkpoint_of(other)
    if not _borrows(side) or CHECKPOINT.key in side.settings or not lender:
        return side
    return replace(side, settings={**side.settings, CHECKPOINT.key: lender})


def _borrows(side: Side) -> bool:
    return side.trace is None and CHECKPOINT in engine_info(side.settings["engine"]).settings


def _checkpoint_of(side: Side) -> str | None:
    """A model that is one file has nothing to lend, and a trace's settings are never obeyed."""
    model = side.settings.get("model")
    return model if model and default_engine(model) == DEFAULT_ENGINE else None
