"""Why a tensor is wrong. A cause is reported only when it reproduces the side's tensor."""

from __future__ import annotations

import numpy as np

from bisect_cli.judge.causes.overflow import overflow
from bisect_cli.judge.faults import Fault, Scene, with_causes
from bisect_cli.report.model import Finding


def explain(fault: Fault) -> Finding:
    if not isinstance(fault.scene, Scene):
        return fault.finding
    with np.errstate(all="ignore"):
        cause = overflow(fault.scene)
    return with_causes(fault.finding, cause) if cause else fault.finding
