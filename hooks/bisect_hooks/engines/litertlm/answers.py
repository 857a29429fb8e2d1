"""The tokens of a greedy answer, found again in the text that LiteRT-LM streams.

It streams a chunk for each token, with three exceptions. It holds back a part of a character, and a token that may
begin a stop sequence, until the next one. And it never shows the stop sequence that ends an answer.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from bisect_hooks.core.replies import Answer, Step
from bisect_hooks.core.types import Note, Tokens
from bisect_hooks.engines.litertlm.sessions import BROKEN, Sessions


def answer(sessions: Sessions, stops: Sequence[Tokens], prompt: Tokens, count: int, room: int) -> Answer:
    """Up to `count` steps, past end-of-text. `room` is the most tokens that a session can decode up to."""
    steps: list[Step] = []
    notes: list[Note] = []
    odd_steps: list[int] = []
    text, context = "", prompt
    while len(steps) < count and (prefill := sessions.prefill_for(context)) is not None:
        # A few more, so that the limit does not cut off a token that is held back.
        most = min(count - len(steps) + max(map(len, stops), default=1) - 1, room - len(context))
        chunks, odd = sessions.decode(prefill, most)
        odd_steps += [len(steps) + step for step in odd if len(steps) + step < count]
        more = list(_read(sessions, stops, context, chunks))
        tokens = tuple(step.token for step in more if step.token is not None)
        if len(tokens) == len(more) < count - len(steps):
            ending = _ending(sessions, stops, context + tokens, all(step.seen for step in more))
            more += ending
            if swallowed := [step.token for step in ending[:-1] if step.token is not None]:
                what = json.dumps(sessions.text(swallowed), ensure_ascii=False)
                message = f"An app does not get the answer's last {what}: it is a part of a stop sequence."
                notes.append(Note("swallowed", message))
        more = more[: count - len(steps)]
        tokens = tuple(step.token for step in more if step.token is not None)
        scores = sessions.scores(context, tokens)
        steps += [replace(step, logprob=(score,)) for step, score in zip(more, scores)]
        steps += more[len(scores) :]
        text += sessions.text(tokens) if len(tokens) == len(more) else "".join(chunks)
        if len(tokens) < len(more):
            break
        context += tokens
    return Answer(tuple(steps), text, tuple(notes), tuple(odd_steps))


def _read(sessions: Sessions, stops: Sequence[Tokens], context: Tokens, chunks: list[str]) -> Iterator[Step]:
    held = {token: sessions.text([token]) for stop in stops for token in stop[:-1]}
    seen = True
    for chunk in chunks:
        while chunk:
            whole = _tokens_of(sessions, chunk)
            readings = {token: text for token, text in held.items() if text and chunk.startswith(text)}
            if len(whole) == 1:
                readings[whole[0]] = chunk
            if readings:
                tokens: Tokens = (_likeliest(sessions, context, readings),)
                chunk = chunk[len(readings[tokens[0]]) :]
            elif whole:
                tokens, chunk, seen = whole, "", False
            else:
                yield Step(None, seen=False, stops=None)
                return
            yield from (Step(token, seen) for token in tokens)
            context += tokens


def _tokens_of(sessions: Sessions, chunk: str) -> Tokens:
    """Some tokenizers put a space before a text."""
    readings = () if BROKEN in chunk else map(sessions.tokenize, (chunk, chunk.removeprefix(" ")))
    return min((ids for ids in readings if sessions.text(ids) == chunk), key=len, default=())


def _ending(sessions: Sessions, stops: Sequence[Tokens], context: Tokens, seen: bool) -> list[Step]:
    """The stop sequence that ended the answer. It is the likeliest one, if there are several."""
    tokens: Tokens = ()
    while stops and tokens not in stops:
        following = {stop[len(tokens)] for stop in stops if stop[: len(tokens)] == tokens}
        tokens += (_likeliest(sessions, context + tokens, following),)
    if not tokens:
        return [Step(None, seen=False, stops=None)]
    return [Step(token, seen, stops=n == len(tokens)) for n, token in enumerate(tokens, 1)]


def _likeliest(sessions: Sessions, context: Tokens, tokens: Collection[int]) -> int:
    if len(tokens) == 1:
        return next(iter(tokens))
    return max(sorted(tokens), key=lambda token: sessions.scores(context, (token,)))
