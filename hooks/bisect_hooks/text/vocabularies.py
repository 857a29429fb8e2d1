"""Text to ids and back, with no start token and no template: one class for each library."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

from bisect_hooks.text.libraries import need

SPACE = "\u2581"  # how sentencepiece spells a space
# Protobuf merges what is appended: normalizer_spec { add_dummy_prefix: false, remove_extra_whitespaces: false }
_KEEP_SPACES = bytes.fromhex("1a04 1800 2000")


@dataclass(frozen=True)
class Added:
    """A token that is found in the text as a whole, before the rest is split."""

    content: str
    id: int | None = None
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False


class Vocabulary(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def token(self, id: int) -> str | None: ...

    def id(self, token: str) -> int | None: ...


def tokenizers_library() -> Any:
    return need("tokenizers", "tokenizers<1")


class JsonVocabulary:
    def __init__(self, inner: Any, added: Sequence[Added] = ()) -> None:
        self._inner = inner
        # A tokenizer.json keeps whatever padding and truncation were on when it was saved.
        inner.no_padding()
        inner.no_truncation()
        known = {token.content for token in inner.get_added_tokens_decoder().values()}
        make = tokenizers_library().AddedToken
        inner.add_tokens(
            [
                make(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in added
                if token.content not in known
            ]
        )

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def token(self, id: int) -> str | None:
        return self._inner.id_to_token(id) if 0 <= id < 2**32 else None

    def id(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """The ids, with those that the file puts round a pair, and each one's type."""
        encoding = self._inner.encode(first, second)
        return encoding.ids, encoding.type_ids

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the file itself puts before and after a prompt."""
        encoding = self._inner.encode("a")
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


class SentencePieceVocabulary:
    """`prefix` says which stretches of text get a leading space.

    `own` leaves it to the model; `first`, `always` and `never` are transformers' three ways.
    """

    def __init__(self, data: bytes, added: Sequence[Added] = (), prefix: str = "own") -> None:
        library = need("sentencepiece", "sentencepiece>=0.2")
        self._own = library.SentencePieceProcessor(model_proto=data)
        self._exact = library.SentencePieceProcessor(model_proto=data + _KEEP_SPACES)
        self._size = self._own.get_piece_size()
        self._prefix = prefix

        # sentencepiece never finds its control tokens in text, but chat templates write them there.
        ids = list(range(self._size))
        marks = zip(ids, self._own.is_control(ids), self._own.is_unknown(ids))
        self._added = {
            (piece := self._own.id_to_piece(n)): Added(piece, n) for n, *special in marks if any(special)
        }
        self._beyond: dict[int, str] = {}
        for token in added:
            id = self.id(token.content) if token.id is None else token.id
            id = max([self._size - 1, *self._beyond]) + 1 if id is None else id
            self._added[token.content] = Added(token.content, id, token.lstrip, token.rstrip)
            if id >= self._size:
                self._beyond[id] = token.content
        self._whole: Mapping[int | None, str] = {token.id: text for text, token in self._added.items()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def special_tokens(self) -> dict[str, str]:
        ids = {"bos_token": self._own.bos_id(), "eos_token": self._own.eos_id()}
        return {name: self._own.id_to_piece(id) for name, id in ids.items() if id >= 0}

    def encode(self, text: str) -> list[int]:
        parts = self._pattern.split(text)  # plain text at even places, added tokens at odd ones
        ids: list[Any] = []
        for place, part in enumerate(parts):
            if place % 2:
                ids.append(self._added[part].id)
                continue
            if place and self._added[parts[place - 1]].rstrip:
                part = part.lstrip()
            if place + 1 < len(parts) and self._added[parts[place + 1]].lstrip:
                part = part.rstrip()
            if part:
                ids += self._encode_plain(part, first=place == 0)
        return ids

    def _encode_plain(self, text: str, first: bool) -> list[int]:
        if self._prefix == "own":
            return self._own.encode(text)
        spaced = self._prefix == "always" or (self._prefix == "first" and first)
        return self._exact.encode(" " + text if spaced and not text.startswith((" ", SPACE)) else text)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(
            "".join(self._whole[id] for id in run) if whole else self._exact.decode(list(run))
            for whole, run in groupby(ids, self._whole.__contains__)
        )

    def token(self, id: int) -> str | None:
        return self._own.id_to_piece(id) if 0 <= id < self._size else self._beyond.get(id)

    def id(self, token: str) -> int | None:
        if token in self._added:
            return self._added[token].id
        id = self._own.piece_to_id(token)
        return id if self._own.id_to_piece(id) == token else None
