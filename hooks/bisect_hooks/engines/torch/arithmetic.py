"""How torch computes on a device, by its own switches. Needs torch alone."""

from __future__ import annotations

from typing import Any

import torch

from bisect_hooks.core.arithmetic import Declared

CUBLAS_SPLIT_SUMS = 16  # it does not say how many parts it makes of a long sum


def arithmetic_on(device: torch.device, dtype: str, autocast: str | None = None) -> Declared:
    if autocast:
        return {**arithmetic_on(device, autocast), "matmul": autocast}
    declared = Declared()
    if device.type != "cuda":
        return declared
    cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if _takes_tf32(cublas, cublas):
        declared["matmul"] = "tf32"
    if _takes_tf32(getattr(cudnn, "conv", None), cudnn):  # it does by default
        declared["convolution"] = "tf32"
    if (dtype == "bfloat16" and cublas.allow_bf16_reduced_precision_reduction) or (
        dtype == "float16" and cublas.allow_fp16_reduced_precision_reduction
    ):
        declared["split_sums"] = CUBLAS_SPLIT_SUMS
    if dtype == "float16" and getattr(cublas, "allow_fp16_accumulation", False):
        declared["accumulate"], declared["norm_accumulate"] = "float16", "float32"
    return declared


def _takes_tf32(newer: Any, older: Any) -> bool:
    """Once the newer switch has been set, reading the older one raises."""
    precision = getattr(newer, "fp32_precision", "none")
    return bool(older.allow_tf32) if precision == "none" else precision == "tf32"
