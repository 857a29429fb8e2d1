"""Calls the model's own `generate` for one request, and tells a `Generation` of each pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.types import Request
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.offloaded import autocasting, input_device
from bisect_hooks.engines.torch.towers.inputs import Inputs, generate_of, generation_arguments


def check_length(layout: Layout, request: Request) -> None:
    table = layout.position_table
    if table is None:
        return
    limit = table.num_embeddings - getattr(table, "offset", 0)
    longest = max(map(len, request.sequences))
    if longest + request.steps - 1 > limit:
        raise Refusal(
            f"A prompt of {longest} tokens and {request.steps} steps do not fit the {limit} positions that "
            "the model has learned. Shorten the prompt or lower --steps."
        )


def call_generate(
    model: Any,
    generation: Generation,
    inputs: Sequence[Inputs],
    options: Mapping[str, Any],
    autocast: str | None,
    outside: torch.nn.Module,
) -> None:
    """`outside` takes our hook: the model itself, or a module round it where the hook would be compiled."""
    request, pad = generation.request, options["pad_token_id"]
    tokens = generation.inputs(pad, input_device(model))
    with (
        generation.following(model) as further_options,
        outside.register_forward_pre_hook(partial(_begin_pass, generation), with_kwargs=True),
        autocasting(model, autocast),
    ):
        try:
            generate_of(model)(
                **generation_arguments(model, request, tokens, inputs, pad),
                **options,
                **further_options,
                max_new_tokens=request.steps,
                logits_processor=transformers.LogitsProcessorList([generation]),
            )
        except (ValueError, ImportError) as error:
            if generation.end:  # the model had begun to run, so this is a crash and not a setting
                raise
            raise Refusal(
                f"transformers {transformers.__version__} cannot generate with these settings: "
                f"{first_line(error)}. Try another cache or attention."
            ) from error


def _begin_pass(generation: Generation, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tokens = kwargs.get("decoder_input_ids", args[0] if args else kwargs.get("input_ids"))
    generation.begin_pass((kwargs["inputs_embeds"] if tokens is None else tokens).shape[1])
