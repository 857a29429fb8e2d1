"""Decoding and scoring by token ids, on a library that takes and gives only text.

Each question gets a session of its own: after a second scoring in one session, or a rewind, the scores are wrong.

The GPU backend has a race. A thread prepares the commands of the step after next while the next step binds its
buffers, so on a busy machine the third decode step or prefill chunk in a row, or a later one, now and then runs on
the wrong cache.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any, TypeVar

import litert_lm
import numpy as np

from bisect_hooks.core.types import Tokens

BROKEN = "\ufffd"  # what the library writes for a part of a character
_FURTHEST_BORDER = 8  # tokens at a context's end that may be scored, if no prefill can end after them
_SAFE_STEPS = 2  # a session's first steps, whose commands the GPU backend prepares as they are needed
# A question is repeated until one reply is this far ahead. A race seldom gives the same wrong reply twice.
_LEAD, _MOST_TRIES = 3, 15

T = TypeVar("T")


class Sessions:
    def __init__(self, engine: Any, races: bool) -> None:
        self.engine, self._races = engine, races
        start = engine.bos_token_id
        self.start: Tokens = () if start is None else (start,)  # every session begins with it

    def tokenize(self, text: str) -> Tokens:
        return tuple(self.engine.tokenize(text)) if text else ()

    def text(self, ids: Sequence[int]) -> str:
        try:
            return self.engine.detokenize(list(ids))
        except (RuntimeError, UnicodeDecodeError):
            return BROKEN

    def spelling(self, ids: Tokens) -> str | None:
        """A text of which the library makes these very ids."""
        text = self.text(ids)
        return next((one for one in (text, text.removeprefix(" ")) if self.tokenize(one) == ids), None)

    def parts(self, ids: Tokens) -> list[tuple[Tokens, str]]:
        """As many of the first ids as can be spelt, in runs. A model may write tokens that its tokenizer would join."""
        found = []
        while ids:
            again = self.tokenize(self.text(ids))
            same = next((n for n, (one, other) in enumerate(zip(ids, again)) if one != other), len(ids))
            runs = (ids[:end] for end in (len(ids), same, *range(1, 5)) if end)
            part = next(((run, text) for run in runs if (text := self.spelling(run)) is not None), None)
            if part is None:
                break
            found.append(part)
            ids = ids[len(part[0]) :]
        return found

    def prefill_for(self, ids: Tokens) -> list[str] | None:
        """The texts that give a session these ids. The library tokenizes each by itself."""
        if ids[: len(self.start)] != self.start:
            return None
        parts = self.parts(ids[len(self.start) :])
        whole = len(self.start) + sum(len(run) for run, _ in parts) == len(ids)
        return [text for _, text in parts] if whole and parts else None

    def decode(self, prefill: list[str], most: int) -> tuple[list[str], list[int]]:
        """The usual greedy answer as it is streamed, and for each other one the chunk at which it left that.

        A chunk is one token or more.
        """
        usual, *others = self._replies(lambda: self._decode(prefill, most))
        return list(usual), [len(commonprefix([usual, other])) for other in others if other != usual]

    def scores(self, context: Tokens, targets: Tokens) -> list[float]:
        """The log-probability of each target after those before it, for as many as can be spelt."""
        length = _SAFE_STEPS if self._races else max(len(targets), 1)
        found: list[float] = []
        for start in range(0, len(targets), length):
            found += self.scores_in_one_run(context + targets[:start], targets[start : start + length])
            if len(found) < start + length:
                break
        return found

    def scores_in_one_run(self, context: Tokens, targets: Tokens) -> list[float]:
        """Every target is decoded after one prefill, and so rounded as in an answer."""
        for border in range(len(context), max(len(context) - _FURTHEST_BORDER, 0), -1):
            if self._prefill_to_score(context[:border]) is not None:
                break
        else:
            return []
        done, found = context[:border], []
        for run, text in self.parts(context[border:] + targets):
            prefill = self._prefill_to_score(done)
            if prefill is None:
                break
            usual, *_ = self._replies(functools.partial(self._raw_scores, prefill, text))
            found += usual[: len(run)]
            done += run
        return found[len(context) - border :]

    @functools.cached_property
    def scoring_loses_a_token(self) -> bool:
        """In some releases a scoring runs without the prefill's second-to-last token. Decoding does not."""
        first, second = (self._raw_scores(["a", middle, "c"], "d") for middle in ("b", "7"))
        return np.array_equal(first, second, equal_nan=True)

    def _prefill_to_score(self, context: Tokens) -> list[str] | None:
        if not self.scoring_loses_a_token:
            return self.prefill_for(context)
        # With its last token twice, what is lost is the copy.
        before = [] if context == self.start else self.prefill_for(context)
        last = self.spelling(context[-1:])
        return None if before is None or last is None else [*before, last]

    def _replies(self, ask: Callable[[], T]) -> list[T]:
        """One reply, or several where a race can change it. The usual one is the first."""
        if not self._races:
            return [ask()]
        replies: list[T] = []
        counts: Counter[str] = Counter()  # by their text, in which NaN equals NaN
        while len(replies) < _MOST_TRIES:
            replies.append(ask())
            counts[repr(replies[-1])] += 1
            first, second, *_ = [*sorted(counts.values(), reverse=True), 0]
            if first - second >= _LEAD:
                break
        return sorted(replies, key=lambda reply: -counts[repr(reply)])

    def _decode(self, prefill: list[str], most: int) -> tuple[str, ...]:
        with self._session(prefill, most) as session:
            return tuple(response.texts[0] for response in session.run_decode_async())

    def _raw_scores(self, prefill: list[str], target: str) -> list[float]:
        with self._session(prefill, None) as session:
            return list(session.run_text_scoring([target], True).token_scores[0])

    def _session(self, prefill: list[str], most: int | None) -> Any:
        session = self.engine.create_session(
            apply_prompt_template=False,
            max_output_tokens=most,
            sampler_config=litert_lm.SamplerConfig(top_k=1),
        )
        session.run_prefill(prefill)
        return session
