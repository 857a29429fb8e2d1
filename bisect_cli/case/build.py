"""From what the user asked for to a checked Case. Every CaseError is raised before any engine starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from bisect_cli.case.addresses import check_key, check_options, in_words, shows_tensors
from bisect_cli.case.arguments import Arguments
from bisect_cli.case.entries import Entry, entries
from bisect_cli.case.input import build_input
from bisect_cli.case.settings import DEFAULT_ENGINE, last
from bisect_cli.case.sides import Draft, build_side, draft_side, without_model
from bisect_cli.case.trust import check_trust
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.errors import CaseError
from bisect_hooks.core.engine import composite_of
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.trace import Trace


def build_case(arguments: Arguments) -> Case:
    shared = entries(arguments.shared, shared=True)
    a = draft_side("a", arguments.a, shared + entries(arguments.only_a), arguments.field)
    source_of_b = arguments.a if arguments.b is None else arguments.b
    b = draft_side("b", source_of_b, shared + entries(arguments.only_b), arguments.field)
    if arguments.b is None and a.trace and b.trace == a.trace:
        b = without_model(b)
        if b.trace or b.file or not any(entry.key in ("model", "entry") for entry in b.entries):
            raise CaseError(
                f"{a.trace} is a trace, which cannot be run again. Give a model, a file of settings or another "
                "trace as side B, or look at it with `bisect-cli show`. To judge it against its checkpoint, "
                "use `bisect-cli run MODEL TRACE -a engine=reference`."
            )
    if a.trace and b.trace and shared:
        raise CaseError(f"Both sides are traces, so {shared[0].key} cannot be set. Record them again.")
    a, b = _unshared(a, b), _unshared(b, a)
    files = list({draft.file.path: draft.file for draft in (a, b) if draft.file}.values())
    given = build_input(arguments, files)
    a, b = _for_prompts(a, given.prompts, b.trace), _for_prompts(b, given.prompts, a.trace)
    side_a, risky_a = build_side(a, b.engines())
    side_b, risky_b = build_side(b, a.engines())
    check_options(side_a, side_b, given.options)
    _check_text_only([side_a, side_b], given.prompts)
    check_trust(risky_a + risky_b, arguments.trust)
    for side in (side_a, side_b):
        check_key(side.settings)
    return Case(side_a, side_b, given.prompts, given.options, given.prompt_files)


def build_alone(
    arguments: Arguments, name: str, follow: Path | None = None
) -> tuple[Side, tuple[Prompt, ...], Options]:
    """One side alone: `arguments.a`, with the table `name` if that is a case file."""
    draft = draft_side(name, arguments.a, entries(arguments.shared), arguments.field)
    if draft.trace:
        raise CaseError(
            f"{draft.trace} is a trace already. To record another side on its tokens, use --follow."
        )
    given = build_input(arguments, [draft.file] if draft.file else [])
    side, risky = build_side(_for_prompts(_unshared(draft, None), given.prompts, follow), [])
    if not shows_tensors(side):
        who = in_words(side).capitalize()
        raise CaseError(
            f"{who} shows no tensors, so it cannot be recorded. Compare it with `bisect-cli run`."
        )
    check_options(side, side, given.options)
    check_trust(risky, arguments.trust)
    return side, given.prompts, given.options


def _unshared(draft: Draft, other: Draft | None) -> Draft:
    """A file that describes one side alone has no second engine that might know its keys."""
    file = draft.file
    if file is None or any(file.tables.values()) or (other and other.file and other.file.path == file.path):
        return draft
    own = [dataclasses.replace(entry, shared=False) if entry.file else entry for entry in draft.entries]
    return dataclasses.replace(draft, entries=own)


def _for_prompts(draft: Draft, prompts: Sequence[Prompt], trace: Path | None) -> Draft:
    """The built-in decoder reads ids alone, so it is not the default for a prompt that needs a processor."""
    by_default = not last(draft.entries, "engine") and [e.name for e in draft.engines()] == [DEFAULT_ENGINE]
    if by_default and (any(prompt.needs_processor for prompt in prompts) or _needed_processor(trace)):
        return dataclasses.replace(draft, entries=[*draft.entries, Entry("engine", "torch")])
    return draft


def _needed_processor(trace: Path | None) -> bool:
    try:
        return trace is not None and any(composite_of(*place) for place in Trace(trace).manifest.places())
    except (Refusal, TypeError):  # what is wrong with it is said when it is opened
        return False


def _check_text_only(sides: Sequence[Side], prompts: Sequence[Prompt]) -> None:
    if not any(prompt.needs_processor for prompt in prompts):
        return
    for side in sides:
        if not shows_tensors(side):
            who = in_words(side).capitalize()
            raise CaseError(f"{who} is compared on one text alone: no images, sound or pairs. Take them out.")
