"""Which arguments of a module's call are points."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

# Arguments that layers share. They are no points: a wrong table is the fault of the first module that uses it.
_TABLES = re.compile(r"mask|position|distance|bias|alibi|cos$|sin$|freq|rope|rotary|past|cache")


def judged_arguments(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, str]:
    """Each one's name, by its place among `[*args, *kwargs.values()]`.

    They come in the order of the signature, so that which is first does not depend on how the call is written.
    """
    kind: Any = type(module)
    parameters, values = _parameter_names(kind), [*args, *kwargs.values()]
    unnamed = [""] * (len(args) - len(parameters))  # those that go to `*args`
    keys = [*parameters[: len(args)], *unnamed, *kwargs]

    def rank(place: int) -> int:
        return parameters.index(keys[place]) if keys[place] in parameters else len(parameters) + place

    return {
        place: keys[place] or f"input{place}"
        for place in sorted(range(len(keys)), key=rank)
        if isinstance(values[place], torch.Tensor) and not _TABLES.search(keys[place])
    }


def as_call(
    values: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`values` stand for `[*args, *kwargs.values()]`. Returns them as positional and keyword arguments again."""
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :]))


@functools.cache
def _parameter_names(kind: Any) -> list[str]:
    """Of the class's own forward, which a patch's wrapper stands in for."""
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
