"""Tokenizers and chat templates for engines that bring none. Their libraries are imported on first use."""

from bisect_hooks.text.files import load_tokenizer
from bisect_hooks.text.tokenizer import from_json_text, from_sentencepiece

__all__ = ["from_json_text", "from_sentencepiece", "load_tokenizer"]
