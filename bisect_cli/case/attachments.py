"""Puts images and sounds into prompts, each at its place in a conversation."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bisect_cli.case.media import KINDS, SOURCE, read_media
from bisect_cli.case.types import Prompt
from bisect_cli.errors import CaseError
from bisect_hooks.core.types import Media


def with_own_media(prompt: Prompt, in_fields: Sequence[tuple[str, Any]], base: Path) -> Prompt:
    """Reads the files of one request. A part that names none takes the next of `in_fields`."""
    rest, media, messages = list(in_fields), [], []
    for message in prompt.messages or ():
        if isinstance(content := message["content"], list):
            for part in (part for part in content if part["type"] in KINDS):
                media.append(read_media(part["type"], part[SOURCE] or _next_of(part["type"], rest), base))
            content = [{key: value for key, value in part.items() if key != SOURCE} for part in content]
        messages.append({**message, "content": content})
    if media:
        prompt = dataclasses.replace(prompt, messages=tuple(messages), media=tuple(media))
    return attached(prompt, [read_media(kind, given, base) for kind, given in rest])


def _next_of(kind: str, rest: list[tuple[str, Any]]) -> Any:
    for place, (own, _) in enumerate(rest):
        if own == kind:
            return rest.pop(place)[1]
    raise CaseError(f"A message's {kind} part names no file. Give it a url: a path, or a data URL.")


def with_media(prompts: Sequence[Prompt], media: Sequence[Media]) -> list[Prompt]:
    """--image and --audio go with each prompt that is not made up by its length, or are a prompt of their own."""
    if media and all(prompt.length for prompt in prompts):
        prompts = [*prompts, Prompt(text="")]
    return [prompt if prompt.length else attached(prompt, media) for prompt in prompts]


def attached(prompt: Prompt, media: Sequence[Media]) -> Prompt:
    """In a conversation, the files stand where it says `<image>`, else before the user's first message."""
    if not media:
        return prompt
    if prompt.length or prompt.pair is not None:
        raise CaseError("An image or a sound goes with one text, not with a pair or a length. Use -p TEXT.")
    if prompt.messages is None:
        return dataclasses.replace(prompt, media=tuple(images_first([*media, *prompt.media])))
    if not prompt.media and (marked := _at_marks(prompt, media)):
        return marked
    messages = list(prompt.messages)
    place = _place_for_files(messages)
    content = messages[place]["content"]
    content = _text_parts(content) if isinstance(content, str) else content
    messages[place] = {**messages[place], "content": [*({"type": each.kind} for each in media), *content]}
    return dataclasses.replace(prompt, messages=tuple(messages), media=(*media, *prompt.media))


def images_first(media: Sequence[Media]) -> list[Media]:
    return sorted(media, key=lambda each: KINDS.index(each.kind))


def _place_for_files(messages: Sequence[Mapping[str, Any]]) -> int:
    """The user's first message, or an earlier one that has files already: the new files come first of all."""
    first_user = next((number for number, message in enumerate(messages) if message["role"] == "user"), 0)
    with_files = [number for number, message in enumerate(messages) if isinstance(message["content"], list)]
    return min([first_user, *with_files])


def _at_marks(prompt: Prompt, media: Sequence[Media]) -> Prompt | None:
    """Data sets write `<image>` and `<audio>` for any model. None unless there is one for each file."""
    messages, kinds = [], []
    for message in prompt.messages or ():
        first, *rest = re.split(r"<(image|audio)>\n?", message["content"])
        parts = _text_parts(first)
        for kind, text in zip(rest[::2], rest[1::2]):
            parts += [{"type": kind}, *_text_parts(text)]
        messages.append({**message, "content": parts} if rest else message)
        kinds += rest[::2]
    if sorted(kinds) != sorted(each.kind for each in media):
        return None
    of_kind = {kind: iter([each for each in media if each.kind == kind]) for kind in KINDS}
    return dataclasses.replace(
        prompt, messages=tuple(messages), media=tuple(next(of_kind[kind]) for kind in kinds)
    )


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []
