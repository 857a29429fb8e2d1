"""A side that is a server's address."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from bisect_cli.case.entries import Entry
from bisect_cli.case.types import Options, Side
from bisect_cli.case.values import shown
from bisect_cli.errors import CaseError
from bisect_hooks.core.settings import COMMON
from bisect_hooks.engines import engine_info
from bisect_hooks.engines.server.formats import rounding_of

_ADDRESS = re.compile(r"\s*https?://(?!(www\.)?(huggingface\.co|hf\.co)/)", re.IGNORECASE)
_OF_A_PROCESS = {setting.key.rstrip(".") for setting in COMMON} - {"engine", "model"}


def is_address(value: object) -> bool:
    return isinstance(value, str) and _ADDRESS.match(value) is not None


def is_server(side: Side) -> bool:
    return side.settings.get("engine") == "server"


def shows_tensors(side: Side) -> bool:
    return side.trace is not None or engine_info(side.settings["engine"]).shows_tensors


def in_words(side: Side) -> str:
    """For a message about a side that shows no tensors."""
    return "a server" if is_server(side) else f"the {side.settings['engine']} engine"


def with_address(entries: list[Entry]) -> list[Entry]:
    """If a side's last model is an address, or a url follows it, the side is a server, whatever both sides share."""
    address = _address_among(entries)
    if address is None:
        return [entry for entry in entries if entry.key != "url"]  # a later model has replaced it
    kept = []
    for index, entry in enumerate(entries):
        of_a_process = entry.key.partition(".")[0] in _OF_A_PROCESS
        another_engine = entry.key == "engine" and entry.value != "server" and index > entries.index(address)
        if (of_a_process or another_engine) and not entry.shared:
            raise entry.error(
                f"A running server's {entry.key} cannot be set from here. Set it where the server starts."
            )
        if not of_a_process and entry.key not in ("engine", "model", "url"):
            kept.append(entry)
    return [*kept, Entry("engine", "server"), replace(address, key="url", shared=False)]


def _address_among(entries: list[Entry]) -> Entry | None:
    """The last model or url decides, except that a shared model does not replace a side's own address."""
    sources = [entry for entry in entries if entry.key in ("model", "url")]
    but_shared_models = [entry for entry in sources if entry.key == "url" or not entry.shared]
    if but_shared_models and not (own := but_shared_models[-1]).shared and _names_a_server(own):
        return own
    return sources[-1] if sources and _names_a_server(sources[-1]) else None


def _names_a_server(entry: Entry) -> bool:
    return entry.key == "url" or is_address(entry.value)


def check_server(settings: Mapping[str, Any]) -> None:
    if "url" not in settings:
        raise CaseError(
            "The server engine needs an address. Give it as the side, as in http://127.0.0.1:8000."
        )
    _check_address(settings["url"])


def _check_format(settings: Mapping[str, Any]) -> None:
    if "format" in settings and rounding_of(settings["format"]) is None:
        raise CaseError(
            f"The format {shown(settings['format'])} is not known. Give one such as float16, bfloat16, fp8, int8, "
            "int4, awq, Q8_0 or Q4_K_M."
        )


def check_key(settings: Mapping[str, Any]) -> None:
    if (name := settings.get("api_key_env")) is None:
        return
    key = os.environ.get(name.replace("\0", ""), "").strip()
    if not key:
        # What is no variable's name may be the key itself, and is not repeated.
        which = name if re.fullmatch(r"[A-Z]+(_[A-Z]+)*", name) else "that api_key_env names"
        raise CaseError(
            f"The environment variable {which} is not set. Put the key in it, and give only its name."
        )
    if not (key.isascii() and key.isprintable()):
        raise CaseError(f"The key in {name} has a character that a header cannot carry. Copy it again.")


def check_options(a: Side, b: Side, options: Options) -> None:
    for side in (a, b):
        if shows_tensors(side):
            continue
        _check_format(side.settings)
        for key in ("atol", "rtol", "referee", "rows"):
            if getattr(options, key) != getattr(Options(), key):
                raise CaseError(f"--{key} is about tensors, and {in_words(side)} shows none. Leave it out.")
    if not (is_server(a) or is_server(b)) and (options.repeat is not None or options.concurrency is not None):
        raise CaseError(
            "--repeat and --concurrency are for a side that is a server's address. Leave them out."
        )


def _check_address(url: str) -> None:
    """The address is not repeated, since a wrong one may hold a key."""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        sound = False
    if not sound or not url.isprintable() or " " in url:
        raise CaseError(
            "A server's address needs http:// or https:// and a host, as in http://127.0.0.1:8000."
        )
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise CaseError(
            "A server's address cannot hold a login or a query. To send a key, name its variable with api_key_env=NAME."
        )
