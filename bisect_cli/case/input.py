"""A case's prompts and options: the user's own, over those of its case files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_cli.case.arguments import Arguments
from bisect_cli.case.attachments import with_media
from bisect_cli.case.bodies import Reader
from bisect_cli.case.case_file import CaseFile
from bisect_cli.case.files import STDIN
from bisect_cli.case.media import read_media
from bisect_cli.case.options import checked_options, merged_options
from bisect_cli.case.paths import input_path
from bisect_cli.case.prompts import as_chat, check_batches, read_prompts
from bisect_cli.case.types import Options, Prompt, PromptFiles
from bisect_cli.case.values import plain_key
from bisect_cli.errors import CaseError
from bisect_hooks.core.types import Media


@dataclass(frozen=True)
class Input:
    prompts: tuple[Prompt, ...]
    options: Options
    prompt_files: PromptFiles | None


def build_input(arguments: Arguments, files: Sequence[CaseFile]) -> Input:
    from_user = checked_options(arguments.options, Path.cwd())
    from_files = _options_of(files, from_user)
    prompts, argv = _prompts(arguments, files)
    media = _media(arguments, files)
    prompts = with_media(prompts, media)
    has_text = any(prompt.text is not None for prompt in prompts)
    chat = from_user.get("chat", has_text and from_files.get("chat", False))
    if chat:
        prompts = as_chat(prompts)
    check_batches(prompts)

    prompt_files = None
    if argv:
        for each in media:
            argv += [f"--{each.kind}", each.path]
        if chat:
            argv.append("--chat")
        prompt_files = PromptFiles(tuple(argv), tuple(prompts))
    return Input(tuple(prompts), merged_options(from_files, from_user), prompt_files)


def _options_of(files: Sequence[CaseFile], from_user: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for file in files:
        for key, value in file.options.items():
            if options.setdefault(key, value) != value and key not in from_user:
                flag = key.replace("_", "-")
                raise CaseError(f"{files[0].path} and {file.path} differ in {key}. Choose one with --{flag}.")
    return options


def _prompts(arguments: Arguments, files: Sequence[CaseFile]) -> tuple[list[Prompt], list[str]]:
    """Also the options that read them again, or none if some of them are in no lasting file."""
    paths = [input_path(path) for path in arguments.prompts_files]
    field = arguments.field
    prompts = [prompt for request in arguments.requests for prompt in Reader(field=field).prompts(request)]
    prompts += [prompt for path in paths for prompt in read_prompts(path, field)]
    argv = _file_options(arguments.requests, paths)
    with_prompts = [file for file in files if file.prompts]
    if field and not (paths or with_prompts or _has_field(arguments.requests, field)):
        raise CaseError(
            "--field names the field of a prompts file that holds the prompt. Add --prompts FILE."
        )
    if with_prompts and not prompts:
        file = with_prompts[0]
        if file.prompts != with_prompts[-1].prompts:
            raise CaseError(
                f"{files[0].path} and {files[1].path} have different requests, and both sides need the same. "
                "Choose one with --prompts FILE."
            )
        prompts, field = list(file.prompts), file.field
        argv = ["--prompts", str(file.path)] if file.only_requests else []
    if argv and field:
        argv += ["--field", field]
    return prompts, argv


def _media(arguments: Arguments, files: Sequence[CaseFile]) -> Sequence[Media]:
    if arguments.media:
        return [read_media(kind, name, Path.cwd()) for kind, name in arguments.media]
    named = [file.media for file in files if file.media]
    if named and named[0] != named[-1]:
        raise CaseError(
            f"{files[0].path} and {files[1].path} name different files. Choose with --image or --audio."
        )
    return named[0] if named else ()


def _has_field(requests: Sequence[Any], field: str) -> bool:
    first = plain_key(field.partition(".")[0])
    return any(isinstance(request, Mapping) and first in map(plain_key, request) for request in requests)


def _file_options(requests: Sequence[Any], prompts_files: Sequence[Path]) -> list[str]:
    if not all(isinstance(request, dict) and list(request) == ["file"] for request in requests):
        return []
    pairs = [("--prompt-file", input_path(request["file"])) for request in requests]
    pairs += [("--prompts", path) for path in prompts_files]
    if not all(path != STDIN and path.is_file() for _, path in pairs):
        return []
    return [word for option, path in pairs for word in (option, str(path))]
