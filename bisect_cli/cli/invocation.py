"""What one invocation knows before its options are parsed, since even a usage error must leave JSON."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_OUTPUTS = ("--json", "--markdown", "--html", "--bundle")


@dataclass
class Invocation:
    argv: list[str]  # up to `--`
    settings: list[str] = field(default_factory=list)  # the words after it
    json: str | None = None  # where JSON is still owed
    inputs: set[Path] = field(default_factory=set)  # what no output may replace
    secrets: dict[str, object] = field(default_factory=dict)  # settings, to scrub messages by


def scan(argv: Sequence[str], take_values: Collection[str]) -> Invocation:
    """`take_values` are the options whose next word is a value, even if it reads `--` or `--json`."""
    found = Invocation(list(argv))
    words = enumerate(argv)
    values = []
    for index, word in words:
        if word == "--" and argv[0] != "show":
            found.argv, found.settings = list(argv[:index]), list(argv[index + 1 :])
            break
        option, equals, value = word.partition("=")
        if word in take_values:
            option, value = word, next(words, (0, ""))[1]
        elif not (equals and option in take_values):
            option, value = "", word
        if option == "--json":
            found.json = value or None
        elif option not in (*_OUTPUTS, "-p", "--prompt") and index:
            values.append(value)
    for value in values + found.settings:
        key, equals, rest = value.partition("=")
        found.inputs |= {Path(name) for name in (value, rest, rest.rpartition(":")[0]) if name}
        if equals:
            found.secrets[f"{len(found.secrets)}.{key}"] = rest
    return found
