"""Of the settings that differ: each smallest set that brings the fault on by itself, and where its numbers turn."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bisect_cli.searching.lines import Edge, Line, is_number, numbers
from bisect_cli.searching.results import GOOD, SAME, SKIPPED, Result
from bisect_cli.searching.subsets import smallest_set

Changes = Mapping[str, Any]  # to A's settings


@dataclass(frozen=True)
class Trigger:
    changes: Changes  # as near to A's values as still gives the fault
    edges: Mapping[str, Edge] = field(default_factory=dict)  # of the numbers among them
    to_run: Sequence[str] = ()  # without these the rest is refused, so they may be innocent

    @property
    def inseparable(self) -> bool:
        """Each is needed to run, as an engine and its model file are, so none can be cleared."""
        return len(self.to_run) == len(self.changes)

    @property
    def blamed(self) -> list[str]:
        return [key for key in self.changes if self.inseparable or key not in self.to_run]


class SettingsSearch:
    """`bad` is known to give the fault, and no change at all to be good. `ask` should remember its answers."""

    def __init__(self, good: Changes, bad: Changes, ask: Callable[[Changes], Result]) -> None:
        self._good, self._bad, self._ask = good, bad, ask
        self.triggers: list[Trigger] = []
        self.undecided: list[str] = []  # settings that do not run with the others at A's values
        self._explore(list(bad))

    def _try(self, keys: Sequence[str]) -> Result:
        return self._ask({key: self._bad[key] for key in keys})

    def _explore(self, keys: list[str]) -> None:
        result = self._try(keys) if keys else None
        if result == SAME:
            needed = smallest_set(keys, lambda some: self._try(some) == SAME)
            self.triggers.append(self._tighten({key: self._bad[key] for key in needed}))
            blamed = self.triggers[-1].blamed or needed
            self._explore([key for key in keys if key not in blamed])
        elif result == SKIPPED and len(keys) > 1:
            self._explore(keys[: len(keys) // 2])
            self._explore(keys[len(keys) // 2 :])
        elif result == SKIPPED:
            # B's value may need another setting in order to run, where a value nearer to A's does not.
            line = self._line(keys[0], {keys[0]: self._bad[keys[0]]})
            if line and (place := line.approach()) is not None:
                self.triggers.append(self._tighten({keys[0]: line.scale.value(place)}))
            else:
                self.undecided.append(keys[0])

    def _tighten(self, changes: dict[str, Any]) -> Trigger:
        def without(key: str) -> Result:
            return self._ask({other: value for other, value in changes.items() if other != key})

        edges, to_run = {}, []
        # Those that the others need in order to run come last: by then the others may do without them.
        for key in sorted(changes, key=lambda key: without(key) == SKIPPED):
            result = without(key)
            if result == SAME:
                del changes[key]
            elif result not in GOOD:
                to_run.append(key)
            elif line := self._line(key, dict(changes)):
                edges[key] = line.narrow(line.scale.start, line.scale.end, near_first=True)
                changes[key] = edges[key].bad
        return Trigger(changes, edges, to_run)

    def _line(self, key: str, changes: Changes) -> Line | None:
        good, bad = self._good.get(key), changes[key]
        if good is None or not (is_number(good) and is_number(bad)) or good == bad:
            return None
        return Line(numbers(good, bad), lambda value: self._ask({**changes, key: value}))
