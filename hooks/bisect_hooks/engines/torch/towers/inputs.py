"""The arguments of a model that reads more than its decoder's tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers.generation import GenerationMixin

from bisect_hooks.core.types import Request, Tokens
from bisect_hooks.engines.torch.offloaded import input_device
from bisect_hooks.engines.torch.towers.structure import has_encoder
from bisect_hooks.engines.torch.towers.watcher import Batch

Inputs = Mapping[str, np.ndarray]  # what a processor made for one sequence


class _Started(BaseException):
    """Ends a model's own `generate` once it has chosen its decoder's first tokens."""


def batch_of(request: int, texts: Sequence[Tokens]) -> Batch:
    """A square batch gets a column of padding, or a table [position, position] would be read as one row a text."""
    width = max(map(len, texts), default=0)
    if width > 1 and width == len(texts):
        width += 1
    return Batch(request, [len(tokens) for tokens in texts], width)


def padded_texts(
    texts: Sequence[Tokens], width: int, pad: int, device: torch.device
) -> dict[str, torch.Tensor]:
    """On the right, as an encoder expects."""
    return {
        "input_ids": torch.tensor([[*ids, *[pad] * (width - len(ids))] for ids in texts], device=device),
        "attention_mask": torch.tensor(
            [[1] * len(ids) + [0] * (width - len(ids)) for ids in texts], device=device
        ),
    }


def as_arguments(inputs: Sequence[Inputs], width: int, model: Any) -> dict[str, torch.Tensor]:
    """`inputs` is by sequence. What has a number for each token is filled up to `width` with zeros."""
    arguments = {}
    for key in inputs[0]:
        parts = [own[key] for own in inputs if key in own]
        if key.endswith("type_ids"):
            parts = [np.pad(part, ((0, 0), (0, max(width - part.shape[1], 0)))) for part in parts]
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        tensor = torch.tensor(joined, device=input_device(model))
        arguments[key] = tensor.to(model.dtype) if tensor.is_floating_point() else tensor
    return arguments


def generation_arguments(
    model: Any, request: Request, tokens: dict[str, torch.Tensor], inputs: Sequence[Inputs], pad: int
) -> dict[str, Any]:
    """`tokens` are the decoder's ids and their mask."""
    if not has_encoder(model):
        return tokens | as_arguments(inputs, tokens["input_ids"].shape[1], model)
    width = batch_of(request.index, request.encoder_ids).width
    texts = padded_texts(request.encoder_ids, width, pad, input_device(model)) if request.encoder_ids else {}
    decoder = {"decoder_input_ids": tokens["input_ids"], "decoder_start_token_id": request.sequences[0][0]}
    return decoder | texts | as_arguments(inputs, width, model)


def generate_of(model: Any) -> Any:
    """An encoder-decoder's own `generate` may run the usual one many times over, as for each stretch of a sound."""
    if has_encoder(model) and "generate" not in vars(model):
        return partial(GenerationMixin.generate, model)
    return model.generate


def start_token(model: Any) -> Tokens:
    configs = (model.generation_config, model.config)
    ids = (
        getattr(config, key, None) for key in ("decoder_start_token_id", "bos_token_id") for config in configs
    )
    return (next((id for id in ids if isinstance(id, int)), 0),)


def first_tokens(model: Any, inputs: Inputs) -> Tokens:
    """What the model's own `generate` starts the decoder with, such as a language that it detects and a task."""
    found = [start_token(model)]

    def stop(*args: Any, **kwargs: Any) -> None:
        if (ids := kwargs.get("decoder_input_ids")) is not None:
            found.append(tuple(ids[0].tolist()))
        raise _Started

    with mock.patch.object(GenerationMixin, "generate", stop), suppress(_Started), torch.no_grad():
        type(model).generate(model, **as_arguments([inputs], 0, model))
    return found[-1]
