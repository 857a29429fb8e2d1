"""Fingerprints of the checkpoint's weights, each rounded to the format in which a side holds it."""

from __future__ import annotations

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.formats import FLOATS
from bisect_hooks.core.names import label, unlabel
from bisect_hooks.core.sketch import fingerprint
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Fingerprint


class AsHeld:
    def __init__(self, reference: Engine) -> None:
        self._reference = reference
        self._known: dict[tuple[str, str], Fingerprint] = {}  # by label and format

    def by(self, side: Trace) -> dict[str, Fingerprint]:
        by_layer: dict[int | None, dict[str, str]] = {}
        for text, held in side.manifest.weights.items():
            layer, name = unlabel(text)
            by_layer.setdefault(layer, {})[name] = held.format
        found = {}
        for layer, formats in by_layer.items():
            for name, weight in self._reference.weights(layer).items():
                if name in formats:
                    format = formats[name] if formats[name] in FLOATS.keys() - {weight.format} else "float32"
                    key = label(layer, name), format
                    if key not in self._known:
                        self._known[key] = fingerprint(weight, None if format == "float32" else format)
                    found[key[0]] = self._known[key]
        return found
