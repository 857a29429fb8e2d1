"""The images and sounds of a case: each is read and checked before any engine starts. None is ever fetched."""

from __future__ import annotations

import base64
import binascii
import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from bisect_cli.cache_root import keep_files
from bisect_cli.case.files import note_input
from bisect_cli.case.paths import absolute, is_network_path
from bisect_cli.case.values import plain_key, shown
from bisect_cli.errors import CaseError, refusal_as_case_error
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.types import Media
from bisect_hooks.media.files import bytes_of, decode_image, decode_sound, digest_of, read_bytes

KINDS = ("image", "audio")
# The fields of a request or a message that hold files.
FIELDS = {
    **dict.fromkeys(("image", "images", "image_url", "image_data", "image_path"), "image"),
    **dict.fromkeys(("audio", "audios", "audio_url", "audio_data", "audio_path"), "audio"),
}
SOURCE = "source"  # of a part that is still to be read: where its file is, or None if a field has it

# The keys under which APIs and data sets keep a file, one inside another. Data comes before a name.
_HOLDERS = (
    "bytes",
    "data",
    "base64",
    "url",
    "path",
    "file_uri",
    SOURCE,
    "input_audio",
    "inline_data",
    "file_data",
)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{64,}={0,2}|[A-Za-z0-9+/]+={1,2}")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def read_media(kind: str, given: object, base: Path) -> Media:
    """`given` is a path from `base`, a data URL, base64, or a table that holds one of these."""
    text = _location(kind, given)
    data_url = _DATA_URL.match(text)
    with refusal_as_case_error():
        if data_url or (_BASE64.fullmatch(text) and (is_remote(text) or not os.path.exists(base / text))):
            return _from_base64(kind, text[data_url.end() :] if data_url else text)
        path = absolute(_local(text), base)
        note_input(path)
        return _from_file(kind, path)


def is_remote(path: str) -> bool:
    return bool(_URL.match(path)) or is_network_path(path)


def is_here(media: Media) -> bool:
    """Whether a stranger's path leads to the very file that they had."""
    try:
        return media.path.isprintable() and not is_remote(media.path) and bool(bytes_of(media))
    except Refusal:
        return False


def _location(kind: str, given: object) -> str:
    while isinstance(given, Mapping):
        fields = {plain_key(key): value for key, value in given.items() if value}
        given = next((fields[key] for key in (*_HOLDERS, *FIELDS) if key in fields), None)
    if not isinstance(given, str | os.PathLike) or not os.fspath(given).strip():
        raise CaseError(f"The {kind} needs a file's path or a data URL, not {shown(given)}.")
    return os.fspath(given).strip()


def _local(text: str) -> str:
    if text.lower().startswith(("file:///", "file://localhost/")):
        text = url2pathname(urlsplit(text).path)
    if is_remote(text):
        raise CaseError(
            f"{shown(text)} is a remote address, which is never fetched. Save it, and give its path."
        )
    return text


def _from_file(kind: str, path: Path) -> Media:
    data = read_bytes(path)
    return Media(kind, str(path), _checked(kind, data, str(path)))


def _from_base64(kind: str, text: str) -> Media:
    try:
        data = base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise CaseError(f"The {kind} data is not base64. Encode it again, or give a file's path.") from None
    digest = _checked(kind, data, f"The {kind} data")
    try:
        return Media(kind, str(keep_files("media", {kind: data}) / kind), digest)
    except OSError as error:
        raise CaseError(
            f"The {kind} data cannot be kept in the cache ({error.strerror}). Give a file."
        ) from None


@functools.lru_cache(maxsize=1)  # the rows of a file often ask about the same one
def _checked(kind: str, data: bytes, name: str) -> str:
    (decode_image if kind == "image" else decode_sound)(data, name)
    return digest_of(data)


def take_fields(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Takes out the files that a request or a message has in fields of their own."""
    for key in [key for key in fields if key in FIELDS]:
        value = fields.pop(key)
        for each in value if isinstance(value, list | tuple) else [value]:
            if each:
                yield FIELDS[key], each
