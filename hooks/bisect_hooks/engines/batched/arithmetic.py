"""How vLLM and SGLang compute on a device: as torch does, but for their Triton kernels."""

from __future__ import annotations

import os

import torch

from bisect_hooks.core.arithmetic import Declared
from bisect_hooks.engines.torch.arithmetic import arithmetic_on


def arithmetic_with_triton(device: torch.device, dtype: str, has_experts_or_state: bool) -> Declared:
    """On NVIDIA's GPUs Triton multiplies float32 in TF32, whatever torch's switch says.

    Its kernels do attention in float32, which FlashAttention refuses, and the products of experts and recurrences.
    """
    declared = arithmetic_on(device, dtype)
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if is_nvidia and dtype == "float32" and os.environ.get("TRITON_F32_DEFAULT", "tf32") == "tf32":
        declared["attention_inputs"] = "tf32"
        if has_experts_or_state:
            declared["matmul"] = "tf32"
    return declared
