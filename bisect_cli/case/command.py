"""The command that reproduces a Case, without its secrets."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bisect_cli.case.addresses import is_server
from bisect_cli.case.attachments import images_first, with_media
from bisect_cli.case.bodies import as_request
from bisect_cli.case.documents import SUFFIXES, Bare
from bisect_cli.case.entries import ASSIGNMENT
from bisect_cli.case.secrets import redact, scrub
from bisect_cli.case.settings import all_engines, declared, default_engine
from bisect_cli.case.trust import runs_code
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.case.values import as_it_looks
from bisect_cli.runs import as_rows_option
from bisect_hooks.core.settings import EngineInfo, Setting
from bisect_hooks.core.types import Media
from bisect_hooks.engines import engine_info

_PLAIN_KEY = re.compile(r"[a-z][a-z0-9_.]*")
# No option, KEY=VALUE or FILE:FUNC.
_PLAIN_MODEL = re.compile(r"(?![\\/]{2})([A-Za-z]:)?[\w./\\~][\w./\\~@+ -]*(?<! )")
_NO_MODEL = (*SUFFIXES, ".zip")
_LONGEST_INLINE = 200  # characters of prompts, past which their file is named instead


def command_line(case: Case, by_file: bool = False) -> list[str]:
    """The shortest argv that builds this case again, from the working folder.

    With `by_file`, even short prompts are named by their file, if they have one.
    """
    a, b = _words(case.a), _words(case.b)
    sources = [_source(case.a, a), _source(case.b, b)]
    if None in sources:  # then the models go as settings, since B cannot be given without A
        sources = []
        for side, words in ((case.a, a), (case.b, b)):
            words.update(_words(side) if side.trace is None else {"model": _short(str(side.trace))})
    elif sources[0] == sources[1] and case.a.trace is None:
        sources.pop()
    argv = ["bisect-cli", "run", *(source for source in sources if source)]
    shared = {key: value for key, value in a.items() if b.get(key) == value}
    for key, value in shared.items():
        argv += ["-s", f"{key}={value}"]
    for flag, words in (("-a", a), ("-b", b)):
        for key, value in words.items():
            if key not in shared:
                argv += [flag, f"{key}={value}"]
    argv += _input(case, by_file) + _options(case.options)
    return [scrub(scrub(word, case.a.settings), case.b.settings) for word in argv]


def record_words(settings: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """`bisect-cli record` with a trace's settings, and the keys that are left out.

    The command line is trusted and the trace is not, so only what is known to run no code goes in.
    """
    info = next((info for info in all_engines() if info.name == settings.get("engine")), None)
    model = settings.get("model")
    plain = isinstance(model, str) and _PLAIN_MODEL.fullmatch(model) and not model.lower().endswith(_NO_MODEL)
    argv, left_out = ["bisect-cli", "record", str(model) if plain else "MODEL"], []
    for key, value in settings.items():
        if key == "model":
            continue
        if info and _PLAIN_KEY.fullmatch(key) and _is_harmless(info, key, value):
            argv += ["-s", f"{key}={_spelt(declared(info, key), key, value)}"]
        else:
            left_out.append(key)
    return argv, left_out


def _is_harmless(info: EngineInfo, key: str, value: Any) -> bool:
    """A key that only the engine knows could mean anything."""
    return declared(info, key) is not None and not runs_code(info, key, value)


def _short(path: str) -> str:
    folder = os.getcwd() + os.sep
    if not path.startswith(folder):
        return path
    rest = path[len(folder) :]
    return rest if os.sep in rest and rest[0].isalnum() else f".{os.sep}{rest}"


def _words(side: Side) -> dict[str, str]:
    """Each setting as it is typed after `KEY=`."""
    if side.trace:
        return {}
    info, settings = engine_info(side.settings["engine"]), redact(side.settings)
    if is_server(side):  # its address stands as a model does
        return {"model" if key == "url" else key: value for key, value in settings.items() if key != "engine"}
    if settings["engine"] == default_engine(settings.get("model")) and not info.own_files:
        del settings["engine"]
    return {key: _spelt(declared(info, key), key, value) for key, value in settings.items()}


def _spelt(setting: Setting | None, key: str, value: Any) -> str:
    if isinstance(value, str):
        if setting and setting.type is str:
            return _short(value) if setting.path else value
        if as_it_looks(key, Bare(value)) == value:
            return value
    return json.dumps(dict(value) if isinstance(value, Mapping) else value, separators=(",", ":"))


def _source(side: Side, words: dict[str, str]) -> str | None:
    """Takes the model out of the words, if it can stand as a side."""
    if side.trace:
        return _short(str(side.trace))
    model = words.get("model")
    if model is None or ASSIGNMENT.match(model):
        return None
    own_files = engine_info(side.settings["engine"]).own_files
    if model.lower().endswith(SUFFIXES) and not model.lower().endswith(own_files):
        return None
    return words.pop("model")


def _input(case: Case, by_file: bool) -> list[str]:
    inline, files = _inline(case.prompts), case.prompt_files
    if files and files.prompts == case.prompts and (by_file or sum(map(len, inline)) > _LONGEST_INLINE):
        return [_short(word) for word in files.argv]
    return inline


def _inline(prompts: Sequence[Prompt]) -> list[str]:
    if media := _media_of_all(prompts):
        files = [word for each in media for word in (f"--{each.kind}", _short(each.path))]
        return files + _inline([bare for bare in map(_without_files, prompts) if bare != Prompt(text="")])
    chat = bool(prompts) and all(_user_text(prompt) for prompt in prompts)
    pairs = [_option(prompt, chat) for prompt in prompts]
    if len({flag for flag, _ in pairs}) > 1:  # different options would lose the order
        pairs = [("--request", _as_json(prompt)) for prompt in prompts]
    return [word for pair in pairs for word in pair] + (["--chat"] if chat else [])


def _media_of_all(prompts: Sequence[Prompt]) -> list[Media]:
    """The files that --image and --audio would put back just where each prompt has them. Else none."""
    if not prompts or not all(prompt.media for prompt in prompts):
        return []
    bare = [_without_files(prompt) for prompt in prompts]
    if len(bare) > 1 and Prompt(text="") in bare:  # no option gives an empty text beside others
        return []
    media = images_first(prompts[0].media)  # as the options are read
    return media if with_media(bare, media) == list(prompts) else []


def _without_files(prompt: Prompt) -> Prompt:
    def text(content: Any) -> str:
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    if not prompt.messages:
        return dataclasses.replace(prompt, media=())
    messages = tuple({**message, "content": text(message["content"])} for message in prompt.messages)
    return dataclasses.replace(prompt, messages=messages, media=())


def _user_text(prompt: Prompt) -> str | None:
    """The text that --chat makes this prompt of, if there is one."""
    if not prompt.messages or prompt.template_args:
        return None
    content = prompt.messages[0].get("content")
    is_all = prompt.messages == ({"role": "user", "content": content},)
    return content if is_all and isinstance(content, str) else None


def _option(prompt: Prompt, chat: bool) -> tuple[str, str]:
    if prompt.batch is None and prompt.series is None and not prompt.needs_processor:
        text = _user_text(prompt) if chat else prompt.text
        if text and text.isprintable():
            return "-p", text
        if prompt.token_ids:
            return "--token-ids", ",".join(map(str, prompt.token_ids))
        if prompt.length:
            return "--prompt-length", str(prompt.length)
    return "--request", _as_json(prompt)


def _as_json(prompt: Prompt) -> str:
    fields = as_request(prompt)
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    return text if text.isprintable() else json.dumps(fields, separators=(",", ":"))


def _options(options: Options) -> list[str]:
    argv = []
    for field in dataclasses.fields(options):
        value, flag = getattr(options, field.name), "--" + field.name.replace("_", "-")
        if value == field.default:
            continue
        if isinstance(value, bool):
            argv.append(flag if value else f"--no-{field.name}")
        elif field.name == "rows" and not isinstance(value, str):
            argv += [flag, as_rows_option(value)]
        else:
            for item in value if isinstance(value, tuple) else [value]:
                argv += [flag, _short(item) if isinstance(item, str) else str(item).removesuffix(".0")]
    return argv
