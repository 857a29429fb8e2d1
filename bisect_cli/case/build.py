"""From what the user asked for to a checked Case. Every CaseError is raised before any engine starts."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_cli.case.addresses import check_key, check_options, is_server, shows_tensors
from bisect_cli.case.bodies import Reader
from bisect_cli.case.case_file import CaseFile
from bisect_cli.case.entries import Entry, Given, entries
from bisect_cli.case.files import STDIN
from bisect_cli.case.media import read_media, with_media
from bisect_cli.case.options import checked_options, merged_options
from bisect_cli.case.paths import input_path
from bisect_cli.case.prompts import as_chat, check_batches, read_prompts
from bisect_cli.case.settings import DEFAULT_ENGINE, last
from bisect_cli.case.sides import Draft, SideArgument, build_side, draft_side, without_model
from bisect_cli.case.trust import Trust, check_trust
from bisect_cli.case.types import Case, Options, Prompt, PromptFiles, Side
from bisect_cli.case.values import plain_key
from bisect_cli.errors import CaseError
from bisect_hooks.core.engine import composite_of
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.trace import Trace


@dataclass(frozen=True)
class Arguments:
    """What the user asked for, unchecked."""

    a: SideArgument | None = None
    b: SideArgument | None = None
    shared: Given = ()
    only_a: Given = ()
    only_b: Given = ()
    requests: Sequence[Any] = ()  # each as `Reader.prompts` takes it
    prompts_files: Sequence[str | os.PathLike[str]] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # None: not given
    trust: Trust = False
    field: str | None = None  # the field of each request that holds its prompt
    media: Sequence[tuple[str, Any]] = ()  # the kind and the file of each --image and --audio


def build_case(arguments: Arguments) -> Case:
    shared = entries(arguments.shared, shared=True)
    a = draft_side("a", arguments.a, shared + entries(arguments.only_a), arguments.field)
    b = draft_side(
        "b",
        arguments.a if arguments.b is None else arguments.b,
        shared + entries(arguments.only_b),
        arguments.field,
    )
    if arguments.b is None and a.trace and b.trace == a.trace:
        b = without_model(b)
        if b.trace or b.file or not any(entry.key in ("model", "entry") for entry in b.entries):
            raise CaseError(
                f"{a.trace} is a trace, which cannot be run again. Give a model, a file of settings or another "
                "trace as side B, or look at it with `bisect-cli show`."
            )
    if a.trace and b.trace and shared:
        raise CaseError(f"Both sides are traces, so {shared[0].key} cannot be set. Record them again.")
    a, b = _unshared(a, b), _unshared(b, a)
    files = list({draft.file.path: draft.file for draft in (a, b) if draft.file}.values())
    prompts, options, prompt_files = _input(arguments, files)
    a, b = _for_prompts(a, prompts, b.trace), _for_prompts(b, prompts, a.trace)
    side_a, risky_a = build_side(a, b.engines())
    side_b, risky_b = build_side(b, a.engines())
    check_options(side_a, side_b, options)
    _check_text_only([side_a, side_b], prompts)
    check_trust(risky_a + risky_b, arguments.trust)
    for side in (side_a, side_b):
        check_key(side.settings)
    return Case(side_a, side_b, prompts, options, prompt_files)


def build_alone(
    arguments: Arguments, name: str, follow: Path | None = None
) -> tuple[Side, tuple[Prompt, ...], Options]:
    """One side alone: `arguments.a`, with the table `name` if that is a case file."""
    draft = draft_side(name, arguments.a, entries(arguments.shared), arguments.field)
    if draft.trace:
        raise CaseError(
            f"{draft.trace} is a trace already. To record another side on its tokens, use --follow."
        )
    prompts, options, _ = _input(arguments, [draft.file] if draft.file else [])
    side, risky = build_side(_for_prompts(_unshared(draft, None), prompts, follow), [])
    if not shows_tensors(side):
        who = "A server" if is_server(side) else f"The {side.settings['engine']} engine"
        raise CaseError(
            f"{who} shows no tensors, so it cannot be recorded. Compare it with `bisect-cli run`."
        )
    check_options(side, side, options)
    check_trust(risky, arguments.trust)
    return side, prompts, options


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
    for side in sides if any(prompt.needs_processor for prompt in prompts) else ():
        if not shows_tensors(side):
            who = "A server" if is_server(side) else f"The {side.settings['engine']} engine"
            raise CaseError(f"{who} is compared on one text alone: no images, sound or pairs. Take them out.")


def _input(
    arguments: Arguments, files: Sequence[CaseFile]
) -> tuple[tuple[Prompt, ...], Options, PromptFiles | None]:
    from_user = checked_options(arguments.options, Path.cwd())
    from_files: dict[str, Any] = {}
    for file in files:
        for key, value in file.options.items():
            if from_files.setdefault(key, value) != value and key not in from_user:
                flag = key.replace("_", "-")
                raise CaseError(f"{files[0].path} and {file.path} differ in {key}. Choose one with --{flag}.")

    paths = [input_path(path) for path in arguments.prompts_files]
    field = arguments.field
    prompts = [prompt for request in arguments.requests for prompt in Reader(field=field).prompts(request)]
    prompts += [prompt for path in paths for prompt in read_prompts(path, field)]
    argv = _file_options(arguments.requests, paths)
    if field and not (paths or any(file.prompts for file in files) or _name_field(arguments.requests, field)):
        raise CaseError(
            "--field names the field of a prompts file that holds the prompt. Add --prompts FILE."
        )
    if not prompts and (with_prompts := [file for file in files if file.prompts]):
        if with_prompts[0].prompts != with_prompts[-1].prompts:
            raise CaseError(
                f"{files[0].path} and {files[1].path} have different requests, and both sides need the same. "
                "Choose one with --prompts FILE."
            )
        file = with_prompts[0]
        prompts, argv = list(file.prompts), ["--prompts", str(file.path)] if file.only_requests else []
        field = file.field
    if argv and field:
        argv += ["--field", field]
    media = [read_media(kind, name, Path.cwd()) for kind, name in arguments.media]
    if not media and (shown := [file.media for file in files if file.media]):
        if shown[0] != shown[-1]:
            raise CaseError(
                f"{files[0].path} and {files[1].path} name different files. Choose with --image or --audio."
            )
        media = list(shown[0])
    prompts = with_media(prompts, media)
    argv += [word for each in media for word in (f"--{each.kind}", each.path)] if argv else []
    if from_user.get("chat") or (
        from_files.get("chat") and any(prompt.text is not None for prompt in prompts)
    ):
        prompts, argv = as_chat(prompts), argv and [*argv, "--chat"]
    check_batches(prompts)
    prompt_files = PromptFiles(tuple(argv), tuple(prompts)) if argv else None
    return tuple(prompts), merged_options(from_files, from_user), prompt_files


def _name_field(requests: Sequence[Any], field: str) -> bool:
    first = plain_key(field.partition(".")[0])
    return any(isinstance(request, Mapping) and first in map(plain_key, request) for request in requests)


def _file_options(requests: Sequence[Any], prompts_files: Sequence[Path]) -> list[str]:
    """The options that read all these prompts again, or none if some of them are in no lasting file."""
    if not all(isinstance(request, dict) and list(request) == ["file"] for request in requests):
        return []
    pairs = [("--prompt-file", input_path(request["file"])) for request in requests]
    pairs += [("--prompts", path) for path in prompts_files]
    if not all(path != STDIN and path.is_file() for _, path in pairs):
        return []
    return [word for option, path in pairs for word in (option, str(path))]
