"""PEFT adapters with random values, and their merges, sound or with a mistake."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bisect_hooks.core.tensorfile import TensorFile

Mistake = Callable[[Any], None]  # changes a PeftModel before it is merged


def make_adapter(
    base: str,
    folder: Path,
    size: float = 0.05,
    seed: int = 0,
    new_tokens: int = 0,
    method: str = "Lora",
    **config: Any,
) -> str:
    """Each of LoRA's updates is about `size` of its weight."""
    import peft
    import torch
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if new_tokens:
        model.resize_token_embeddings(model.config.vocab_size + new_tokens, mean_resizing=False)
    if method == "Lora":
        config = {"r": 8, "lora_alpha": 32, "target_modules": "all-linear", **config}
    wrapped = peft.get_peft_model(model, getattr(peft, f"{method}Config")(**config))
    with torch.no_grad():
        for name, parameter in wrapped.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter += (
                    size * parameter.square().mean().sqrt().clamp(min=0.1) * torch.randn_like(parameter)
                )
        for layer in lora_layers(wrapped).values():
            if "default" in layer.lora_B and layer.get_base_layer() is layer.base_layer:
                weight = getattr(layer.base_layer, getattr(layer, "parameter_name", "weight"))
                layer.lora_B["default"].weight *= (
                    size * weight.norm() / layer.get_delta_weight("default").norm()
                )
    wrapped.save_pretrained(folder, save_embedding_layers=bool(new_tokens))
    return str(folder)


def make_merge(
    base: str, adapter: str, folder: Path, dtype: str = "bfloat16", mistake: Mistake | None = None
) -> str:
    import torch
    import transformers
    from peft import PeftModel

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=getattr(torch, dtype))
    for key, shape in TensorFile(Path(adapter) / "adapter_model.safetensors").shapes.items():
        if "embed" in key and key.endswith(".weight"):
            model.resize_token_embeddings(shape[0], mean_resizing=False)
    wrapped = PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        if mistake:
            mistake(wrapped)
    wrapped.merge_and_unload().save_pretrained(folder)
    for file in Path(base).iterdir():
        if file.name.startswith(("tokenizer", "special_tokens", "vocab", "merges", "chat_template")):
            shutil.copy(file, folder)
    return str(folder)


def lora_layers(model: Any) -> dict[str, Any]:
    """By their paths in the model without an adapter."""
    found = ((path, module) for path, module in model.named_modules() if hasattr(module, "lora_alpha"))
    return {path.removeprefix("base_model.model."): module for path, module in found}


def scaled(factor: float, path: str = "") -> Mistake:
    """The update of the module at `path`, or of all."""

    def mistake(model: Any) -> None:
        for own, layer in lora_layers(model).items():
            if path in ("", own):
                layer.scaling["default"] *= factor

    return mistake


def adapted_modules(adapter: str) -> list[str]:
    """Their paths, as `scaled` takes them."""
    keys = TensorFile(Path(adapter) / "adapter_model.safetensors").shapes
    return sorted(
        key.removeprefix("base_model.model.").partition(".lora_A")[0] for key in keys if ".lora_A" in key
    )
