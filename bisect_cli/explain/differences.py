"""How the sides differ before they run. This is evidence, and never itself a finding."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from bisect_cli.judge.results import Difference
from bisect_cli.recording.sources import Source
from bisect_hooks.core.spec import Spec

# Engines read these in different ways.
_OF_NO_CONSEQUENCE = ("layers", "family", "context", "tied", "unsupported")


def differences(a: Source, b: Source, alone: bool) -> list[Difference]:
    if alone:
        return [Difference(kind="setting", key="cache", a="none", b="as configured")]
    found = []
    for key in {**a.settings, **b.settings, "dtype": None}:
        first, second = _in_effect(a).get(key), _in_effect(b).get(key)
        if first != second:
            found.append(Difference(kind="setting", key=key, a=first, b=second))
    found += _differing("version", a.description.versions, b.description.versions)
    if a.description.spec and b.description.spec:
        found += config_differences(a.description.spec, b.description.spec)
    return found


def config_differences(a: Spec, b: Spec) -> list[Difference]:
    return list(_differing("config", _flat(a), _flat(b)))


def _in_effect(side: Source) -> dict[str, Any]:
    given = {key: value for key, value in side.settings.items() if (key, value) != ("dtype", "auto")}
    return {"dtype": side.description.dtype, **side.description.settings, **given}


def _differing(kind: Any, a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Difference]:
    for key in a:
        if key in b and _plain(a[key]) != _plain(b[key]):
            yield Difference(kind=kind, key=key, a=a[key], b=b[key])


def _plain(value: Any) -> Any:
    """Formats such as GGUF keep numbers in float32."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return f"{value:.6g}" if isinstance(value, float) else value


def _flat(spec: Spec) -> dict[str, Any]:
    flat = {key: value for key, value in vars(spec).items() if key not in _OF_NO_CONSEQUENCE}
    columns: dict[str, list[Any]] = {"window": [layer.window for layer in spec.layers]}
    for layer in spec.layers:
        for key, value in dataclasses.asdict(layer.rope).items() if layer.rope else ():
            columns.setdefault(f"rope.{key}", []).append(value)
    return flat | {key: values[0] if len(set(values)) == 1 else values for key, values in columns.items()}
