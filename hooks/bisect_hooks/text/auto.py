"""A tokenizer that transformers made, for any engine that brings one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bisect_hooks.core.engine import Messages
from bisect_hooks.core.errors import Refusal
from bisect_hooks.text.chat import bounded
from bisect_hooks.text.partial import escaped

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "tekken.json", "*.tiktoken")


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


class Auto:
    def __init__(self, tokenizer: Any, template: Callable[..., Any] | None = None) -> None:
        """`template` takes the place of its `apply_chat_template`."""
        self._tokenizer, self._template = tokenizer, template
        self._size = len(tokenizer)  # a model's vocabulary is often padded past it
        self._pieces: dict[int, str] = {}

    def encode(self, text: str) -> Sequence[int]:
        return self._tokenizer(text)["input_ids"]

    def encode_chat(self, messages: Messages, **template_args: Any) -> Sequence[int]:
        if not self._template and not getattr(self._tokenizer, "chat_template", None):
            raise Refusal("The model's tokenizer has no chat template. Give a plain prompt, without --chat.")
        with bounded(messages, template_args):
            text = (self._template or self._tokenizer.apply_chat_template)(
                [dict(message) for message in messages],
                tokenize=False,
                **{"add_generation_prompt": True, **template_args},
            )
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < self._size]
        return self._tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def pieces(self, ids: Sequence[int]) -> Sequence[str]:
        self._pieces.update({token: self._piece(token) for token in set(ids) - self._pieces.keys()})
        return [self._pieces[token] for token in ids]

    def _piece(self, token: int) -> str:
        if token >= self._size:
            return f"<{token}>"
        text, own = self.decode([token]), self._tokenizer.convert_ids_to_tokens(token) or ""
        if "\ufffd" in text and isinstance(own, str):
            return escaped(own)
        # Decoded alone, a sentencepiece token loses its leading space.
        return own.replace("\u2581", " ") if own.startswith("\u2581") else text
