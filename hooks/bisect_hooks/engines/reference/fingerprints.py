"""Fingerprints of the checkpoint's weights, each rounded to the format in which a side holds it."""

from __future__ import annotations

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.formats import FLOATS
from bisect_hooks.core.names import label
from bisect_hooks.core.sketch import fingerprint
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Fingerprint


class AsHeld:
    def __init__(self, reference: Engine) -> None:
        self._reference = reference
        self._known: dict[tuple[str, str | None], Fingerprint] = {}  # by label and rounding

    def by(self, side: Trace) -> dict[str, Fingerprint]:
        found = {}
        for layer, held in side.manifest.weights_by_layer().items():
            for name, weight in self._reference.weights(layer).items():
                if name not in held:
                    continue
                text, format = label(layer, name), held[name].format
                rounded_to = format if format in FLOATS and format not in (weight.format, "float32") else None
                if (text, rounded_to) not in self._known:
                    self._known[text, rounded_to] = fingerprint(weight, rounded_to)
                found[text] = self._known[text, rounded_to]
        return found
