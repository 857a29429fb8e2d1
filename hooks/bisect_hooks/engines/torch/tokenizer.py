"""The tokenizer and the processor that a transformers user would get."""

from __future__ import annotations

import transformers

from bisect_hooks.core.engine import Tokenizer
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import Settings, tokenizer_path
from bisect_hooks.engines.torch.processor import Processor
from bisect_hooks.text.auto import Auto, has_vocabulary


def open_processor(settings: Settings) -> Processor:
    return Processor(tokenizer_path(settings), _runs_remote_code(settings))


def open_tokenizer(settings: Settings) -> Tokenizer | None:
    path, remote_code = tokenizer_path(settings), _runs_remote_code(settings)
    if path.is_file():
        from bisect_hooks.text import load_tokenizer

        return load_tokenizer(path)
    if not has_vocabulary(path):
        return None
    try:
        return Auto(transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=remote_code))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise Refusal(
            f"transformers {transformers.__version__} cannot load the tokenizer in {path}: {first_line(error)}. "
            "Name another with -s tokenizer=PATH."
        ) from error


def _runs_remote_code(settings: Settings) -> bool:
    return bool(settings.get("engine_args.trust_remote_code"))
