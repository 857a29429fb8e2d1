"""llama.cpp's own tokenizer, and the file's chat template."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from bisect_hooks.core.engine import Messages
from bisect_hooks.core.errors import Refusal, if_it_crashes
from bisect_hooks.engines.llamacpp.library import Library
from bisect_hooks.engines.llamacpp.ollama import OllamaModel
from bisect_hooks.text.chat import render_chat


class LlamaTokenizer:
    def __init__(
        self, library: Library, model: int, keep_template_bos: bool, ollama: OllamaModel | None
    ) -> None:
        self._library, self._vocab = library, library.llama_model_get_vocab(model)
        self._size = library.llama_vocab_n_tokens(self._vocab)
        self._template = library.llama_model_chat_template(model, None)
        self._tool_template = library.llama_model_chat_template(model, b"tool_use")
        self._keep_template_bos, self._ollama = keep_template_bos, ollama

    def encode(self, text: str) -> list[int]:
        data = text.encode(errors="replace")
        arguments = self._vocab, data, len(data)
        if_it_crashes(
            "llama.cpp's tokenizer crashed: the file's vocabulary may lack a byte. Give --token-ids."
        )
        ids = (ctypes.c_int32 * -self._library.llama_tokenize(*arguments, None, 0, True, True))()
        self._library.llama_tokenize(*arguments, ids, len(ids), True, True)
        if_it_crashes(None)
        return list(ids)

    def encode_chat(self, messages: Messages, **template_args: Any) -> list[int]:
        if self._ollama:
            return self.encode(self._ollama.render(messages, **template_args))
        if not self._template:
            raise Refusal(
                "The GGUF has no chat template. Give plain text in place of messages or --chat, or name a tokenizer "
                "that has one with -s tokenizer=PATH."
            )
        library = self._library
        ids = {
            "bos_token": library.llama_vocab_bos(self._vocab),
            "eos_token": library.llama_vocab_eos(self._vocab),
        }
        special = {name: self.decode([id]) if id >= 0 else "" for name, id in ids.items()}
        template = (template_args.get("tools") and self._tool_template) or self._template
        text = render_chat(template.decode(errors="replace"), messages, special, template_args)
        # As llama-server does: the tokenizer is about to add the start token again.
        if library.llama_vocab_get_add_bos(self._vocab) and not self._keep_template_bos:
            text = text.removeprefix(special["bos_token"])
        return self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._bytes, ids)).decode(errors="replace")

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._bytes(id).decode(errors="backslashreplace") for id in ids]

    def _bytes(self, id: int) -> bytes:
        if not 0 <= id < self._size:
            return f"<id {id}>".encode()
        size = -self._library.llama_token_to_piece(self._vocab, id, None, 0, 0, True)
        buffer = ctypes.create_string_buffer(size)
        self._library.llama_token_to_piece(self._vocab, id, buffer, size, 0, True)
        return buffer.raw
