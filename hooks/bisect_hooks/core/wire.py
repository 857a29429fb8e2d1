"""Our dataclasses to and from strict JSON, checked against their annotations, with nothing but the stdlib."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")
_hints = functools.cache(typing.get_type_hints)


def to_json(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    return to_json(value.tolist()) if hasattr(value, "tolist") else str(value)


def from_json(kind: type[T], value: Any, where: str = "") -> T:
    """Raises ValueError naming the field. Unknown fields are skipped, so that a later release may add some."""
    return typing.cast(T, _read(kind, value, where or getattr(kind, "__name__", "value").lower()))


def _read(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (typing.Union, types.UnionType):
        return None if value is None else _read(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_read(arguments[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _read(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        given = {}
        for field in dataclasses.fields(kind):
            if field.name in value:
                given[field.name] = _read(
                    _hints(kind)[field.name], value[field.name], f"{where}.{field.name}"
                )
            elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
                raise ValueError(f"{where} has no {field.name}")
        return kind(**given)
    if kind is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    if type(value) is kind and not (kind is int and abs(value) >= 2**63):
        return value
    raise ValueError(f"{where} has a value of the wrong type")
