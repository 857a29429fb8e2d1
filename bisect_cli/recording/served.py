"""What is sent to a server, and the trusted side on the tokens that the server then chose."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bisect_cli.case.types import Prompt
from bisect_cli.errors import refused
from bisect_cli.judge.logprobs import listing, shared_steps
from bisect_cli.judge.served import Followed
from bisect_cli.recording import requests
from bisect_cli.recording.sources import Source
from bisect_cli.recording.texts import natural_text
from bisect_hooks.core.engine import Tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.core.recording import Job
from bisect_hooks.core.replies import Choice, Reply, Token
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import UNWATCHED, Description, Note, Output, Request, Site, Tokens
from bisect_hooks.engines.server.base import Input, Server
from bisect_hooks.text import load_tokenizer


@dataclass(frozen=True)
class Sent:
    """One request as a server gets it."""

    given: Input
    ids: Tokens | None = None  # what the server runs on, where that is known


def sent_to(server: Server, prompt: Prompt, ids: Tokens | None = None, text: str | None = None) -> Sent:
    """`ids` and `text` are the trusted side's, for a prompt that the user did not write out."""
    takes_ids, written = server.description.takes_ids, requests.text_of(prompt)
    if written is None:
        ids = ids or prompt.token_ids
        if ids is None:
            assert prompt.length is not None
            own = server.tokenize(natural_text(prompt.length)) if takes_ids else None
            ids = own and own[: prompt.length]
            text = " ".join(natural_text(prompt.length).split()[: prompt.length])
        if ids and (takes_ids or text is None):
            return Sent(ids, ids)
        written = text or ""
    own = server.tokenize(written)
    if own == ():
        raise refused(
            f"Of one request, {server.description.noun} makes no tokens. Give a prompt that is not empty."
        )
    return Sent(own if own and takes_ids else written, own)


class Model:
    """The trusted side, when it is an engine or a trace."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._after_running: Description | None = None

    @property
    def notes(self) -> Sequence[Note]:
        """Some are known only after a run, such as that a setting was never read."""
        return (self._after_running or self.source.description).notes

    def pieces(self, ids: Sequence[int]) -> list[str]:
        if self.source.live:
            return self.source.runner.pieces(ids) or []
        return list(self._tokenizer_of_trace.pieces(ids)) if self._tokenizer_of_trace else []

    @functools.cached_property
    def _tokenizer_of_trace(self) -> Tokenizer | None:
        checkpoint = self.source.checkpoint
        return load_tokenizer(checkpoint.folder) if checkpoint else None

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        spec = self.source.description.spec
        return self.pieces(range(spec.vocab)) if spec else []

    def default(self, key: str, otherwise: Any) -> Any:
        """A number that the checkpoint itself sets for generation."""
        folder = self.source.runner.model if self.source.live else None
        for name in ("generation_config.json", "config.json") if folder else ():
            with suppress(Refusal):
                if folder and isinstance(value := read_json(folder / name).get(key), int | float):
                    return value
        return otherwise

    def text_for(self, ids: Tokens) -> str | None:
        """A text that the model's tokenizer turns into these very ids."""
        if not (self.source.live and (pieces := self.pieces(ids))):
            return None
        texts = []
        for whole in ("".join(pieces), "".join(pieces[1:])):  # the tokenizer may add the first token itself
            texts += [whole, whole.removeprefix(" ")]
        again = self.source.runner.encode(texts)
        return next((text for text, encoded in zip(texts, again) if encoded == ids), None)

    def in_ids(self, reply: Reply) -> Reply:
        """Up to the first token that the model does not have. Of two with one text, the first is a lone byte."""
        spec, choices = self.source.description.spec, []

        def id_of(token: Token | None) -> int | None:
            if isinstance(token, str):
                return self._ids.get(token)
            return token if token is not None and 0 <= token < (spec.vocab if spec else np.inf) else None

        for choice in reply.choices:
            top: dict[Token, float] = {
                id: value for name, value in choice.top.items() if (id := id_of(name)) is not None
            }
            # A token that was not recognised may be one that the model expects.
            all_known = all(isinstance(name, int) or name in self._ids for name in choice.top)
            rest = choice.rest if all_known else None
            choices.append(replace(choice, token=id_of(choice.token), top=top, rest=rest))
            if choices[-1].token is None:
                break
        return replace(reply, choices=tuple(choices))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: id for id, piece in enumerate(self.vocabulary) if piece and "\ufffd" not in piece}

    def follow(self, asked: Sequence[tuple[int, Tokens, Reply]]) -> list[Followed]:
        """For each request's number, the ids that the server ran on, and its reply in ids."""
        if self.source.recording:
            return [self._follow_trace(self.source.recording, *one) for one in asked]
        if not asked:
            return []
        shells = [
            Followed(number, ids, reply.prompt_choices + reply.choices, (), len(reply.prompt_choices))
            for number, ids, reply in asked
        ]
        trace = force(self.source, shells)
        self._after_running = trace.manifest.description
        return [
            _filled(shell, logits_of(trace, index, 0), trace.output(index, 0).tokens)
            for index, shell in enumerate(shells)
        ]

    def _follow_trace(self, trace: Trace, number: int, ids: Tokens, reply: Reply) -> Followed:
        """A recording cannot follow, so it counts for as long as the server chose its tokens."""
        line = requests.work_of(trace, None).lines[number]
        fed = [Choice(token, {}) for token in trace.fed(line.request, line.sequence)]
        logits = logits_of(trace, line.request, line.sequence) if ids == line.prompt else []
        shell = Followed(number, ids, reply.choices[: min(shared_steps(fed, reply.choices), len(logits))], ())
        return _filled(shell, logits, trace.output(line.request, line.sequence).tokens)

    def generate(self, prompts: Sequence[Tokens], steps: int) -> tuple[list[Output], Trace]:
        asked = tuple(Request(index, (ids,), steps) for index, ids in enumerate(prompts))
        trace = self.source.record(Job(asked, UNWATCHED))
        self._after_running = trace.manifest.description
        return [trace.output(index, 0) for index in range(len(asked))], trace


def force(source: Source, followed: Sequence[Followed]) -> Trace:
    """A step for each row."""
    asked = []
    for index, one in enumerate(followed):
        start = len(one.prompt) - one.scored
        asked.append(Request(index, (one.tokens[:start],), len(one.listed), ((*one.tokens[start:], 0),)))
    return source.record(Job(tuple(asked), UNWATCHED))


def logits_of(trace: Trace, request: int, sequence: int) -> list[np.ndarray]:
    found: list[Any] = []
    while (rows := trace.read(Site(request, sequence, len(found), None, "logits"))) and len(rows.values):
        found.append(rows.values[-1])
    return found


def _filled(shell: Followed, logits: Sequence[np.ndarray], own: Tokens) -> Followed:
    expected = tuple(listing(*row) for row in zip(logits, shell.listed, own))
    return replace(shell, expected=expected, peaks=tuple(float(row.max()) for row in logits[: len(expected)]))
