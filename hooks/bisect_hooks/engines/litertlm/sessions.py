"""Decoding and scoring by token ids, on a library that takes and gives only text.

Each question gets a session of its own: after a second scoring in one session, or a rewind, the scores are wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import litert_lm
import numpy as np

from bisect_hooks.core.types import Tokens

BROKEN = "\ufffd"  # what the library writes for a part of a character
_FURTHEST_BORDER = 8  # tokens at a context's end that may be scored, if no prefill can end after them


class Sessions:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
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

    def decode(self, prefill: list[str], most: int) -> list[str]:
        """The greedy answer as it is streamed. A chunk is one token or more."""
        with self._session(prefill, most) as session:
            return [response.texts[0] for response in session.run_decode_async()]

    def scores(self, context: Tokens, targets: Tokens) -> list[float]:
        """The log-probability of each target after those before it, for as many as can be spelt."""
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
            found += self._raw_scores(prefill, text)[: len(run)]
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
        before, last = [] if context == self.start else self.prefill_for(context), self.spelling(context[-1:])
        return None if before is None or last is None else [*before, last]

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
