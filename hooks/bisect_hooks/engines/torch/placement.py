"""Where the settings put a model: on one device, or by a `device_map` on several and on disk. Imports no torch."""

from __future__ import annotations

import re
from typing import Any

from bisect_hooks.core.devices import claims_a_gpu
from bisect_hooks.core.settings import Gpus, Settings, family

_MAP = "engine_args.device_map"
_BY_FREE_MEMORY = ("auto", "balanced", "balanced_low_0", "sequential")
_GPU = re.compile(r"(?:cuda|xpu):?(\d*)|(\d+)")


def fills_the_gpus(settings: Settings) -> bool:
    """Such a map goes by the memory that is free, so beside another side it would not be the user's own."""
    return settings.get(_MAP) in _BY_FREE_MEMORY and claims_a_gpu(settings)


def gpus_of(settings: Settings) -> Gpus | None:
    if settings.get(_MAP) in _BY_FREE_MEMORY:
        return Gpus(None, certain=False)
    if settings.get("tensor_parallel", 1) > 1:
        return Gpus(tuple(range(settings["tensor_parallel"])), certain=False)
    given = settings.get(_MAP)
    places: list[Any] = [*given.values()] if isinstance(given, dict) else [given]
    places += [settings.get("device"), *family(settings, f"{_MAP}.").values()]
    found = [match for place in places if (match := _GPU.fullmatch(str(place)))]
    numbers = {int(match[1] or match[2] or 0) for match in found}
    return Gpus(tuple(sorted(numbers))) if numbers else None
