"""The images and sounds of a case: each is read and checked before any engine starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from bisect_cli.case.files import note_input
from bisect_cli.case.paths import absolute
from bisect_cli.case.types import Prompt
from bisect_cli.case.values import as_text
from bisect_cli.errors import CaseError
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.types import Media
from bisect_hooks.media.files import decode_image, decode_sound, digest_of, read_bytes


def read_media(kind: str, name: object, base: Path) -> Media:
    path = absolute(name if isinstance(name, Path) else as_text(kind, name), base)
    note_input(path)
    try:
        data = read_bytes(path)
        (decode_image if kind == "image" else decode_sound)(data, str(path))
    except Refusal as refusal:
        raise CaseError(str(refusal)) from None
    return Media(kind, str(path), digest_of(data))


def with_media(prompts: Sequence[Prompt], media: Sequence[Media]) -> list[Prompt]:
    """--image and --audio go with each prompt, or are the one prompt."""
    if not media:
        return list(prompts)
    return [attached(prompt, media) for prompt in prompts or [Prompt(text="")]]


def attached(prompt: Prompt, media: Sequence[Media]) -> Prompt:
    """In a conversation, the files stand at the start of the user's first message."""
    if not media:
        return prompt
    if prompt.length or prompt.pair is not None:
        raise CaseError("An image or a sound goes with one text, not with a pair or a length. Use -p TEXT.")
    if prompt.messages is None:
        return dataclasses.replace(prompt, media=(*media, *prompt.media))
    messages = list(prompt.messages)
    place = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
    content = messages[place]["content"]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}] if content else []
    messages[place] = {**messages[place], "content": [*({"type": each.kind} for each in media), *content]}
    return dataclasses.replace(prompt, messages=tuple(messages), media=(*media, *prompt.media))
