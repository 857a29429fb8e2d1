"""What a command makes of being started several times by torchrun."""

from __future__ import annotations

import os

from bisect_cli.case.types import Case
from bisect_cli.errors import CaseError


def can_use_ranks(case: Case) -> bool:
    """Whether torchrun has started this command several times, on a case whose work they can divide."""
    return _is_launched() and case.a.is_reference and case.b.trace is not None


def helps_rank_0(case: Case) -> bool:
    return can_use_ranks(case) and os.environ.get("RANK", "0") != "0"


def require_one_process(case: Case) -> None:
    """Each rank would do all of the work, and write the same report."""
    if _is_launched() and case.a.is_reference:
        raise CaseError(
            "On several ranks, only the command `run CHECKPOINT b.trace -a engine=reference` divides its work. "
            "Record B first and give that command, or run this one without torchrun."
        )


def _is_launched() -> bool:
    """Cluster schedulers set WORLD_SIZE for whatever runs in a job, so that alone does not count."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
