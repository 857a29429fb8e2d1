"""Whether two reports show the same fault."""

from __future__ import annotations

from bisect_cli.report.model import Finding, Report


def same_fault(earlier: Report, later: Report) -> bool:
    """The same tensor of the same layer, even behind another fault. Step and position move with the input."""
    if earlier.verdict != "diverge" or later.verdict != "diverge":
        return False
    if (first := earlier.first) is None:
        return later.first is None
    return any(
        _kind(found) == _kind(first) and first.layer in (found.layer, *found.layers)
        for found in later.findings or filter(None, [later.first])
    )


def _kind(finding: Finding) -> tuple[str, str, bool]:
    return "prefill" if finding.stage == "decode" else finding.stage, finding.tensor, finding.side == "a"
