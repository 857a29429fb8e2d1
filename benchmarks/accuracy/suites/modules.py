"""Faults at modules and states drawn by seed, in architectures that the built-in decoder lacks."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.accuracy.context import Context, case, trusted
from benchmarks.accuracy.trial import Place, Trial, fault_at

ARCHITECTURES = (
    *("qwen3_5_text", "qwen3_next", "kimi_linear", "nemotron_h", "bamba", "jamba", "falcon_h1", "lfm2_moe"),
    *(
        "mamba2",
        "granitemoehybrid",
        "deepseek_v3",
        "deepseek_v32",
        "glm4_moe",
        "gpt_oss",
        "llama4_text",
        "olmoe",
    ),
    *("gemma3n_text", "gemma4_text", "gpt_neox", "smollm3", "cohere2", "olmo2", "opt", "minimax"),
)
SIZES = {"float32": (0.001, 0.02, 0.3), "float16": (0.01, 0.05, 0.3), "bfloat16": (0.05, 0.1, 0.3)}
STEPS, LENGTH = 4, 20


@dataclass(frozen=True)
class Planted:
    kind: str
    function: str  # of `module_faults.py`
    arguments: dict[str, Any]
    layer: int
    causes: tuple[str, ...]  # the right kinds; none for noise
    tensors: tuple[str, ...] | None = None


def trials(context: Context) -> Iterator[Trial]:
    for number in range(context.count(240)):
        draw = context.random("module fault", number)
        model_type, format = ARCHITECTURES[number % len(ARCHITECTURES)], draw.choice(list(SIZES))
        faults = list(possible_faults(context.architecture(model_type), format, draw))
        kind = draw.choice(sorted({fault.kind for fault in faults}))
        yield trial(
            context, model_type, format, draw.choice([fault for fault in faults if fault.kind == kind])
        )


def trial(context: Context, model_type: str, format: str, fault: Planted, measured: bool = True) -> Trial:
    model = context.architecture(model_type)
    healthy = {"engine": "torch", "model": model, "dtype": format}
    b = healthy | {"patch": context.patch(fault.function, "module_faults", **fault.arguments)}
    prompts = [context.tokens(LENGTH)]
    place = Place(
        ("prefill", "decode"),
        fault.layer,
        fault.tensors,
        None,
        fault.causes,
        modules=(fault.arguments["path"],),
    )
    return Trial(
        f"{model_type} {format} {fault.arguments}",
        fault.kind,
        case(trusted(model), b, prompts, STEPS),
        fault_at(place),
        format,
        baselines=False,
        healthy=case(trusted(model), healthy, prompts, STEPS) if measured else None,
    )


def possible_faults(model: str, format: str, draw: random.Random) -> Iterator[Planted]:
    size = draw.choice(SIZES[format])
    for module in _survey(model):
        at, layer = {"path": module.path}, module.layer
        if module.output:
            yield Planted(
                "a gain", "edit_output", at | {"how": "gain", "size": size}, layer, ("scale", "norm")
            )
            yield Planted("noise", "edit_output", at | {"how": "noise", "size": size}, layer, ("norm",))
        if module.output and "norm" in module.kind:
            yield Planted("a norm left out", "edit_output", at | {"how": "input"}, layer, ("skipped",))
        if module.output and module.path.endswith(("shared_experts", "shared_expert", "shared_mlp")):
            yield Planted(
                "a shared expert left out", "edit_output", at | {"how": "zeros"}, layer, ("skipped",)
            )
        if module.output and ("silu" in module.kind or "gelu" in module.kind):
            yield Planted("an activation", "edit_output", at | {"how": "relu"}, layer, ("activation",))
        hidden = {"hidden": draw.random() < 0.5}
        for name, value in module.attributes.items():
            if name == "scaling" and "attention" in module.kind:
                change = at | {"name": name, "value": value * (1 + size)} | hidden
                yield Planted("the attention scale", "set_attribute", change, layer, ("scale", "config"))
            elif name == "norm_topk_prob" and "router" in module.kind:
                change = at | {"name": name, "value": not value} | hidden
                yield Planted("routing", "set_attribute", change, layer, ("routing", "config"))
        if "e_score_correction_bias" in module.buffers and "router" in module.kind:
            yield Planted(
                "routing", "ignore_array", at | {"name": "e_score_correction_bias"}, layer, ("routing",)
            )
        for name in module.states:
            how = draw.choice(("zeroed", "shifted", "stale", "rounded")[: 4 if format == "float32" else 3])
            change = at | {"layer": layer, "name": name, "how": how, "step": 2, "before": draw.random() < 0.5}
            yield Planted(f"a state: {how}", "spoil_state", change, layer, ("state",), (name,))
        if module.writes_keys:
            change = at | {"layer": layer, "position": -draw.randint(1, 5)}
            yield Planted("a cached key or latent", "overwrite_key", change, layer, ("cache",), ("k_cache",))


@dataclass(frozen=True)
class _Module:
    path: str
    layer: int
    kind: str
    output: bool  # it is called, with a row of floats for each token
    attributes: dict[str, Any]
    buffers: tuple[str, ...]
    states: tuple[str, ...]
    writes_keys: bool


@functools.cache
def _survey(folder: str) -> list[_Module]:
    """What a plain run shows of each module in the layers. It asks transformers, and not the tool's own hooks."""
    import torch
    import transformers

    from bisect_hooks.modules.state import carried_state

    model = transformers.AutoModelForCausalLM.from_pretrained(Path(folder))
    paths = {
        module: path
        for path, module in model.named_modules()
        if ".layers." in path and ".experts." not in path
    }
    outputs: dict[Any, bool] = {}

    def note(module: Any, args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        outputs[module] = (
            module not in outputs
            and getattr(first, "ndim", 0) > 1
            and any(size % LENGTH == 0 for size in first.shape[:-1])
        )

    for module in paths:
        module.register_forward_hook(note)
    made = model.generate(torch.arange(3, 3 + LENGTH)[None], max_new_tokens=1, return_dict_in_generate=True)
    cache, found = made.past_key_values, []
    for module, path in paths.items():
        layer, kind = int(path.split(".layers.")[1].split(".")[0]), type(module).__name__.lower()
        has_conv = any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        attends = (
            hasattr(module, "scaling")
            and not has_conv
            and path.count(".") == path.split(".layers.")[0].count(".") + 3
        )
        keys = getattr(cache.layers[layer], "keys", None) if attends and layer < len(cache.layers) else None
        found.append(
            _Module(
                path,
                layer,
                kind,
                outputs.get(module, False)
                and "router" not in kind
                and not path.endswith(("gate", "indexer")),
                {name: value for name, value in vars(module).items() if isinstance(value, float | bool)},
                tuple(name for name, _ in module.named_buffers(recurse=False)),
                tuple(carried_state(cache, layer)) if has_conv else (),
                keys is not None and keys.numel() > 0,
            )
        )
    return found
