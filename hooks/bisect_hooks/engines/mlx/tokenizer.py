"""A model's tokenizer, as mlx-lm loads and uses it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_lm import utils

from bisect_hooks.core.engine import Tokenizer
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.engines.mlx.loading import LIBRARY
from bisect_hooks.text import load_tokenizer
from bisect_hooks.text.auto import Auto, has_vocabulary


def open_tokenizer(path: Path, remote_code: bool, stop: int | list[int] | None) -> Tokenizer | None:
    if path.is_file():
        return load_tokenizer(path)
    if not has_vocabulary(path):
        return None
    try:
        return Wrapped(utils.load_tokenizer(path, {"trust_remote_code": remote_code}, eos_token_ids=stop))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise Refusal(
            f"{LIBRARY} cannot load the tokenizer in {path}: {first_line(error)}. "
            "Name another with -s tokenizer=PATH."
        ) from error


class Wrapped(Auto):
    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper._tokenizer, wrapper.apply_chat_template)
        self.stop_ids = tuple(sorted(wrapper.eos_token_ids - {None}))

    def encode(self, text: str) -> Sequence[int]:
        """mlx-lm adds no start token to a prompt that begins with one."""
        start = self._tokenizer.bos_token
        return self._tokenizer.encode(text, add_special_tokens=start is None or not text.startswith(start))
