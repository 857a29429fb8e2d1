"""Takes home folders and secrets out of what is shared, without changing the tokens that it reruns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bisect_cli.case.secrets import scrub
from bisect_cli.case.types import Case, Prompt
from bisect_cli.report.model import Report
from bisect_cli.report.text import without_home

# A trace may have been recorded by another user, or on another system.
_ANY_HOME = re.compile(
    r"(?<![\w.~-])(?:(?:-[A-Z])?/(?:home|Users)/|[A-Za-z]:[\\/]+Users[\\/]+)[^\\/\s\"':;,]+"
)


def shareable(value: Any, case: Case) -> Any:
    """A copy of a text, or of JSON-like data."""
    secrets = {"a": case.a.settings, "b": case.b.settings}
    cleaned: dict[str, str] = {}

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            if item not in cleaned:
                cleaned[item] = _ANY_HOME.sub("~", without_home(scrub(item, secrets)))
            return cleaned[item]
        if isinstance(item, Mapping):
            return {clean(key): clean(inner) for key, inner in item.items()}
        return [clean(inner) for inner in item] if isinstance(item, list | tuple) else item

    return clean(value)


def is_shareable(prompt: Prompt, case: Case) -> bool:
    written = [
        prompt.text,
        prompt.pair,
        prompt.template_args,
        prompt.batch,
        prompt.series,
        *(prompt.messages or ()),
    ]
    return shareable(written, case) == written


def with_shareable_prompts(case: Case, report: Report) -> Case:
    """Cleaned, a text would be another prompt. So one that cleaning would change becomes the ids that it ran as.

    It stays as it is where nothing ran, and where the fault is in tokenizing it, which ids would not show.
    """
    if len(report.requests) != len(case.prompts):
        return case
    tokenized = {finding.request for finding in report.findings if finding.stage == "tokens"}

    def kept(number: int, prompt: Prompt) -> Prompt:
        if number in tokenized or is_shareable(prompt, case):
            return prompt
        return prompt.as_ids(report.requests[number].token_ids)

    prompts, files = tuple(kept(*numbered) for numbered in enumerate(case.prompts)), case.prompt_files
    if files and files.prompts == case.prompts:  # a command may still name the file that they came from
        files = replace(files, prompts=prompts)
    return replace(case, prompts=prompts, prompt_files=files)
