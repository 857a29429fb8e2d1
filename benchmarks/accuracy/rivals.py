"""Gives each rule of `baselines.py` its best setting: the one with the fewest misses and false alarms together.

The setting is chosen after the fact, on the trials that are scored, and anew for each number format. That favours
the rules, since the tool has one setting, fixed before the run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.accuracy.baselines import LIMITS, RULES
from benchmarks.accuracy.trial import Result


@dataclass(frozen=True)
class Setting:
    variant: str
    limit: float

    def __str__(self) -> str:
        return f"{self.variant} {self.limit:g}"

    def is_right(self, result: Result) -> bool:
        return self.limit in result.baselines[self.variant]


def best_setting(rule: str, results: Sequence[Result]) -> Setting:
    """Of equally good ones, that with the fewest false alarms."""

    def merit(setting: Setting) -> tuple[int, int]:
        right = [result for result in results if result.counts and setting.is_right(result)]
        return len(right), sum(not result.faulty for result in right)

    return max((Setting(variant, limit) for variant in RULES[rule] for limit in LIMITS), key=merit)


def best_by_format(rule: str, results: Sequence[Result]) -> dict[str, Setting]:
    formats = sorted({result.narrowest for result in results})
    return {format: best_setting(rule, [r for r in results if r.narrowest == format]) for format in formats}
