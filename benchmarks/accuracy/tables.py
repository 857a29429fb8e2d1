"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from benchmarks.accuracy import baselines, rivals, suites
from benchmarks.accuracy.trial import Result


def markdown(results: Sequence[Result]) -> str:
    parts = []
    for name, own in grouped(results, lambda result: result.suite).items():
        suite = suites.load(name)
        parts += [f"### Suite `{name}`", (suite.__doc__ or "").strip()]
        parts.append(getattr(suite, "table", scores)(own))
    if scored := [result for result in results if result.baselines]:
        parts += ["### Rival rules", (rivals.__doc__ or "").strip(), against_rivals(scored)]
    return "\n\n".join(parts) + "\n"


def scores(results: Sequence[Result], by: str = "kind") -> str:
    parts = []
    if faults := [result for result in results if result.faulty]:
        groups = grouped(faults, lambda result: getattr(result, by)) | {"**all**": faults}
        counts = {name: _fault_counts(group) for name, group in groups.items()}
        parts.append(table([by, *counts["**all**"]], [[name, *own.values()] for name, own in counts.items()]))
    if healthy := [result for result in results if not result.faulty]:
        groups = grouped(healthy, lambda result: getattr(result, by)) | {"**all**": healthy}
        rows = [[name, len(group), sum(not r.right for r in group)] for name, group in groups.items()]
        parts.append(table([by, "healthy pairs", "false alarms"], rows))
    return "\n\n".join(parts)


def _fault_counts(faults: Sequence[Result]) -> dict[str, int]:
    scored, small = [r for r in faults if r.counts], [r for r in faults if not r.counts]
    return {
        "faults scored": len(scored),
        "placed": sum(r.right for r in scored),
        "a later row": sum(r.late for r in scored),
        "right cause": sum(r.cause == "right" for r in scored),
        "wrong cause": sum(r.cause == "wrong" for r in scored),
        "false findings too": sum(r.extra > 0 for r in scored),
        "too small to score": len(small),
        "of those, placed": sum(r.right for r in small),
        "of those, a wrong cause": sum(r.cause == "wrong" for r in small),
    }


def against_rivals(results: Sequence[Result]) -> str:
    """The tool and each rule on the same trials, and then the settings that the rules were given."""
    rows, settings = [["bisect-cli", *_tally(results, [r.right for r in results])]], []
    for rule in baselines.RULES:
        single, by_format = rivals.best_setting(rule, results), rivals.best_by_format(rule, results)
        right = [by_format[result.narrowest].is_right(result) for result in results]
        rows.append([f"{rule}, a setting for each format", *_tally(results, right)])
        rows.append([f"{rule}, one setting", *_tally(results, [single.is_right(r) for r in results])])
        settings += [[rule, format, setting] for format, setting in (by_format | {"all": single}).items()]
    header = ["rule", "faults placed", "false alarms", "too small to score, yet placed"]
    return table(header, rows) + "\n\n" + table(["rule", "format", "best setting"], settings)


def _tally(results: Sequence[Result], right: Sequence[bool]) -> list[str]:
    placed = [is_right for r, is_right in zip(results, right) if r.faulty and r.counts]
    alarms = [not is_right for r, is_right in zip(results, right) if not r.faulty]
    small = [is_right for r, is_right in zip(results, right) if r.faulty and not r.counts]
    return [f"{sum(each)} of {len(each)}" for each in (placed, alarms, small)]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def grouped(results: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups
