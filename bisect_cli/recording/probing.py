"""Asks a server each request, and then the same again in the ways that must not change its answer."""

from __future__ import annotations

import random
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from bisect_cli.judge.logprobs import typical
from bisect_cli.judge.probes import Probe
from bisect_cli.progress import Progress
from bisect_cli.recording.texts import natural_text
from bisect_hooks.core.replies import Reply
from bisect_hooks.engines.server.base import Input, Server, is_ids

PREFILLS = 6  # steps of a request that are computed again as a prefill
HIT_STEPS = 4  # a wrong hit shows at once
SCORED = 32  # last tokens of a prompt whose log-probabilities are asked for,
LONGEST_SCORED = 512  # in prompts up to this long: a server needs all its logits in memory for that
MOST_VOTERS = 9  # replies among which the usual one is sought
LEAST_PADDED = 128  # tokens, which any server has room for
TEMPTATIONS = 3  # prompts made to bring out a penalty,
LONGEST_TEMPTING = 24  # of up to this many tokens: cheap, and inside the 64 that a penalty usually counts


class Probing:
    def __init__(
        self, server: Server, inputs: Sequence[Input], steps: int, concurrency: int, progress: Progress
    ) -> None:
        self._server, self._inputs, self._steps = server, inputs, steps
        self._concurrency, self._progress = concurrency, progress
        self._controls = server.description.controls_cache
        longest = max(range(len(inputs)), key=lambda number: len(str(inputs[number])))
        self.probed = sorted({0, longest})
        self._hits: list[list[Reply]] = [[] for _ in inputs]  # [request]: with the cache allowed
        self._alone: list[list[Reply]] = [[] for _ in inputs]
        self._loaded: list[list[Reply]] = [[] for _ in inputs]
        self._others: list[Probe] = []

    def ask(self, rounds: int, scored: bool = False) -> None:
        """Each round sends every request once more, in each way."""
        for round in range(rounds):
            which = f", round {round + 1} of {rounds}" if rounds > 1 else ""
            self._progress(f"Asking {self._server.description.noun}{which}", None)
            # In order, and first of all, so that a series and what earlier traffic left in the cache are met.
            for number, given in enumerate(self._inputs if self._controls else ()):
                self._hits[number].append(
                    self._server.complete(given, min(self._steps, HIT_STEPS), cache=True)
                )
            for number, given in enumerate(self._inputs):
                can_score = scored and is_ids(given) and len(given) <= LONGEST_SCORED
                rows = min(len(given) - 1, SCORED) if can_score else 0
                self._alone[number].append(self._server.complete(given, self._steps, False, rows))
            gives_logprobs = any(one.top for one in self._alone[0][0].choices)
            for number in self.probed if gives_logprobs else ():
                self._others += [*self._prefills(number), *self._cache_probes(number)]
            if self._concurrency > 1:
                self._ask_together()

    def usual(self, number: int) -> Reply:
        """The reply that is nearest to the others: the first may be the odd one."""
        voters = self._alone[number][:MOST_VOTERS]

        def apart(reply: Reply) -> float:
            return float(
                np.median([typical(Probe("repeat", number, reply, other).distances) for other in voters])
            )

        return min(voters, key=apart) if len(voters) > 2 else voters[0]

    def probes(self) -> list[Probe]:
        found = list(self._others)
        for number in range(len(self._inputs)):
            usual = self.usual(number)
            found += [Probe("cache", number, usual, reply) for reply in self._hits[number]]
            found += [
                Probe("repeat", number, usual, reply) for reply in self._alone[number] if reply is not usual
            ]
            found += [Probe("load", number, usual, reply) for reply in self._loaded[number]]
        return [probe for probe in found if probe.compared]

    def temptations(self) -> Iterator[Reply]:
        """Narrow choices early in the first request, each with its winner put into the prompt, for a penalty to tip."""
        given: Any = self._inputs[0]
        usual = self.usual(0)
        if not (is_ids(given) and any(len(choice.top) > 1 for choice in usual.choices)):
            return
        ids = (_continued(given, usual, len(usual.choices)) or given)[:LONGEST_TEMPTING]
        margins: dict[Any, float] = {}  # by the prompt with its winner
        for length in {*np.linspace(min(2, len(ids)), len(ids), PREFILLS, dtype=int).tolist()}:
            before = ids[:length]
            for choice in self._server.complete(before, 1, cache=False).choices:
                ranked = sorted(choice.top, key=choice.top.__getitem__, reverse=True)
                if others := [token for token in ranked[1:] if token not in before]:  # not penalised as well
                    tempting = (before[0], ranked[0], *before[1:])
                    margins[tempting] = choice.top[ranked[0]] - choice.top[others[0]]
        for tempting in sorted(filter(is_ids, margins), key=margins.__getitem__)[:TEMPTATIONS]:
            yield self._server.complete(tempting, 1, cache=False)

    def _prefills(self, number: int) -> Iterator[Probe]:
        given, decoded = self._inputs[number], self._alone[number][-1]
        count, again = len(decoded.choices), {}
        for step in sorted({*np.linspace(1, count - 1, PREFILLS, dtype=int).tolist()}) if count > 1 else ():
            if (longer := _continued(given, decoded, step)) is None:
                continue
            reply = self._server.complete(longer, 1, cache=False)
            length = decoded.prompt_length or 0
            same_tokens = is_ids(longer) or reply.prompt_length == length + step
            if same_tokens and reply.choices and (reply.cached or 0) <= length:
                again[step] = reply.choices[0]
        if again:
            expected = replace(decoded, choices=tuple(again.values()))
            got = replace(decoded, choices=tuple(decoded.choices[step] for step in again))
            yield Probe("prefill", number, expected, got, steps=tuple(again), retokenized=not is_ids(given))

    def _cache_probes(self, number: int) -> Iterator[Probe]:
        given: Any = self._inputs[number]
        steps, ask = min(self._steps, HIT_STEPS), self._server.complete
        if not (self._controls and is_ids(given)):
            # No cache can hold a prompt that nobody has sent.
            if (unseen := _with_start(given, f"{secrets.randbelow(10**9)}. ")) is not None:
                miss, hit = ask(unseen, steps, False), ask(unseen, steps, True)
                yield Probe(
                    "cache" if (hit.cached or 0) > (miss.cached or 0) else "repeat", number, miss, hit, 1
                )
            return
        # Prompts that share their end with the request, which a cache must not take for the same.
        cut = max(len(given) // 4, 1)
        start = max(cut - 4, 0)  # new in each round, or the cache would hold the right answer from the last
        changed = (*given[:start], *random.choices(given, k=cut - start), *given[cut:])
        # Values that were cached after a long run of one token are far from those without it.
        length = max(len(given), LEAST_PADDED)
        head, end = changed[:cut], changed[cut:][-(length // 2) :]
        padding = [random.choice(given)] * (length - len(head) - len(end))
        ask((*head, *padding, *end), 1, True)
        asked = list(dict.fromkeys([(*head, *end), changed])) + [given]
        hits = [ask(prompt, steps, True) for prompt in asked]
        misses = {prompt: ask(prompt, steps, False) for prompt in asked}
        for variant, (prompt, hit) in enumerate(zip(asked, hits), 1):
            yield Probe("cache", number, misses[prompt], hit, variant)

    def _ask_together(self) -> None:
        """Every request at least once. Of any further places, half go to other prompts of other lengths."""
        count = len(self._inputs)
        asked: list[tuple[int | None, Input]] = list(enumerate(self._inputs))
        for place in range(self._concurrency - count):
            number = place // 2 % count
            given = self._inputs[number]
            asked.append((number, given) if place % 2 else (None, _another(given, place // 2)))
        with ThreadPool(self._concurrency) as threads:
            replies = threads.map(lambda one: self._server.complete(one[1], self._steps, False), asked, 1)
        for (owner, _), reply in zip(asked, replies):
            if owner is not None:
                self._loaded[owner].append(reply)


def _continued(given: Any, decoded: Reply, step: int) -> Any:
    """The prompt with the reply's first tokens. None where they cannot be sent."""
    before = decoded.choices[:step]
    if is_ids(given):
        return (*given, *decoded.tokens[:step]) if is_ids(decoded.tokens[:step]) else None
    if isinstance(given, str) and all(
        one.piece and one.token is not None and not one.stops for one in before
    ):
        return given + "".join(one.piece for one in before)
    return None


def _with_start(given: Any, start: str) -> Any:
    """A text or a conversation with this before its first words. None for any other prompt."""
    if isinstance(given, str):
        return start + given
    if isinstance(given, Mapping):
        messages = _with_start(given["messages"], start)
        return messages and {**given, "messages": messages}
    if is_ids(given) or not isinstance(given[0].get("content"), str):
        return None
    return [{**given[0], "content": start + given[0]["content"]}, *given[1:]]


def _another(given: Any, index: int) -> Input:
    """Never much longer than the request, so that it fits where that does."""
    if is_ids(given):
        return given[::-1][: max(len(given) * (1 + index % 3) // 4, 1)]
    return _with_start(given, " ".join(natural_text(20).split()[: 3 + index % 12]) + ". ") or given
