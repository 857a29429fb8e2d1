"""vLLM's tokenizer, which is one of transformers' unless the checkpoint is in Mistral's own format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bisect_hooks.core.engine import Messages, Tokenizer
from bisect_hooks.text.auto import Auto


def adapt(tokenizer: Any) -> Tokenizer:
    return _Mistral(tokenizer) if hasattr(tokenizer, "transformers_tokenizer") else Auto(tokenizer)


class _Mistral(Auto):
    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper.transformers_tokenizer)
        self._wrapper = wrapper

    def encode_chat(self, messages: Messages, **template_args: Any) -> Sequence[int]:
        """It has no template, and reads no special token from text, so a chat goes straight to ids."""
        arguments = {"add_generation_prompt": True, **template_args}
        return self._wrapper.apply_chat_template([dict(m) for m in messages], **arguments)
