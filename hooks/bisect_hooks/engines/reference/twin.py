"""The twin: a module in a side's own format, in which each inexact result is moved a little at random.

How far it lands from the float32 result is how far an honest implementation may land. Sizes are
given in u, the largest relative error of one rounding in that format.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bisect_hooks.core.arithmetic import split_roundings
from bisect_hooks.core.formats import integer_format, roundoff
from bisect_hooks.core.types import Description
from bisect_hooks.engines.torch.arrays import is_float

FLOAT32_ROUNDINGS = 4  # in u: a float32 sum rounds more than once
TIE_MARGIN = 4  # scores are level within this many times their noise
_FEW_CHANNELS = 8  # more hardly ever cancel all at once
_CANCELLED = 0.25  # of the size of its terms: above this, the margin over a twin covers their rounding
_LARGE = 1 << 17  # values
_NOISE_VALUES = 1 << 18
_HALF = ("bfloat16", "float16")
_BATCHED = {"bmm", "baddbmm"}
_MATRIX_PRODUCTS = {"mm", "addmm", *_BATCHED}
_PRODUCTS = {*_MATRIX_PRODUCTS, "mv", "dot", "convolution"}
_SUMS = {"sum", "mean", "cumsum", "var", "linalg_vector_norm", "_softmax", "_log_softmax", "logsumexp"}
_EXACT = {
    "clone",
    "where",
    "masked_fill",
    "neg",
    "abs",
    "relu",
    "maximum",
    "minimum",
    "clamp",
    "sign",
    "floor",
}
_APPROXIMATED = {"tanh", "gelu", "sigmoid", "silu", "exp", "_softmax"}
_CHOICES = {"topk", "argmax", "max"}


@dataclass(frozen=True)
class Arithmetic:
    """How a side computes, as its engine declares it."""

    dtype: str
    matmul: str  # what products round their inputs to
    accumulate: str  # what they keep their sums in
    exact_scores: bool  # attention keeps its scores in float32
    attention_accumulate: str = "float32"
    # These may differ from layer to layer, and count only where they are coarser than `dtype`.
    attention_inputs: str = "float32"  # what attention rounds its operands to, as in a narrow cache
    inputs: str = "float32"  # what products with a weight round their other operand to
    weights: str = "float32"  # what the weights are rounded to, where the reference lacks the side's own
    convolution: str = "float32"
    split_sums: int = 1
    approximation: float = 0.0

    @classmethod
    def of(cls, description: Description) -> Arithmetic:
        return cls(
            description.dtype,
            description.matmul,
            description.accumulate,
            description.exact_scores,
            description.attention_accumulate,
            description.attention_inputs,
            convolution=description.convolution,
            split_sums=description.split_sums,
            approximation=description.approximation,
        )

    @property
    def autocast(self) -> bool:
        return self.dtype == "float32" and self.matmul in _HALF

    @property
    def narrow(self) -> str:
        return self.matmul if self.autocast else self.dtype


@dataclass(frozen=True)
class Overflow:
    """The first operator of a run whose result its format could not hold."""

    operator: str
    peak: float


class Twin(TorchDispatchMode):
    def __init__(self, arithmetic: Arithmetic, seed: int, earlier: Twin | None = None) -> None:
        """Given an `earlier` twin of the same call, this one takes the other way at every near-tie."""
        super().__init__()
        self._arithmetic, self._earlier = arithmetic, earlier
        self._narrow = getattr(torch, arithmetic.narrow)
        self._wide = torch.float64 if self._narrow is torch.float32 else torch.float32
        self._u = roundoff(arithmetic.narrow) * (FLOAT32_ROUNDINGS if self._narrow is torch.float32 else 1)
        self._offset = 7919 * seed
        self.scores: list[torch.Tensor] = []  # of each choice that was made, such as a router's
        self.overflow: Overflow | None = None
        self.stays_wide = False
        self.rounded_coarsely = False  # it has rounded an operand to 8 bits or fewer
        self.attending = False  # its batched products are now those of attention

    def in_float32(self, u: float | None = None) -> Twin:
        """Run in float32 and move every result: by `u`, or else by as much as in the side's own format."""
        self._u = u or self._u
        self._narrow, self._wide, self.stays_wide, self.scores = torch.float32, torch.float64, True, []
        return self

    @contextmanager
    def in_attention(self) -> Iterator[None]:
        before, self.attending = self.attending, True
        try:
            yield
        finally:
            self.attending = before

    @property
    def has_narrow_cache(self) -> bool:
        return roundoff(self._arithmetic.attention_inputs) > roundoff(self._arithmetic.narrow)

    def as_in_float32(self, values: torch.Tensor) -> torch.Tensor:
        """Moved as far as float32 products would move them. That counts where scores are in the thousands."""
        return values * (1 + FLOAT32_ROUNDINGS * roundoff("float32") * self._noise(values))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = _kind_of(operator), kwargs or {}
        if kind == "choice" and args[0].is_floating_point():
            return self._choose(operator, args, kwargs)
        narrows = kind == "cast" and kwargs.get("dtype") is self._narrow and args[0].is_floating_point()
        if narrows and args[0].element_size() > self._narrow.itemsize and args[0].numel() <= _LARGE:
            return self._moved(args[0].to(self._wide), operator)
        if kind not in ("product", "arithmetic") or kwargs.get("dtype") is not None:
            return operator(*args, **kwargs)
        floats = [arg for arg in args if _is_float_array(arg)]
        narrow = [arg.dtype is self._narrow for arg in floats]
        # A product with one operand from the reference's own float32 cache is narrow on the side all the same.
        if not narrow or not (any(narrow) if kind == "product" else all(narrow)):
            return operator(*args, **kwargs)
        is_large = max(arg.numel() for arg in floats) > _LARGE
        if is_large or (kind == "product" and self._narrow is torch.float32):
            return self._of_large(operator, kind, floats, args, kwargs)
        wide = self._operands(args, kind, self._wide)
        result = self._product(operator, wide, kwargs) if kind == "product" else operator(*wide, **kwargs)
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return result
        return self._moved(result, operator, self._roundings(operator, kind, floats))

    def _of_large(self, operator: Any, kind: str, floats: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        """Cheaply: only a product is moved, with one draw for each channel. The rest round by themselves."""
        if kind != "product" and not self._approximates(operator):
            return operator(*args, **kwargs)
        result = self._product(operator, self._operands(args, kind, torch.float32), kwargs)
        roundings = self._roundings(operator, kind, floats)
        noise = self._noise(result if result.numel() <= _LARGE else result[(0,) * (result.ndim - 1)])
        rounded = result.mul_(1 + self._u * roundings * noise).to(self._narrow)
        self._note_overflow(operator, result, rounded)
        return rounded

    def _product(self, operator: Any, args: list[Any], kwargs: Any) -> Any:
        """A product of matrices, after the roundings that the side's kernel makes of its own."""
        name, arithmetic = operator.overloadpacket.__name__, self._arithmetic
        if name == "convolution":
            args = [*(self._rounded(operand, arithmetic.convolution) for operand in args[:2]), *args[2:]]
        if name not in _MATRIX_PRODUCTS:
            return operator(*args, **kwargs)
        *bias, left, right = args
        if not self.attending or name not in _BATCHED:
            left, right = self._rounded(left, arithmetic.inputs), self._rounded(right, arithmetic.weights)
            result = self._where_row_cancels(operator(*bias, left, right, **kwargs), left, right)
            return self._with_split_sums(result, left, right)
        rounded = [self._rounded(operand, arithmetic.attention_inputs) for operand in (left, right)]
        result = operator(*bias, *rounded, **kwargs)
        return self._rounded(result, arithmetic.attention_accumulate, right.shape[-2] ** 0.5)

    def _where_row_cancels(self, result: Any, left: torch.Tensor, right: torch.Tensor) -> Any:
        """A row of few channels, such as a classifier's, can be far smaller than its terms.

        Their rounding then shows: a runtime may record the input in a narrow format, and yet multiply it unrounded.
        """
        if right.shape[-1] > _FEW_CHANNELS:
            return result
        terms = (left.square() @ right.square()).sqrt()
        cancels = result.norm(dim=-1, keepdim=True) < _CANCELLED * terms.norm(dim=-1, keepdim=True)
        if not cancels.any():
            return result
        return torch.where(cancels, result + self._u * terms * self._noise(result), result)

    def _with_split_sums(self, result: Any, left: torch.Tensor, right: torch.Tensor) -> Any:
        """The parts may be large where their sum cancels, which counts in a row of few channels, such as a gate's."""
        if not (roundings := split_roundings(self._arithmetic.split_sums)):
            return result
        parts = left.norm(dim=-1, keepdim=True) * right.norm(dim=-2, keepdim=True) / left.shape[-1] ** 0.5
        return result + self._u * roundings * torch.maximum(result.abs(), parts) * self._noise(result)

    def _rounded(self, tensor: Any, format: str, roundings: float = 1.0) -> Any:
        """Moved as far as rounding to a format that is coarser than the twin's own may move it."""
        # A grid's step goes by its group's peak, so even int8 is coarser than bfloat16.
        if roundoff(format) <= roundoff(self._arithmetic.narrow) and not integer_format(format):
            return tensor
        if format == "tf32":
            return self._in_tf32(tensor)
        self.rounded_coarsely |= bool(integer_format(format)) or roundoff(format) > roundoff("bfloat16")
        size = tensor.abs()
        if grid := integer_format(format):  # a step is a share of the largest value in its group
            group = grid[1] if grid[1] and tensor.shape[-1] % grid[1] == 0 else tensor.shape[-1]
            size = size.unflatten(-1, (-1, group)).amax(-1).repeat_interleave(group, -1)
        return tensor + roundings * roundoff(format) * size * self._noise(tensor)

    def _roundings(self, operator: Any, kind: str, operands: list[torch.Tensor]) -> float:
        """How far a result is moved, in u."""
        arithmetic = self._arithmetic
        if self._approximates(operator):
            return 1 + arithmetic.approximation / self._u
        if kind == "product" and arithmetic.accumulate == "float16" and operands[-1].ndim > 1:
            return operands[-1].shape[-2] ** 0.5
        return 1.0

    def _approximates(self, operator: Any) -> bool:
        return self._arithmetic.approximation > self._u and operator.overloadpacket.__name__ in _APPROXIMATED

    def _in_tf32(self, tensor: torch.Tensor) -> torch.Tensor:
        """Some kernels cut the bits off and do not round, so that every operand shrinks."""
        return tensor * (1 + roundoff("tf32") * (self._noise(tensor) - 1))

    def _operands(self, args: Any, kind: str, dtype: torch.dtype) -> list[Any]:
        return [self._operand(arg, kind, dtype) if _is_float_array(arg) else arg for arg in args]

    def _operand(self, tensor: torch.Tensor, kind: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = tensor.to(dtype)
        if kind == "product" and self._arithmetic.matmul == "tf32" and self._narrow is torch.float32:
            return self._in_tf32(tensor)
        return tensor

    def _moved(self, exact: torch.Tensor, operator: Any, roundings: float = 1.0) -> torch.Tensor:
        rounded = exact.to(self._narrow)
        self._note_overflow(operator, exact, rounded)
        moved = torch.addcmul(exact, exact, self._noise(exact), value=self._u * roundings).to(self._narrow)
        return torch.where(rounded == exact, rounded, moved)

    def _note_overflow(self, operator: Any, exact: torch.Tensor, rounded: torch.Tensor) -> None:
        if self._narrow is torch.float16 and self.overflow is None and rounded.isinf().any():
            # A mask's least value plus a score may become -inf, and harms nothing.
            lost = exact[rounded.isinf() & exact.isfinite()].abs()
            if len(lost) and (_kind_of(operator) == "product" or rounded.isposinf().any()):
                self.overflow = Overflow(operator.overloadpacket.__name__, float(lost.max()))

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        """Uniform between -1 and 1. Drawing it anew for every operator would cost more than the operator."""
        self._offset = (self._offset * 31 + 12345) % _NOISE_VALUES
        count = like.numel()
        noise = _noise_table()[self._offset : self._offset + min(count, _NOISE_VALUES - 1)]
        if count > len(noise):
            noise = noise.repeat(-(-count // len(noise)))[:count]
        return noise.view(like.shape)

    def _choose(self, operator: Any, args: Any, kwargs: Any) -> Any:
        scores, number = args[0], len(self.scores)
        self.scores.append(scores)
        is_top_k = operator.overloadpacket.__name__ == "topk"
        k, rest = (args[1], args[2:]) if is_top_k else (1, args[1:])
        axis = rest[0] if rest else kwargs.get("dim", -1 if is_top_k else None)
        before = self._earlier.scores[number : number + 1] if self._earlier else []
        usable = isinstance(axis, int) and scores.ndim and 0 < k < scores.shape[axis]
        if not usable or not before or before[0].shape != scores.shape:
            return operator(*args, **kwargs)
        # The other way than the earlier twin went: this one's own noise may already have swapped the two.
        values, places = before[0].topk(k + 1, axis)
        last, left_out = (values.narrow(axis, n, 1).float() for n in (k - 1, k))
        noise = (
            (scores.float() - before[0].float()).nan_to_num(0, 0, 0).square().mean(axis, keepdim=True).sqrt()
        )
        level = ~(last - left_out > TIE_MARGIN * (noise + roundoff(self._arithmetic.narrow) * last.abs()))
        loser = places.narrow(axis, k - 1, 1)
        contrary = scores.scatter(axis, loser, torch.where(level, -torch.inf, scores.gather(axis, loser)))
        result = operator(contrary, *args[1:], **kwargs)
        # Among masked scores, the one that was struck out may be chosen all the same.
        if is_top_k:
            chosen = places.narrow(axis, 0, k).clone()
            chosen.narrow(axis, k - 1, 1).copy_(torch.where(level, places.narrow(axis, k, 1), loser))
            return scores.gather(axis, chosen), chosen
        return result


def _is_float_array(value: Any) -> bool:
    return is_float(value) and value.ndim > 0


@functools.cache
def _kind_of(operator: Any) -> str | None:
    name = operator.overloadpacket.__name__
    if name in _CHOICES and operator._overloadname in ("default", "dim"):
        return "choice"
    if operator._schema.is_mutable or name in _EXACT:
        return None
    if name in _PRODUCTS:
        return "product"
    if name == "_to_copy":
        return "cast"
    return "arithmetic" if name in _SUMS or torch.Tag.pointwise in operator.tags else None


@functools.cache
def _noise_table() -> torch.Tensor:
    return (
        torch.rand(2 * _NOISE_VALUES, generator=torch.Generator().manual_seed(0), dtype=torch.float32) * 2 - 1
    )
