"""Whether two reports show the same fault."""

from __future__ import annotations

from bisect_cli.judge.results import Finding
from bisect_cli.report.model import Report


def same_fault(earlier: Report, later: Report) -> bool:
    if earlier.verdict != "diverge" or later.verdict != "diverge":
        return False
    return later.first is None if earlier.first is None else found_again(earlier.first, later) is not None


def found_again(fault: Finding, report: Report) -> Finding | None:
    """The same tensor of the same layer, even behind another fault. Step and position move with the input."""
    for found in report.findings or filter(None, [report.first]):
        if _kind(found) == _kind(fault) and fault.layer in (found.layer, *found.layers):
            return found
    return None


def _kind(finding: Finding) -> tuple[str, str, bool]:
    return "prefill" if finding.stage == "decode" else finding.stage, finding.tensor, finding.side == "a"
