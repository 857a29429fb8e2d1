"""A server's replies beside what they should have been: the tokens that it chose, and where it stopped."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_cli.judge.logprobs import Excess, Limit, distance, distances, typical
from bisect_cli.judge.results import Cause, Finding, Method
from bisect_hooks.core.replies import Choice, Reply
from bisect_hooks.core.types import Tokens

TIE = 0.01  # nats: a server that picks a token this near its best has only rounded
# Nats below the model's best token, for a server that gives only text. 4-bit weights reach about half of it.
TEXT_LIMIT = 4.0
_SAMPLER_ADVICE = "Look for a penalty, a bias or a fixed temperature in {}'s flags and its model's defaults."


@dataclass(frozen=True)
class Followed:
    """One request, with the trusted side on the server's tokens. A row is a position that both have scored."""

    number: int
    prompt: Tokens
    listed: tuple[Choice, ...]  # [row]: the server's
    expected: tuple[Choice, ...]  # [row]: the trusted side's
    scored: int = 0  # the first rows, which lie inside the prompt
    peaks: tuple[float, ...] = ()  # [row]: the model's highest logit

    @property
    def tokens(self) -> Tokens:
        """All that was fed, up to the last row's position."""
        return (*self.prompt, *(int(one.token or 0) for one in self.listed[self.scored : -1]))

    @property
    def distances(self) -> list[float | None]:
        return distances(self.expected, self.listed)

    def position(self, row: int) -> int:
        return len(self.prompt) - 1 - self.scored + row


def logprob_finding(followed: Followed, excess: Excess, method: Method, causes: Sequence[Cause]) -> Finding:
    step = max(excess.row - followed.scored, 0)
    return Finding(
        stage="decode" if step else "prefill",
        request=followed.number,
        step=step,
        tensor="logits",
        position=followed.position(excess.row) if followed.prompt else None,
        side="b" if followed.peaks else None,
        error=excess.error,
        threshold=excess.threshold,
        method=method,
        causes=list(causes),
    )


def _sampling(number: int, length: int | None, step: int, evidence: str, advice: str) -> Finding:
    return Finding(
        stage="sampling",
        request=number,
        step=step,
        tensor="logits",
        position=length - 1 + step if length else None,
        side="b",
        method="exact",
        causes=[Cause(kind="sampling", evidence=evidence, advice=advice)],
    )


def _named(choice: Choice) -> str:
    return json.dumps(choice.piece, ensure_ascii=False) if choice.piece else f"token {choice.token}"


def passed_over(choice: Choice) -> float:
    """How far the chosen token is below the server's own best, at least."""
    if not choice.seen or choice.token is None or not choice.top:
        return 0.0
    own = choice.top.get(choice.token, choice.rest)
    return 0.0 if own is None else max(choice.top.values()) - own


def choice_fault(
    noun: str, number: int, reply: Reply, followed: Followed | None = None, penalty: float = 1.0
) -> Finding | None:
    """`penalty` is the repetition penalty that the model itself asks for, which a server does right to obey."""
    before: set[object] = set(followed.prompt if followed else ())
    steps, repeats = [], []
    for step, choice in enumerate(reply.choices):
        if (gap := passed_over(choice)) > TIE:
            repeated = max(choice.top, key=choice.top.__getitem__) in before
            if not (repeated and followed and gap <= _explained_by(penalty, followed, step)):
                steps.append(step)
                repeats.append(repeated)
        before.add(choice.token)
    if not steps:
        return None
    first = reply.choices[steps[0]]
    evidence = (
        f"At temperature 0 {noun} chose {_named(first)}, though its own log-probabilities put another token "
        f"ahead by {passed_over(first):.3g}. It did so at {len(steps)} of {len(reply.choices)} steps"
        f"{', and each time that token had come before, as with a repetition penalty' if all(repeats) else ''}."
    )
    return _sampling(number, reply.prompt_length, steps[0], evidence, _SAMPLER_ADVICE.format(noun))


def tempted_fault(noun: str, reply: Reply) -> Finding | None:
    """`reply` is to a prompt that was made from the first request, and that holds its own likeliest next token."""
    if not reply.choices or (gap := passed_over(reply.choices[0])) <= TIE:
        return None
    evidence = (
        "In a further prompt, made from this one to bring out a repetition penalty, "
        f"{noun} chose {_named(reply.choices[0])} at temperature 0, though its own log-probabilities put "
        f"another token ahead by {gap:.3g}."
    )
    return _sampling(0, None, 0, evidence, _SAMPLER_ADVICE.format(noun))


def unsteady_fault(noun: str, number: int, length: int, odd_steps: Sequence[int]) -> Finding | None:
    """`odd_steps` holds, for each repetition of a greedy answer that differed, the step at which it did."""
    if not odd_steps:
        return None
    step = min(odd_steps)
    cause = Cause(
        kind="flaky",
        evidence=f"Asked the same again, {noun} gave another greedy answer, in {len(odd_steps)} of its tries.",
        advice="Run it on an idle machine, or on the CPU: a race shows when the machine is busy.",
    )
    return Finding(
        stage="decode" if step else "prefill",
        request=number,
        step=step,
        tensor="logits",
        position=length - 1 + step,
        side="b",
        method="exact",
        causes=[cause],
    )


def _explained_by(penalty: float, followed: Followed, step: int) -> float:
    """The most that the penalty takes from the best logit, with a tenth more for the server's rounding."""
    if step + followed.scored >= len(followed.peaks):
        return math.inf if penalty > 1 else 0.0
    peak = followed.peaks[step + followed.scored]
    return 1.1 * (peak * (1 - 1 / penalty) if peak > 0 else -peak * (penalty - 1))


def stop_fault(noun: str, number: int, reply: Reply, stop_ids: Tokens | None) -> Finding | None:
    for step, choice in enumerate(reply.choices if stop_ids else ()):
        should = choice.token in (stop_ids or ())
        if choice.stops is not None and choice.stops != should:
            what = (
                f"ends the text for the model, but {noun} goes on"
                if should
                else f"ends the text for {noun}, but not for the model"
            )
            advice = f"{'Add it to' if should else 'Take it from'} {noun}'s stop tokens."
            return _sampling(number, reply.prompt_length, step, f"Token {choice.token} {what}.", advice)
        if should:
            break
    return None


def penalty_in_logprobs(noun: str, followed: Followed, limit: Limit) -> Cause | None:
    """Some servers list their log-probabilities after a penalty. Then only tokens that came before are off."""
    for earliest in (0, len(followed.prompt)):  # a penalty may count the prompt's tokens, or not
        others, shifts = [], []
        for row, (expected, listed) in enumerate(zip(followed.expected, followed.listed)):
            before = set(followed.tokens[earliest : followed.position(row) + 1])
            others.append(distance(expected, listed, before))
            moves = {id: listed.top[id] - expected.top[id] for id in listed.top if id in expected.top}
            if level := [move for id, move in moves.items() if id not in before]:
                most = {id: listed.top.get(id, listed.rest) for id in before if id in expected.top}
                shifts += [
                    expected.top[id] + float(np.median(level)) - value
                    for id, value in most.items()
                    if value is not None and (id in listed.top or expected.top[id] > value)
                ]
        closer = typical(others) < typical(followed.distances) / 3 and not limit.excess(others)
        if closer and len(shifts) >= 3 and np.quantile(shifts, 0.2) > -limit.noise and np.median(shifts) > 0:
            evidence = (
                f"Tokens that came before are less likely on {noun}, by {np.median(shifts):.2g} nats, as after a "
                f"penalty. All others are within {typical(others):.2g} nats of the model's."
            )
            return Cause(
                kind="sampling", evidence=evidence, advice=f"Look for a penalty in {noun}'s defaults."
            )
    return None


def text_fault(
    number: int,
    length: int,
    text: str,
    own: Tokens,
    logits: Sequence[np.ndarray],
    pieces: Sequence[str],
    stops: Tokens,
) -> Finding | None:
    """For a server that gives only text: where it leaves the model's own, can any likely token begin the rest?"""
    for step, (token, row) in enumerate(zip(own, logits)):
        piece = pieces[token]
        if step == 0:  # some servers strip an answer
            text, piece = text.lstrip(), piece.lstrip()
        if not text.strip() or "\\x" in piece or text.startswith("\ufffd") or token in stops:
            return None
        if not text.startswith(piece):
            spelt: Mapping[int, str] = {
                id: p.lstrip() if step == 0 else p for id, p in enumerate(pieces[: len(row)])
            }
            # A token that shows as no text, or as part of a character, may have been chosen too.
            possible = [
                id
                for id, p in spelt.items()
                if text.startswith(p) or p.startswith(text) or ("\\x" in p and not text[:2].isascii())
            ]
            gap = float(row.max() - row[possible].max()) if possible else math.inf
            if gap <= TEXT_LIMIT:
                return None
            return Finding(
                stage="decode" if step else "prefill",
                request=number,
                step=step,
                tensor="logits",
                position=length - 1 + step,
                side="b",
                error=gap,
                threshold=TEXT_LIMIT,
                method="fixed",
            )
        text = text[len(piece) :]
    return None
