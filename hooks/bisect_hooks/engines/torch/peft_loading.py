"""Puts a PEFT folder's adapter into a loaded model, refusing what PEFT would load unsafely."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.types import Note
from bisect_hooks.modules.adapter_files import open_adapter


def load_adapter(model: Any, folder: Path) -> list[Note]:
    """Changes the model in place. The notes are PEFT's warnings of tensors that it missed or passed over."""
    _, tensors = open_adapter(folder)
    try:
        import peft
    except ImportError:
        raise Refusal("An adapter needs PEFT. Install it with: pip install peft") from None
    _make_room_for_tokens(model, tensors.shapes)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            require_weights_only(peft.PeftModel.from_pretrained(model, str(folder)))
        except (ValueError, KeyError, TypeError, RuntimeError, AttributeError, ImportError) as error:
            reason = (
                " ".join(str(error).split("\n")[:2]) if "size mismatch" in str(error) else first_line(error)
            )
            raise Refusal(
                f"PEFT {peft.__version__} cannot load {folder}: {' '.join(reason.split()).rstrip('.')}. "
                "Check that the adapter was made for this model."
            ) from error
    messages = [str(each.message) for each in warned if "adapter keys" in str(each.message)]
    shortened = [message if len(message) <= 200 else f"{message[:200]}..." for message in messages]
    return [Note("adapter", f"PEFT warns: {message}") for message in shortened]


def require_weights_only(wrapper: Any) -> None:
    """`wrapper` is a PeftModel."""
    if any(config.is_prompt_learning or config.is_adaption_prompt for config in wrapper.peft_config.values()):
        raise Refusal(
            "The adapter learns a prompt, and has no merge to be compared with. Give one that changes weights."
        )


def _make_room_for_tokens(model: Any, shapes: dict[str, tuple[int, ...]]) -> None:
    """An adapter that was trained with another vocabulary brings the whole table."""
    table = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is table)
    for key, shape in shapes.items():
        is_table = (
            f".{path}." in f".{key}" and key.endswith(".weight") and shape[1:] == table.weight.shape[1:]
        )
        if is_table and shape[0] != len(table.weight):
            model.resize_token_embeddings(shape[0], mean_resizing=False)
            return
