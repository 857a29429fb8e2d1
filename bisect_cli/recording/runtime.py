"""An engine that shows no tensors, asked as a server is. It runs in its own worker, and scores any token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bisect_cli.judge.served import TIE, Followed
from bisect_cli.recording.served import Model, force, logits_of
from bisect_cli.recording.sources import Source
from bisect_hooks.core.engine import Chat, Messages
from bisect_hooks.core.replies import Answer, Choice, Reply, ServerDescription
from bisect_hooks.core.types import Note, Tokens
from bisect_hooks.core.wire import from_json
from bisect_hooks.engines.server.base import Input, Server, is_ids
from bisect_hooks.engines.server.formats import rounding_of

RIVALS = 4  # of the trusted side's likeliest tokens, scored at a step beside the chosen one
RIVALS_BUDGET = 8192  # tokens prefilled for them in one request: each rival takes a prefill of its own


class Runtime(Server):
    def __init__(self, source: Source, same_weights: bool) -> None:
        """With `same_weights` the other side runs the same file, so their format explains no distance."""
        self._source, settings = source, source.side.settings
        own = from_json(ServerDescription, source.runner.question("as_server", "describing the model"))
        rounding = rounding_of(settings["format"]) if "format" in settings else own.rounding
        if rounding and same_weights:
            rounding = replace(rounding, weights="float32", head=None)
        self.description = replace(own, rounding=rounding, noun=own.kind)
        self.odd_steps: dict[Tokens, tuple[int, ...]] = {}  # by prompt, where repeated answers differed

    def tokenize(self, prompt: str | Messages | Chat) -> Tokens:
        return self._source.runner.encode([prompt])[0]

    def complete(self, prompt: Input, steps: int, cache: bool, scored: int = 0) -> Reply:
        """A runtime has no connection to guard, and gives all its steps at once."""
        return self._complete(prompt, steps, cache, scored)

    def _complete(self, prompt: Input, steps: int, cache: bool, scored: int) -> Reply:
        ids: Tokens = prompt if is_ids(prompt) else self.tokenize(prompt)  # type: ignore[assignment, arg-type]
        said = self._source.runner.question("answer", "running the model", prompt=ids, steps=steps)
        answer = from_json(Answer, said)
        self._disclose(*answer.notes)
        self.odd_steps[ids] = self.odd_steps.get(ids, ()) + answer.odd_steps
        choices = [
            Choice(step.token, _listed(step.token, step.logprob), seen=step.seen, stops=step.stops)
            for step in answer.steps
        ]
        start = max(len(ids) - scored, 2)  # a start token alone may have no text to prefill
        [scores] = self._scores([(ids[:start], ids[start:])]) if ids[start:] else [[]]
        inside = [Choice(token, _listed(token, scores[n : n + 1])) for n, token in enumerate(ids[start:])]
        return Reply(tuple(choices), answer.text, len(ids), prompt_choices=tuple(inside))

    def with_rivals(self, model: Model, number: int, ids: Tokens, reply: Reply) -> Reply:
        """The reply, with scores for the tokens that the model finds likeliest. The runtime lists none itself."""
        if not (model.source.live and reply.choices):
            return reply
        shell = Followed(number, ids, reply.choices, ())
        logits, count = logits_of(force(model.source, [shell]), 0, 0), len(reply.choices)
        affordable = min(max(RIVALS_BUDGET // (RIVALS * len(shell.tokens)), 1), count)
        if affordable < count:
            message = (
                f"Other tokens than the chosen one: of a request so long, they were scored at {affordable}"
            )
            self._disclose(Note("sampling", f"{message} of {count} steps."))
        choices = list(reply.choices)
        for step in np.linspace(0, count - 1, affordable, dtype=int).tolist():
            chosen, before = choices[step], shell.tokens[len(ids) : len(ids) + step]
            likeliest = np.argsort(-logits[step])[: RIVALS + 1].tolist()
            rivals = [token for token in likeliest if token != chosen.token][:RIVALS]
            top = dict(chosen.top)
            for rival, score in zip(rivals, self._scores([(ids + before, (rival,)) for rival in rivals])):
                if score and chosen.token in chosen.top and score[0] > chosen.top[chosen.token] + TIE:
                    # The choice was made while decoding, which may round otherwise than a prefill.
                    asked = {"prompt": ids, "before": before, "rival": rival, "chosen": chosen.token}
                    lead = self._source.runner.question("lead", "scoring tokens", **asked)
                    score = [] if lead is None else [chosen.top[chosen.token] + lead]
                top |= _listed(rival, score)
            choices[step] = replace(chosen, top=top)
        return replace(reply, choices=tuple(choices))

    def _scores(self, asked: Sequence[tuple[Tokens, Tokens]]) -> list[list[float]]:
        found = self._source.runner.question("scores", "scoring tokens", asked=asked)
        return [[math.nan if score is None else score for score in scores] for scores in found]

    def _disclose(self, *notes: Note) -> None:
        self.description = replace(
            self.description, notes=tuple(dict.fromkeys(self.description.notes + notes))
        )


def _listed(token: int | None, score: Sequence[float | None]) -> dict[int | str, float]:
    """JSON has no NaN, so it comes as None."""
    if token is None or not score:
        return {}
    return {token: math.nan if score[0] is None else score[0]}
