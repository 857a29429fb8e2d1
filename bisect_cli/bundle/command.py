"""The command that a report prints: it holds nothing private, and runs the same prompts when it is pasted."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace

from bisect_cli.bundle.privacy import is_shareable, with_shareable_prompts
from bisect_cli.cache_root import keep_files
from bisect_cli.case.bodies import as_request
from bisect_cli.case.command import command_line
from bisect_cli.case.quoting import quote
from bisect_cli.case.types import Case, PromptFiles
from bisect_cli.report.model import Report

LONGEST = 30_000  # characters of a command; Windows takes 32,767


def reproducing_command(case: Case, report: Report) -> str:
    """Prompts that are too long, or would have to be redacted, are named by a file."""
    case = with_shareable_prompts(case, report)
    command = quote(command_line(case))
    if not case.prompts or (len(command) <= LONGEST and all(is_shareable(p, case) for p in case.prompts)):
        return command
    if case.prompt_files is None or case.prompt_files.prompts != case.prompts:
        lines = "".join(json.dumps(as_request(prompt)) + "\n" for prompt in case.prompts)
        with suppress(OSError):  # with no cache to write to, they stay spelt out
            file = keep_files("requests", {"requests.jsonl": lines.encode()}) / "requests.jsonl"
            case = replace(case, prompt_files=PromptFiles(("--prompts", str(file)), case.prompts))
    return quote(command_line(case, by_file=True))
