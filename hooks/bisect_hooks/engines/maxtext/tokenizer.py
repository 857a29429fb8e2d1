"""The tokenizer that MaxText's settings name. Its engine's own needs JetStream, which few have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bisect_hooks.core.engine import Messages, Tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.maxtext.config import package, reason
from bisect_hooks.text import load_tokenizer

_HUB_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*")


def named_tokenizer(name: str, add_bos: bool) -> Tokenizer | None:
    """`name` is a `tokenizer_path`: a path, a file among MaxText's assets, or a hub id."""
    given = Path(name).expanduser()
    bundled = package() / "assets" / "tokenizers" / given.name
    if given.exists():
        path = given
    elif "assets" in given.parts and bundled.exists():
        path = bundled
    else:
        path = _on_hub(name)
    if path.suffix == ".tiktoken":
        from maxtext.input_pipeline.tokenizer import TikTokenTokenizer

        return _TikToken(TikTokenTokenizer(str(path), add_bos, False))
    tokenizer = load_tokenizer(path)
    return replace(tokenizer, before=()) if tokenizer and not add_bos else tokenizer


def _on_hub(name: str) -> Path:
    way_out = "Correct tokenizer_path, or name a tokenizer with -s tokenizer=PATH."
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or Path(name).parent.exists():
        raise Refusal(f"There is no tokenizer at {name}. {way_out}")
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=list(_HUB_FILES)))
    except Exception as error:  # the client's errors have changed type with its releases
        raise Refusal(
            f"{name} is no file, and the hub did not give it ({reason(error)[:80]}). {way_out}"
        ) from None


@dataclass(frozen=True)
class _TikToken:
    own: Any

    def encode(self, text: str) -> Sequence[int]:
        return self.own.encode(text)

    def encode_chat(self, messages: Messages, **template_args: Any) -> Sequence[int]:
        raise Refusal(
            "A tiktoken file has no chat template. Name a tokenizer that has with -s tokenizer=PATH."
        )

    def decode(self, ids: Sequence[int]) -> str:
        return self.own.decode([id for id in ids if id < self.own.n_words])

    def pieces(self, ids: Sequence[int]) -> Sequence[str]:
        return [self.decode([id]) or f"<id {id}>" for id in ids]
