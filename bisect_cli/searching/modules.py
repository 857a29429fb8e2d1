"""The fewest modules of a torch side that must run in float32 for the sides to agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bisect_cli.judge.results import Finding
from bisect_cli.report.model import Report

# With these kept in float32; None if that cannot run. With True the report says where rounding costs most.
Ask = Callable[[Sequence[str], bool], Report | None]

MOST_ROUNDS = 8  # of keeping what is found faulty or costly, and looking again
MOST_DOUBTED = 16  # modules are each left out once, if they are no more than this


@dataclass(frozen=True)
class KeptModules:
    modules: Sequence[str]
    report: Report  # with them in float32
    fewest: bool  # each was shown to be needed


def modules_in_float32(report: Report, ask: Ask) -> KeptModules | None:
    """The sides may still diverge with what this finds, though no operation is then at fault."""
    kept: list[str] = []
    for _ in range(MOST_ROUNDS):
        more = [] if report.verdict == "agree" else _next_modules(report, kept, ask)
        larger = [module for module in kept if not _is_within(module, more)] + more
        if not more or (answer := ask(larger, False)) is None:
            break
        kept, report = larger, answer
    if not kept or report.first is not None:
        return None
    if report.verdict != "agree" or len(kept) > MOST_DOUBTED:
        return KeptModules(kept, report, False)
    fewest = True
    for module in list(kept):
        without = [other for other in kept if other != module]
        answer = ask(without, False)  # with none left, that is the case itself
        fewest &= answer is not None
        if answer and answer.verdict == "agree":
            kept, report = without, answer
    return KeptModules(kept, report, fewest)


def _next_modules(report: Report, kept: Sequence[str], ask: Ask) -> list[str]:
    first = report.first
    if first is None:
        whole = ask(kept, True)
        costliest = whole.impact.costliest if whole else None
        return [costliest.module] if costliest and costliest.side == "b" else []
    if first.side in ("a", "both") or not first.module:
        return []
    if _is_within(first.module, kept):  # its output is too large for the module that it goes to
        inside = next(module for module in kept if _is_within(first.module, [module]))
        parent = inside.rstrip("0123456789").rstrip(".").rpartition(".")[0]
        return [parent] if parent else []
    return [module for module in _in_its_layers(first) if not _is_within(module, kept)]


def _in_its_layers(found: Finding) -> list[str]:
    path = f"{found.module}."
    others = [path.replace(f".{found.layer}.", f".{layer}.", 1) for layer in found.layers]
    return [module.removesuffix(".") for module in dict.fromkeys([path, *others])]


def _is_within(path: str, modules: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)
