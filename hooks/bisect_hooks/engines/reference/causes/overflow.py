"""Any operator's result that float16 cannot hold, as a twin meets it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_hooks.core.measured import Reproduction
from bisect_hooks.engines.reference.causes.culprit import Culprit


def causes(culprit: Culprit) -> Iterator[Reproduction]:
    point = culprit.point
    first = np.flatnonzero(np.isinf(point.errors))[0]
    for twin in culprit.call.twins:
        overflow, values = twin.overflows.get(point.key), twin.values.get(point.key)
        if overflow and values is not None and not np.isfinite(values[first]).all():
            is_score = point.key[1] == "attn" and overflow.operator in ("bmm", "baddbmm")
            what = "a query times a key" if is_score else f"the result of {overflow.operator}"
            claim = f"overflows in {culprit.path}: {what} reaches {overflow.peak:,.0f}, past float16's 65,504"
            advice = "Compute attention scores in float32." if is_score else "Use bfloat16 or float32."
            yield Reproduction("overflow", claim, advice, None)
            return
