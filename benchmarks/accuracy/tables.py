"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from benchmarks.accuracy import baselines, suites
from benchmarks.accuracy.trial import Result


def markdown(results: Sequence[Result]) -> str:
    parts = []
    for name, own in grouped(results, lambda result: result.suite).items():
        suite = suites.load(name)
        parts += [f"### Suite `{name}`", (suite.__doc__ or "").strip()]
        parts.append(getattr(suite, "table", scores)(own))
    return "\n\n".join(parts) + "\n"


def scores(results: Sequence[Result], by: str = "kind") -> str:
    faults = grouped([r for r in results if r.faulty and r.counts], lambda r: getattr(r, by))
    healthy = grouped([r for r in results if not r.faulty], lambda r: getattr(r, by))
    others, parts = list(baselines.NAMES.values()), []
    if faults:
        faults["**all**"] = [r for group in faults.values() for r in group]
        rows = [
            [name, len(g), sum(r.right for r in g), sum(r.late for r in g)]
            + [sum(r.cause == cause for r in g) for cause in ("right", "wrong")]
            + [sum(r.extra > 0 for r in g)]
            + _baselines(g, True)
            for name, g in faults.items()
        ]
        header = [
            by,
            "faults",
            "placed",
            "a later row",
            "right cause",
            "wrong cause",
            "false findings too",
            *others,
        ]
        parts.append(table(header, rows))
    if small := [r for r in results if r.faulty and not r.counts]:
        parts.append(
            f"{len(small)} more were within three times the healthy twin's error; "
            f"{sum(r.right for r in small)} of those were placed too."
        )
    if healthy:
        healthy["**all**"] = [r for group in healthy.values() for r in group]
        rows = [
            [name, len(g), sum(not r.right for r in g), *_baselines(g, False)] for name, g in healthy.items()
        ]
        parts.append(table([by, "healthy pairs", "false alarms", *others], rows))
    return "\n\n".join(parts)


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


def _baselines(group: Sequence[Result], right: bool) -> list[object]:
    scored = [r.baselines for r in group if r.baselines]
    of = "" if len(scored) == len(group) else f" of {len(scored)}"
    return [f"{sum(s[name] == right for s in scored)}{of}" if scored else "" for name in baselines.NAMES]
