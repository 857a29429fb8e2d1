"""A value, or a norm's square, that float16 cannot hold."""

from __future__ import annotations

import numpy as np

from bisect_cli.judge.allowance import operands
from bisect_cli.judge.faults import Scene
from bisect_cli.report.model import Cause
from bisect_hooks.core.formats import FLOAT16_MAX
from bisect_hooks.core.names import NORMS


def overflow(scene: Scene) -> Cause | None:
    rows = scene.compared
    row = rows.first_failing()
    too_large = np.abs(rows.expected[row]) > FLOAT16_MAX
    if too_large.any() and not np.isfinite(rows.actual[row][too_large]).any():
        evidence = f"The result reaches {np.abs(rows.expected[row]).max():,.0f}, past float16's 65,504."
        return Cause(kind="overflow", evidence=evidence, advice="Use bfloat16 or float32.")
    inputs = [scene.tensors[name][row] for name in operands(rows.tensor, scene.tensors)]
    if rows.tensor in NORMS and inputs and not rows.actual[row].any():
        peak = float(np.abs(np.sum(inputs, axis=0)).max())
        if peak**2 > FLOAT16_MAX:
            evidence = f"The input reaches {peak:,.0f}, and its square exceeds float16's 65,504. The row is all zeros."
            return Cause(kind="overflow", evidence=evidence, advice="Compute the norms in float32.")
    return None
