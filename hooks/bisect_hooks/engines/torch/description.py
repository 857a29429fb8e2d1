"""What a loaded transformers model says of itself, before any run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from bisect_hooks.core.audit import named
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.types import Description, Note
from bisect_hooks.engines.torch import hub_kernels
from bisect_hooks.engines.torch.arithmetic import arithmetic_on
from bisect_hooks.engines.torch.arrays import PLAIN_FLOATS, format_of
from bisect_hooks.engines.torch.attributes import attributes_of
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.offloaded import computing_device
from bisect_hooks.engines.torch.origins import find_origins
from bisect_hooks.engines.torch.rope import ROTATE, rotating_namespaces

_COMPILED_CACHES = ("static", "hybrid", "sliding_window")  # on an accelerator, by transformers itself


def describe_model(model: Any, settings: Settings, unused: Sequence[str]) -> Description:
    """What holds with a decoder or without. `unused` are the checkpoint's tensors that transformers passed over."""
    device, dtype = computing_device(model), format_of(usual_dtype(model))
    chosen = {"dtype": dtype, "attention": _attention(model), "device": str(device)}
    notes = [Note("weights", f"transformers passed over these tensors: {named(unused)}.")] if unused else []
    return Description(
        engine="torch",
        dtype=dtype,
        **arithmetic_on(device, dtype, settings.get("autocast")),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
        settings={key: value for key, value in chosen.items() if key not in settings},
        notes=(*notes, *hub_kernels.notes()),
    )


def describe_decoder(
    model: Any, layout: Layout, settings: Settings, unused: Sequence[str], ranks: int
) -> Description:
    common = describe_model(model, settings, unused)
    rotate = {
        number: next((names[ROTATE] for names in rotating_namespaces(layer.attention.module)), None)
        for number, layer in enumerate(layout.layers)
        if layer.attention is not None
    }
    chosen: dict[str, Any] = {"cache": "default"}
    if ranks > 1:
        chosen["tensor_parallel"] = ranks
    chunk = getattr(model.generation_config, "prefill_chunk_size", None)
    return replace(
        common,
        exact_scores=_attention(model) == "sdpa" and _sdpa_widens(computing_device(model)),
        settings={**common.settings, **{key: value for key, value in chosen.items() if key not in settings}},
        origins=find_origins(model, layout, rotate),
        borders={"chunk": chunk} if chunk else {},
        patchable=ranks == 1,
        every_module=bool(layout.members),
        attributes=attributes_of(model, layout),
    )


def uncompiled_notes(model: Any) -> Iterator[Note]:
    """For a decoder that nobody asked to compile."""
    cache = model.generation_config.cache_implementation
    if computing_device(model).type != "cpu" and cache in _COMPILED_CACHES:
        yield Note(
            "compile", "transformers would compile decoding with this cache. Set compile=true to check that."
        )


def usual_dtype(model: Any) -> torch.dtype:
    """transformers goes by the first weight, which may be one of the few that it keeps in float32."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if parameter.dtype in PLAIN_FLOATS:
            sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__) if sizes.total() else model.dtype


def _attention(model: Any) -> str | None:
    config = getattr(model.config, "text_config", None) or model.config
    return getattr(config, "_attn_implementation", None)


def _sdpa_widens(device: torch.device) -> bool:
    """Before 2.5, its fallback worked in the inputs' format. Accelerators' kernels were not measured."""
    return device.type == "cpu" and torch.__version__ >= "2.5"
