"""What the two sides said, cut where they part, for every view to mark in its own way."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from bisect_cli.judge.tokens import first_difference
from bisect_cli.report.model import Generation, Report, RequestReport
from bisect_cli.report.text import joined, listed, number, quoted


@dataclass(frozen=True)
class MarkedText:
    before: str
    marked: str = ""  # the first different token, with its repeats
    after: str = ""

    @property
    def whole(self) -> str:
        return self.before + self.marked + self.after


def in_focus(report: Report) -> list[tuple[int, RequestReport]]:
    """Numbered requests: the first finding's, then those whose outputs differ, then the rest."""
    first = report.first.request if report.first else None

    def rank(numbered: tuple[int, RequestReport]) -> tuple[bool, bool]:
        index, request = numbered
        return index != first, parting_step(request) is None

    return sorted(enumerate(report.requests), key=rank)


def parting_step(request: RequestReport) -> int | None:
    if request.parting:
        return max(request.parting.step, 0)
    a, b = request.a.tokens, request.b.tokens
    return first_difference(a, b) if a and b else None


def parting(request: RequestReport) -> str | None:
    step = parting_step(request)
    if step is None:
        return None
    if request.parting and request.parting.near_tie:
        margin = number(request.parting.margin, missing="little")
        return f"they part at step {step}, a near tie: A prefers its token by {margin} in logits"
    return f"first different token, at step {step}"


def prompt(request: RequestReport) -> str:
    pieces = request.a.prompt_pieces or request.b.prompt_pieces
    if request.files:  # each stands for hundreds of equal tokens, and a model may read no text beside it
        runs = [(piece, len(list(same))) for piece, same in groupby(pieces)]
        text = joined(f"{piece} x{count} " if count > 3 else piece * count for piece, count in runs)
        return f"[{listed(request.files, 4)}] {text}".rstrip()
    return joined(pieces) if pieces else _fold(_ids(request.token_ids)).strip()


def said(request: RequestReport) -> dict[str, MarkedText]:
    """By the side's letter. Empty when neither side generated."""
    step = parting_step(request)
    sides = {"A": request.a, "B": request.b}
    if not any(side.tokens or side.text for side in sides.values()):
        return {}
    # Text beside ids could not be compared by eye, so one side without a tokenizer puts both in ids.
    as_ids = any(side.tokens and not side.pieces and side.text is None for side in sides.values())
    return {letter: _said(side, step, as_ids) for letter, side in sides.items()}


def _said(side: Generation, step: int | None, as_ids: bool) -> MarkedText:
    pieces = _ids(side.tokens) if as_ids else _pieces(side)
    if not pieces:
        return MarkedText(side.text or "(no output)")
    if step is None or step >= len(pieces):
        return MarkedText(_fold(pieces))
    end = next((n for n in range(step, len(pieces)) if pieces[n] != pieces[step]), len(pieces))
    if not _folds(pieces[step], end - step):
        end = step + 1
    marked, after = _fold(pieces[step:end]), _fold(pieces[end:])
    gap = " " if end > step + 1 and after and not after.startswith(" ") else ""
    return MarkedText(_fold(pieces[:step]), marked, gap + after)


def _pieces(side: Generation) -> list[str]:
    """A character that is split over tokens is whole only in the text, which is then the better reading."""
    broken = side.text and "\ufffd" not in side.text and any("\ufffd" in piece for piece in side.pieces)
    return [] if broken else side.pieces


def _ids(tokens: list[int]) -> list[str]:
    return [f" {token}" for token in tokens]


def _folds(piece: str, count: int) -> bool:
    """Only where it saves room: the zeros of 10000 are no repetition."""
    return count >= 4 and max(len(piece), 1) * count > len(piece) + 6


def _fold(pieces: list[str]) -> str:
    parts: list[str] = []
    folded = False
    for piece, group in groupby(pieces):
        count = len(list(group))
        follows_fold, folded = folded, _folds(piece, count)
        part = f"{piece if piece.strip(' ') else quoted(piece)} x{count}" if folded else piece * count
        gap = parts and (folded or follows_fold) and not part.startswith(" ")
        parts.append(f" {part}" if gap else part)
    return joined(parts)
