"""Reads `--range` and `--versions`: each is one thing to move in a case, between two ends."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from bisect_cli.case.bodies import Reader
from bisect_cli.case.documents import Bare
from bisect_cli.case.entries import entries
from bisect_cli.case.options import checked_options
from bisect_cli.case.settings import resolve
from bisect_cli.case.types import Case
from bisect_cli.case.values import as_it_looks, plain_key, shown
from bisect_cli.errors import CaseError
from bisect_cli.searching.lines import is_number

LENGTH, STEPS = "prompt_length", "steps"
Spans = str | Iterable[str] | Mapping[str, tuple[Any, Any]]  # KEY=ONE..OTHER, or a table of pairs

_SPAN = re.compile(r"\s*-{0,2}(\w[\w.-]*)\s*==?\s*(\S+?)\s*\.{2,3}\s*(\S+)\s*")
_PACKAGE = re.compile(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.ASCII)


@dataclass(frozen=True)
class Axis:
    key: str
    start: Any  # LOW, or GOOD
    end: Any
    package: bool = False


def read_axes(case: Case, ranges: Spans = (), versions: Spans = ()) -> list[Axis]:
    if case.b.trace:
        raise CaseError(
            "Side B is a trace, and a search must run it again. Give a model or a file of settings."
        )
    axes = [_releases(*span) for span in _spans(versions, "--versions", "transformers=4.42.4..4.40.0")]
    axes += [_range(case, *span) for span in _spans(ranges, "--range", "cache_length=64..4096")]
    for number, axis in enumerate(axes):
        if axis.start == axis.end:
            raise CaseError(f"Both ends of {axis.key} are {axis.start}. Give two that differ.")
        if any(axis.key == other.key for other in axes[:number]):
            raise CaseError(f"{axis.key} has two ranges. Keep one.")
    return axes


def _spans(given: Spans, option: str, example: str) -> list[tuple[str, str, str]]:
    if isinstance(given, Mapping):
        given = [
            f"{key}={'..'.join(map(str, ends)) if isinstance(ends, tuple | list) else ends}"
            for key, ends in given.items()
        ]
    spans = []
    for word in [given] if isinstance(given, str) else given:
        if len(word) > 300 or not (match := _SPAN.fullmatch(word)):
            raise CaseError(f"{option} needs a name and two ends, as in {example}, not {shown(word)}.")
        spans.append((match[1], match[2], match[3]))
    return spans


def _releases(package: str, good: str, bad: str) -> Axis:
    if not _PACKAGE.fullmatch(package):
        raise CaseError(f"{shown(package)} is no package's name. Write it as pip takes it.")
    try:
        return Axis(package, str(Version(good)), str(Version(bad)), package=True)
    except InvalidVersion:
        raise CaseError(
            f"--versions needs two releases, such as 4.42.4..4.40.0, not {good}..{bad}."
        ) from None


def _range(case: Case, written: str, *ends: str) -> Axis:
    key = plain_key(written)
    values: list[Any]
    if key in (LENGTH, STEPS) and case.a.trace:
        raise CaseError(f"Side A is a trace, which fixes {key}. Give a model as side A.")
    if key == LENGTH and case.prompts and case.prompts[-1].needs_processor:
        raise CaseError(
            "A prompt with an image, a sound or a second text cannot be cut to a length. Drop the range."
        )
    if key == LENGTH:
        values = [Reader().prompts({"length": end})[0].length for end in ends]
    elif key == STEPS:
        values = [checked_options({STEPS: end}, Path())[STEPS] for end in ends]
    else:
        given = [entries([f"engine={case.b.settings['engine']}", f"{written}={end}"]) for end in ends]
        key = given[0][-1].key
        values = [resolve(words, [])[0].get(key) for words in given]
        if key.startswith("env."):
            values = [as_it_looks(key, Bare(end)) for end in ends]
    if not all(map(is_number, values)):
        raise CaseError(f"--range needs a setting that is a number, and {key}={'..'.join(ends)} is not one.")
    return Axis(key, *values)
