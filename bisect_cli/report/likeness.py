"""Whether two reports show the same fault."""

from __future__ import annotations

import re
from collections.abc import Callable

from bisect_cli.judge.results import Finding
from bisect_cli.report.model import Report

Find = Callable[[Finding, Report], Finding | None]  # a fault, as a later report has it


def found_again(fault: Finding, report: Report) -> Finding | None:
    """The same tensor of the same layer, even behind another fault. Step and position move with the input."""
    for found in report.findings or filter(None, [report.first]):
        if _kind(found) == _kind(fault) and fault.layer in (found.layer, *found.layers):
            return found
    return None


def first_of_its_kind(fault: Finding, report: Report) -> Finding | None:
    """For layers that are numbered anew: the first fault, if its kind of module, side and causes are the same."""

    def marks(finding: Finding) -> object:
        module = re.sub(r"\b[0-9]+\b", "*", finding.module or "")
        return _kind(finding), module, finding.side, {cause.kind for cause in finding.causes}

    return report.first if report.first and marks(report.first) == marks(fault) else None


def same_fault(earlier: Report, later: Report, find: Find = found_again) -> bool:
    if earlier.verdict != "diverge" or later.verdict != "diverge":
        return False
    return later.first is None if earlier.first is None else find(earlier.first, later) is not None


def _kind(finding: Finding) -> tuple[str, str, bool]:
    return "prefill" if finding.stage == "decode" else finding.stage, finding.tensor, finding.side == "a"
