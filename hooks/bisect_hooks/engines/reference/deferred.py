"""A tensor that stays in the checkpoint's files until something is computed from it.

Whatever only moves or casts values, such as transformers' stacking of experts, is noted and not done. A product
reads the weight a block at a time, and of a stack only the expert that was taken. The pages are given back at once.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from bisect_hooks.core.mapping import release
from bisect_hooks.core.products import weight_product
from bisect_hooks.core.stacked import Stacked
from bisect_hooks.engines.torch.arrays import to_host

aten = torch.ops.aten
_BLOCK = 1 << 20  # values that are widened at a time
_PRODUCTS = {aten.mm.default, aten.addmm.default}
_SAME = {aten.detach.default, aten.alias.default, aten.clone.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_JOINS = {aten.stack.default, aten.cat.default}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default}
_VIEWS = {
    aten.t.default,
    aten.transpose.int,
    aten.permute.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.expand.default,
    aten.reshape.default,
}


@dataclass(frozen=True, eq=False)
class _Move:
    """An operator that would copy. Among its arguments are views of the files, and other moves."""

    operator: Any
    args: tuple[Any, ...]
    like: torch.Tensor  # its result, without values


_Source: TypeAlias = torch.Tensor | _Move


class Deferred(torch.Tensor):
    source: _Source  # in the format of its files
    casts: tuple[torch.dtype, ...]  # that follow, in order

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, source: _Source, casts: tuple[torch.dtype, ...] = ()) -> Deferred:
        like = _like(source)
        made = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=(like.dtype, *casts)[-1])
        made.source, made.casts = source, casts
        return made

    def __repr__(self) -> str:
        return f"Deferred({tuple(self.shape)}, {self.dtype})"

    def read(self) -> torch.Tensor:
        """A copy that holds no page of a file."""
        values = self._cast(_made(self.source), copy=True).contiguous()
        self._release()
        return values

    def as_stored(self) -> Deferred:
        return Deferred(self.source)

    def on_host(self) -> Any:
        """As `to_host` gives it, but a view of the files where that can be."""
        if not self.casts and isinstance(self.source, torch.Tensor):
            return to_host(self.source)
        if not self.casts and self.ndim == 3:
            matrices = [_taken(self.source, index) for index in range(len(self))]
            views = [to_host(matrix) for matrix in matrices if isinstance(matrix, torch.Tensor)]
            if len(views) == len(matrices):
                return Stacked(views)
        return to_host(self.read())

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if operator in _PRODUCTS and isinstance(args[-1], Deferred) and not kwargs:
            *bias, left = tree_map_only(Deferred, Deferred.read, args[:-1])
            if args[-1].dtype is torch.float32:
                product = _product(left, args[-1].source, args[-1])
                return product.add_(bias[0]) if bias else product
        if operator is aten.bmm.default and isinstance(args[1], Deferred):  # every expert on every token
            return torch.stack([rows @ args[1][index] for index, rows in enumerate(first)])
        if operator in _JOINS and _are_alike(first):
            parts = [part.source for part in first]
            axis = args[1] % first[0].ndim if len(args) > 1 else 0
            return Deferred(_moved(operator, parts, axis), first[0].casts)
        if isinstance(first, Deferred):
            if (result := first._without_reading(operator, args[1:], kwargs)) is not None:
                return result
            if operator._schema.is_mutable:
                raise RuntimeError(
                    "this model changes a weight in place, and the reference leaves them on disk"
                )
        args, kwargs = tree_map_only(Deferred, Deferred.read, (args, kwargs))
        return operator(*args, **kwargs)

    def _without_reading(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result, or None if that takes all of this tensor in memory."""
        if operator in _SAME:
            return Deferred(self.source, self.casts)
        if operator is aten._to_copy.default and str(kwargs.get("device") or "cpu") == "cpu":
            dtype = kwargs.get("dtype") or self.dtype
            if dtype.is_floating_point:
                return Deferred(self.source, self.casts if dtype is self.dtype else (*self.casts, dtype))
        if operator in _VIEWS or operator in _RESHAPES:
            operator = aten.reshape.default if operator in _RESHAPES else operator
            return Deferred(_moved(operator, self.source, *args), self.casts)
        if operator in _SPLITS:
            axis, parts, start = args[1] if args[1:] else 0, [], 0
            for part in operator(_like(self.source), *args):
                stop = start + part.shape[axis]
                parts.append(Deferred(_moved(aten.slice.Tensor, self.source, axis, start, stop), self.casts))
                start = stop
            return parts
        if operator in (aten.embedding.default, aten.index.Tensor) and isinstance(self.source, torch.Tensor):
            rows = self._cast(operator(self.source, *args, **kwargs))
            self._release()
            return rows
        if operator is aten.index.Tensor and len(args[0]) == 1 and args[0][0].dtype is torch.int64:
            [experts] = args[0]
            chosen = [Deferred(_taken(self.source, int(n)), self.casts).read() for n in experts.flatten()]
            return torch.stack(chosen).view(*experts.shape, *self.shape[1:]) if chosen else None
        if operator is aten.equal.default and self.ndim == 2 and args[0].shape == self.shape:
            return _are_equal(self, args[0])
        return None

    def _cast(self, values: torch.Tensor, copy: bool = False) -> torch.Tensor:
        for dtype in self.casts:
            values = values.to(dtype)
        return values.clone() if copy and not self.casts else values

    def _release(self) -> None:
        for view in _views(self.source):
            release(_as_array(view))


def from_file(values: np.ndarray, dtype: torch.dtype) -> Deferred:
    bits = without_copying(values.view(np.int16) if dtype is torch.bfloat16 else values)
    return Deferred(bits.view(dtype))


def without_copying(values: np.ndarray) -> torch.Tensor:
    with warnings.catch_warnings():  # that the mapped file is read-only
        warnings.simplefilter("ignore")
        return torch.from_numpy(values)


def _like(source: _Source) -> torch.Tensor:
    if isinstance(source, _Move):
        return source.like
    return torch.empty(source.shape, dtype=source.dtype, device="meta")


def _are_alike(parts: Any) -> bool:
    return all(isinstance(part, Deferred) for part in parts) and (
        len({(_like(part.source).dtype, part.casts, part.ndim) for part in parts}) == 1
    )


def _moved(operator: Any, first: Any, *args: Any) -> _Source:
    """`first` is a source, or a list of them. The result is a plain view wherever that can be."""
    if isinstance(first, torch.Tensor) and (operator is not aten.reshape.default or first.is_contiguous()):
        return operator(first, *args)
    if operator is aten.select.int and args[0] == 0:
        return _taken(first, args[1])
    if operator is aten.t.default and first.operator is aten.cat.default and first.like.ndim == 2:
        parts, axis = first.args
        return _moved(aten.cat.default, [_moved(operator, part) for part in parts], 1 - axis)
    if operator is aten.slice.Tensor and first.operator is aten.cat.default and args[0] == first.args[1]:
        (parts, axis), start = first.args, 0
        wanted = range(first.like.shape[axis])[slice(*args[1:])] if args[2:] else None
        for part in parts:
            stop = start + _like(part).shape[axis]
            if wanted == range(start, stop):
                return part
            start = stop
    if operator in _JOINS:  # torch is slow to do this without values
        shape, [axis] = list(_like(first[0]).shape), args
        if operator is aten.stack.default:
            shape.insert(axis, len(first))
        else:
            shape[axis] = sum(_like(part).shape[axis] for part in first)
        return _Move(operator, (first, axis), torch.empty(shape, dtype=_like(first[0]).dtype, device="meta"))
    like = operator(_like(first), *args)
    return _Move(operator, (first, *args), torch.empty(like.shape, dtype=like.dtype, device="meta"))


def _taken(source: _Source, index: int) -> _Source:
    """`source[index]`, from only the parts that it needs."""
    if isinstance(source, torch.Tensor):
        return source[index]
    operator, (first, *args), axes = source.operator, source.args, source.like.ndim
    if operator is aten.stack.default and args == [0]:
        return first[index]
    if operator in _JOINS and args != [0]:
        return _moved(operator, [_taken(part, index) for part in first], args[0] - 1)
    if operator is aten.transpose.int and all(axis % axes for axis in args):
        return _moved(operator, _taken(first, index), *(axis % axes - 1 for axis in args))
    if operator is aten.slice.Tensor and args and args[0] % axes:
        return _moved(operator, _taken(first, index), args[0] % axes - 1, *args[1:])
    return _Move(aten.select.int, (source, 0, index), source.like[index])


def _made(source: Any) -> Any:
    if isinstance(source, _Move):
        return source.operator(*map(_made, source.args))
    return [_made(part) for part in source] if isinstance(source, list) else source


def _views(source: _Source) -> Iterator[torch.Tensor]:
    if isinstance(source, torch.Tensor):
        yield source
        return
    for argument in tree_leaves(source.args):
        if isinstance(argument, torch.Tensor | _Move):
            yield from _views(argument)


def _as_array(view: torch.Tensor) -> np.ndarray:
    return view.view(torch.int16).numpy().view(np.uint16) if view.dtype is torch.bfloat16 else view.numpy()


def _product(left: torch.Tensor, right: _Source, weight: Deferred) -> torch.Tensor:
    """`left` [row, in] times `right` [in, out], which is `weight` or some of its columns."""
    if isinstance(right, _Move):
        if right.operator is aten.cat.default and right.args[1] == 1:
            return torch.cat([_product(left, part, weight) for part in right.args[0]], dim=1)
        return left @ Deferred(right, weight.casts).read()

    def compute() -> np.ndarray:
        # Unless a column's values lie together, each block would touch every page.
        columns = max(_BLOCK // len(right), 1) if right.stride(0) == 1 else right.shape[1]
        result = left.new_empty(len(left), right.shape[1])
        for block, into in zip(right.split(columns, dim=1), result.split(columns, dim=1)):
            into.copy_(left @ weight._cast(block))
            release(_as_array(block))
        return result.numpy()

    # A cast to the file's own format, or from there to float32, changes no value.
    casts = [dtype for dtype in weight.casts if dtype not in (right.dtype, torch.float32)]
    roundings = tuple(str(dtype).removeprefix("torch.") for dtype in casts)
    return torch.from_numpy(weight_product(left.detach().numpy(), _as_array(right).T, roundings, compute))


def _are_equal(first: Deferred, second: torch.Tensor) -> bool:
    """transformers asks this of two tables that it may tie."""
    rows = max(_BLOCK // first.shape[1], 1)
    for start in range(0, len(first), rows):
        one, other = (_rows(table, start, start + rows) for table in (first, second))
        if not torch.equal(one, other):
            return False
    return True


def _rows(table: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    if not isinstance(table, Deferred):
        return table[start:stop]
    return Deferred(_moved(aten.slice.Tensor, table.source, 0, start, stop), table.casts).read()
