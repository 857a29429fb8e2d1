"""Turns the groups of options into Arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import typer

from bisect_cli.case.arguments import Arguments
from bisect_cli.case.documents import parse_json
from bisect_cli.case.entries import ASSIGNMENT
from bisect_cli.case.values import shown
from bisect_cli.cli.invocation import Invocation
from bisect_cli.cli.options import Input, Running, Sides, Verdict
from bisect_cli.cli.terminal import ask_trust
from bisect_cli.errors import CaseError


def comparison_arguments(
    context: typer.Context, where: Sides, input: Input, verdict: Verdict, running: Running, dry_run: bool
) -> Arguments:
    """Of the commands that have two sides."""
    _check_sides(where, context.args)
    return arguments_of(context.obj, where, input, running, vars(verdict) | {"dry_run": dry_run or None})


def arguments_of(
    invocation: Invocation, where: Sides, input: Input, running: Running, more: Mapping[str, Any]
) -> Arguments:
    """`more` holds the command's further options, by the names that they have under `run` in a case file."""
    requests: list[Any] = [{"text": text} for text in input.prompt or ()]
    requests += [{"file": name} for name in input.prompt_file or ()]
    requests += [{"token_ids": ids} for ids in input.token_ids or ()]
    requests += [{"length": length} for length in input.prompt_length or ()]
    requests += [_request(line) for line in input.request or ()]
    options = {
        "steps": input.steps,
        "rows": input.rows,
        "chat": input.chat or None,
        "timeout": running.timeout,
        "repeat": running.repeat,
        "concurrency": running.concurrency,
        "no_cache": running.no_cache or None,
        **more,
    }
    return Arguments(
        a=where.a,
        b=where.b,
        shared=[*(where.shared or ()), *invocation.settings],
        only_a=where.only_a or (),
        only_b=where.only_b or (),
        requests=requests,
        prompts_files=input.prompts or (),
        options={key: value for key, value in options.items() if value not in (None, [])},
        trust=running.trust or ask_trust,
        field=input.field,
        media=[
            *(("image", name) for name in input.image or ()),
            *(("audio", name) for name in input.audio or ()),
        ],
    )


def _check_sides(where: Sides, extra: Sequence[str]) -> None:
    sides = [word for word in (where.a, where.b, *extra) if word is not None]
    for word in sides:
        if (match := ASSIGNMENT.match(word)) and "/" not in match[1] and not os.path.exists(word):
            raise CaseError(
                f"{match[1]}=... stands where a side should. Put -a, -b or -s before each setting."
            )
    if len(sides) > 2:
        raise CaseError(
            f"There are two sides, and {shown(sides[2])} would be a third. Put quotes around a prompt or a path "
            "with spaces."
        )
    if not (sides or where.shared or where.only_a):
        raise CaseError(
            "Side A is missing. Give a model, a file of settings or a trace: `bisect-cli run MODEL`."
        )


def _request(line: str) -> Any:
    try:
        return parse_json(line)
    except ValueError as error:
        raise CaseError(f'--request needs JSON such as {{"text": "Hello"}}: {error}.') from None
