"""A vocabulary with a model's conventions: its start token and its chat template."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from bisect_hooks.core.engine import Messages
from bisect_hooks.core.errors import Refusal
from bisect_hooks.text.chat import Templates, render_chat
from bisect_hooks.text.partial import escaped
from bisect_hooks.text.vocabularies import (
    Added,
    JsonVocabulary,
    SentencePieceVocabulary,
    Vocabulary,
    tokenizers_library,
)


@dataclass(frozen=True)
class TextTokenizer:
    vocabulary: Vocabulary
    before: Sequence[int] = ()  # around a plain prompt
    after: Sequence[int] = ()
    template: Templates | None = None
    special: Mapping[str, str] = field(default_factory=dict)  # `bos_token` and its like, for the template

    def encode(self, text: str) -> list[int]:
        return [*self.before, *self.vocabulary.encode(text), *self.after]

    def encode_chat(self, messages: Messages, **template_args: Any) -> list[int]:
        if not self.template:
            raise Refusal(
                "The model has no chat template. Give plain text in place of messages or --chat, or name a tokenizer "
                "that has one with -s tokenizer=PATH."
            )
        # The template writes the start token itself, if the model wants one.
        return self.vocabulary.encode(render_chat(self.template, messages, self.special, template_args))

    def decode(self, ids: Sequence[int]) -> str:
        """A model's output layer is often wider than its vocabulary, and a broken model picks any id."""
        return "".join(
            "".join(f"<id {id}>" for id in run) if unknown else self._decode_continuation(list(run))
            for unknown, run in groupby(map(int, ids), lambda id: self.vocabulary.token(id) is None)
        )

    def pieces(self, ids: Sequence[int]) -> list[str]:
        readable = {id: self._piece(id) for id in set(map(int, ids))}
        return [readable[int(id)] for id in ids]

    def _piece(self, id: int) -> str:
        text = self.decode([id])
        token = self.vocabulary.token(id) or text
        return escaped(token) if "\ufffd" in text else text or token

    def _decode_continuation(self, ids: list[int]) -> str:
        """Decoders drop the space that starts a text, so decode after another token."""
        anchor = self.vocabulary.id("a")
        if anchor is not None and (text := self.vocabulary.decode([anchor, *ids])).startswith("a"):
            return text[1:]
        return self.vocabulary.decode(ids)


def from_json_text(
    text: str | bytes,
    start: int | str | None = None,
    template: str | None = None,
    end: int | str | None = None,
) -> TextTokenizer:
    """An embedded tokenizer.json. `start` (an id or a token) precedes plain prompts; `end` is for the template."""
    with readable("The model's tokenizer"):
        source = text if isinstance(text, str) else text.decode("utf-8-sig")
        vocabulary = JsonVocabulary(tokenizers_library().Tokenizer.from_str(source))
    return _embedded(vocabulary, start, end, template, {})


def from_sentencepiece(
    data: bytes, start: int | str | None = None, template: str | None = None, end: int | str | None = None
) -> TextTokenizer:
    """An embedded sentencepiece model. The other arguments are those of `from_json_text`."""
    with readable("The model's tokenizer"):
        added = [Added(token) for token in (start, end) if isinstance(token, str) and token]
        vocabulary = SentencePieceVocabulary(bytes(data), added)
    return _embedded(vocabulary, start, end, template, vocabulary.special_tokens())


def _embedded(
    vocabulary: Vocabulary,
    start: int | str | None,
    end: int | str | None,
    template: str | None,
    special: dict[str, str],
) -> TextTokenizer:
    for name, token in (("bos_token", start), ("eos_token", end)):
        spelt = vocabulary.token(token) if isinstance(token, int) else token
        if spelt:
            special[name] = spelt
    if isinstance(start, str):
        return TextTokenizer(vocabulary, vocabulary.encode(start), (), template, special)
    return TextTokenizer(vocabulary, () if start is None else (start,), (), template, special)


@contextmanager
def readable(what: object) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        reason = (str(error).splitlines() or [type(error).__name__])[0][:120]
        raise Refusal(
            f"{what} cannot be read ({reason}). Download it again, or name another with -s tokenizer=PATH."
        ) from None
