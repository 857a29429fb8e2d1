"""Turns a cause into a flag, where the sides differ in a setting that bears on it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from bisect_cli.judge.results import Cause, Difference, Finding
from bisect_hooks.core.formats import is_format, roundoff
from bisect_hooks.core.names import CACHES

_FORMATS = ("precision", "dtype")
# Words in a setting's key, the most telling first.
_TOPICS = {
    "overflow": _FORMATS,
    "precision": ("autocast", *_FORMATS),
    "quantization": ("quantiz",),
    "mask": ("window", "attention", "attn", "length", "cache", "chunk"),
    "softcap": ("softcap", "attention", "attn"),
    "cache": ("cache",),
    "rope": ("rope",),
    "norm": ("norm_eps",),
    "activation": ("hidden_act",),
}


def with_flag(cause: Cause, found: Finding, differences: Sequence[Difference]) -> Cause:
    if found.side == "both":
        return cause
    side, topics = found.side or "b", _TOPICS.get(cause.kind, ())
    numeric = cause.kind in ("overflow", "precision")
    if numeric and found.tensor == "attn":
        topics = ("attention", *topics)
    elif numeric and found.tensor in CACHES:
        topics = ("cache", *topics)
    elif numeric and "norm" in f"{found.tensor} {cause.advice}":
        topics = ("norm_dtype", *topics)
    settings = [d for d in differences if d.kind == "setting" and not d.key.startswith("env.")]
    for topic in topics:
        flags = []
        for setting in sorted(settings, key=lambda setting: len(setting.key)):
            own, wanted = (setting.a, setting.b) if side == "a" else (setting.b, setting.a)
            if topic not in setting.key or own is None:
                continue
            if numeric and is_format(str(own)):
                if own == "float32":
                    continue
                wanted = wanted if is_format(str(wanted)) and _is_better(cause, wanted, own) else "float32"
            if isinstance(wanted, str | int | float):
                value = str(wanted).lower() if isinstance(wanted, bool) else wanted
                flags.append(f"-{side} {shlex.quote(f'{setting.key}={value}')}")
        if flags:
            # Lengths bound one another, so one changed alone may make no sense.
            chosen = " ".join(flags if topic == "length" else flags[:1])
            return cause.model_copy(update={"advice": f"{cause.advice} Try {chosen}"})
    return cause


def _is_better(cause: Cause, wanted: str, own: str) -> bool:
    return wanted != "float16" if cause.kind == "overflow" else roundoff(wanted) < roundoff(own)
