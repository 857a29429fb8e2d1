"""How long work says what it is doing, without knowing who listens."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[str, float | None], None]  # what is being done, and the share of it that is finished


def silent(what: str, share: float | None) -> None:
    pass
