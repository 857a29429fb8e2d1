"""The KL that each quantised module's error would cause alone, for all modules in one backward pass.

A small change d of the logits costs d'Fd/2, where F is the covariance of the softmax. So for a random u with that
covariance, the gradient of u·logits at a module's output, times the module's error there, is a draw whose mean
square is twice the KL. The errors of different tokens are taken as independent.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import unlabel
from bisect_hooks.core.operators import WEIGHED, Weighing
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.engines.torch.layout import Layout
from bisect_hooks.engines.torch.quantized.model import QuantizedModules
from bisect_hooks.engines.torch.state import substituted

DRAWS = 6  # each has some twenty tokens' worth of independent terms


def weigh(model: Any, layout: Layout, quantized: QuantizedModules, job: Weighing, folder: Path) -> None:
    errors = TensorFile(Path(job.errors))
    places = {name: place for name in errors.shapes if (place := _place(model, layout, name))}
    outputs: dict[nn.Module, torch.Tensor] = {}
    try:
        with ExitStack() as stack, torch.enable_grad():
            for path, module in model.named_modules():
                if path in quantized.by_path and not isinstance(module, nn.Embedding):
                    weight = quantized.by_path[path].dequantize
                elif type(module) is nn.Linear and not module.weight.is_meta:
                    weight = module.weight.detach
                else:
                    continue
                stack.enter_context(substituted(vars(module), "forward", partial(_linear, module, weight)))
            for module in {model.get_input_embeddings(), *(module for module, _ in places.values())}:
                stack.enter_context(module.register_forward_hook(partial(_keep, outputs)))
            tokens = torch.tensor([job.tokens] * DRAWS, device=model.device)
            logits = model(tokens, use_cache=False).logits[:, -job.steps :].float()
            found = torch.autograd.grad(logits, [*outputs.values()], _draws(logits), allow_unused=True)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Refusal(f"The model has no backward pass: {first_line(error)}.") from error
    gradients, kls = dict(zip(outputs, found)), {}
    for name, (module, start) in places.items():
        if (gradient := gradients.get(module)) is not None:
            error_rows = torch.tensor(widen(errors[name]))
            rows = gradient.reshape(DRAWS, len(job.tokens), -1)[:, json.loads(errors.metadata[name])]
            first = round(start * rows.shape[-1])
            terms = (rows[..., first : first + error_rows.shape[1]].float().cpu() * error_rows).sum(-1)
            kls[name] = float(terms.square().sum()) / (2 * DRAWS * job.steps)
    (folder / WEIGHED).write_text(json.dumps(kls), encoding="utf-8")


def _place(model: Any, layout: Layout, name: str) -> tuple[nn.Module, float] | None:
    """The module that makes a tensor, and how far into its output the tensor starts."""
    layer, tensor = unlabel(name)
    for point in layout.points:
        if point.layer == layer and tensor in point.tensors and point.at in ("output", "weight"):
            return point.module, sum(point.shares[: point.tensors.index(tensor)]) / sum(point.shares)
    owner = model if layer is None else layout.layers[layer].module
    module = model.get_output_embeddings() if name == "logits" else dict(owner.named_modules()).get(tensor)
    return None if module is None else (module, 0.0)


def _draws(logits: torch.Tensor) -> torch.Tensor:
    p = logits.detach().softmax(-1)
    signs = torch.randint(2, p.shape, generator=torch.Generator().manual_seed(0)).to(p) * 2 - 1
    spread = p.sqrt() * signs
    return spread - p * spread.sum(-1, keepdim=True)


def _keep(outputs: dict[nn.Module, torch.Tensor], module: nn.Module, args: Any, output: Any) -> None:
    tensor = output[0] if isinstance(output, tuple) else output
    outputs[module] = tensor if tensor.requires_grad else tensor.requires_grad_()


def _linear(module: Any, weight: Callable[[], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    product = _Product.apply(x, weight)
    bias = getattr(module, "bias", None)
    return product if bias is None else product + bias.to(product.dtype)


class _Product(torch.autograd.Function):
    """Quantised kernels have no gradient. The weight is made anew for each direction, and never kept."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: Callable[[], torch.Tensor]) -> torch.Tensor:
        context.weight = weight
        return (x.float() @ weight().float().T).to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return (gradient.float() @ context.weight().float()).to(gradient.dtype), None
