"""Accelerators' arithmetic on a CPU: the torch engine computes as on the device, and declares that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bisect_hooks.core.arithmetic import Declared, approximation_on
from bisect_hooks.core.engine import Engine
from bisect_hooks.core.types import Description
from bisect_hooks.engines.batched.arithmetic import arithmetic_with_triton
from bisect_hooks.engines.torch.arithmetic import CUBLAS_SPLIT_SUMS, arithmetic_on

CUDA = torch.device("cuda")
_LINEARS = ("mm", "addmm")
_PRODUCTS = (*_LINEARS, "bmm", "baddbmm", "_grouped_mm", "convolution")
_SHORTEST_SUM = 8  # for tensor cores. RoPE's outer product stays exact


@dataclass(frozen=True)
class Imitation:
    dtype: str
    declared: Declared
    operators: tuple[str, ...]
    compute: Callable[..., torch.Tensor]  # given the operator, and its arguments
    dense_only: bool = False  # in other models, the engine would declare more


class Imitated:
    """With `declares` off, it is an engine that keeps quiet about its device."""

    def __init__(self, imitation: Imitation, engine: Engine, declares: bool = True) -> None:
        self._imitation, self._engine, self._declares = imitation, engine, declares

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def describe(self) -> Description:
        return replace(self._engine.describe(), **(self._imitation.declared if self._declares else {}))

    def run(self, *arguments: Any) -> Any:
        with _Computing(self._imitation):
            return self._engine.run(*arguments)


class _Computing(TorchDispatchMode):
    def __init__(self, imitation: Imitation) -> None:
        super().__init__()
        self._imitation = imitation

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, imitation = operator.overloadpacket.__name__, self._imitation
        if name not in imitation.operators or args[0].dtype is not getattr(torch, imitation.dtype):
            return operator(*args, **(kwargs or {}))
        return imitation.compute(operator, *args, **(kwargs or {}))


def _cut_to_tf32(values: torch.Tensor) -> torch.Tensor:
    """As Triton does. cuBLAS rounds, which loses less."""
    return (values.view(torch.int32) & -(1 << 13)).view(torch.float32)


def _with_operands(
    narrow: Callable[[torch.Tensor], torch.Tensor], operator: Any, *args: Any, **kwargs: Any
) -> Any:
    name = operator.overloadpacket.__name__
    first = 1 if "add" in name else 0
    left, right = args[first : first + 2]
    if name == "convolution" or left.shape[-1] >= _SHORTEST_SUM:
        left, right = narrow(left), narrow(right)
    return operator(*args[:first], left, right, *args[first + 2 :], **kwargs)


def _in_parts(count: int, operator: Any, *args: torch.Tensor) -> torch.Tensor:
    """Each part is exact until it is rounded. They are added one after another, in the operands' format."""
    *bias, left, right = args
    parts = zip(left.float().chunk(count, 1), right.float().chunk(count, 0))
    return sum([*((one @ other).to(left.dtype) for one, other in parts), *bias])


def _approximate(
    error: float, operator: Any, values: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """As with a polynomial, the error goes by the argument."""
    return operator(values, *args, **kwargs) * (1 + error * torch.cos(7 * values.nan_to_num(0, 0, 0)))


_IN_TF32 = partial(_with_operands, _cut_to_tf32)
_IN_BFLOAT16 = partial(_with_operands, lambda values: values.bfloat16().float())
_TPU_ERROR = approximation_on("TPU v4")

IMITATIONS = {
    "TF32 products": Imitation("float32", Declared(matmul="tf32"), _PRODUCTS, _IN_TF32),
    "TF32 attention": Imitation(
        "float32",
        arithmetic_with_triton(CUDA, "float32", False),
        ("bmm", "baddbmm"),
        _IN_TF32,
        dense_only=True,
    ),
    "TF32 convolutions": Imitation("float32", arithmetic_on(CUDA, "float32"), ("convolution",), _IN_TF32),
    "split sums in bfloat16": Imitation(
        "bfloat16", arithmetic_on(CUDA, "bfloat16"), _LINEARS, partial(_in_parts, CUBLAS_SPLIT_SUMS)
    ),
    "split sums in float16": Imitation(
        "float16", arithmetic_on(CUDA, "float16"), _LINEARS, partial(_in_parts, CUBLAS_SPLIT_SUMS)
    ),
    "float16 accumulators": Imitation(
        "float16", Declared(accumulate="float16", norm_accumulate="float32"), _LINEARS, partial(_in_parts, 64)
    ),
    "a TPU's products": Imitation("float32", Declared(matmul="bfloat16"), _PRODUCTS, _IN_BFLOAT16),
    "a TPU's functions": Imitation(
        "float32",
        Declared(approximation=_TPU_ERROR),
        ("tanh", "gelu", "silu", "sigmoid"),
        partial(_approximate, _TPU_ERROR),
    ),
}
