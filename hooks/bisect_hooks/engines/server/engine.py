"""Finds out which kind of server an address is."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import Settings
from bisect_hooks.engines.server.base import Server
from bisect_hooks.engines.server.connection import Connection, Rejected
from bisect_hooks.engines.server.formats import rounding_of
from bisect_hooks.engines.server.llamacpp import LlamaServer
from bisect_hooks.engines.server.mlx import MlxServer, is_mlx
from bisect_hooks.engines.server.ollama import Ollama
from bisect_hooks.engines.server.openai import OpenAI
from bisect_hooks.engines.server.sglang import Sglang
from bisect_hooks.engines.server.vllm import Vllm

Card = Mapping[str, Any]  # an entry of /v1/models


def load(settings: Settings) -> NoReturn:
    raise Refusal("A server shows no tensors, so it cannot be recorded. Compare it with `bisect-cli run`.")


@contextmanager
def connect(settings: Settings, seconds: float | None, concurrency: int) -> Iterator[Server]:
    key = os.environ[settings["api_key_env"]].strip() if "api_key_env" in settings else None
    with closing(Connection(settings["url"], key, seconds, concurrency)) as connection:
        with connection.reading():
            server = _identify(connection, settings.get("served_model"))
        if "format" in settings:
            server.description = replace(server.description, rounding=rounding_of(settings["format"]))
        yield server


def _identify(connection: Connection, wanted: str | None) -> Server:
    try:
        cards = list(connection.ask("/v1/models")["data"] or ())
    except Rejected:
        cards = []
    owner = cards[0].get("owned_by") if cards else None
    if owner is None and is_mlx(connection):
        return MlxServer(connection, wanted)
    card = _card(connection, cards, wanted)
    if owner == "vllm":
        return Vllm(connection, card["id"])
    if owner == "llamacpp" and (props := connection.ask_if_offered("/props")):
        return LlamaServer(connection, card, props)
    if owner == "sglang" and (info := connection.ask_if_offered("/server_info")):
        return Sglang(connection, card["id"], info)
    if cards and (version := (connection.ask_if_offered("/api/version") or {}).get("version")):
        return Ollama(connection, card["id"], version)
    return OpenAI(connection, card["id"])


def _card(connection: Connection, cards: Sequence[Card], wanted: str | None) -> Card:
    names = ", ".join(str(card["id"])[:100] for card in cards[:8]) + (", ..." if cards[8:] else "")
    if not cards:
        return {"id": wanted}
    if wanted is None and len(cards) > 1:
        raise connection.refusal(f"has several models; choose one with served_model=NAME ({names}).")
    for card in cards:
        if wanted is None or wanted in (
            card["id"],
            card["id"].removesuffix(":latest"),
            *card.get("aliases", ()),
        ):
            return card
    raise connection.refusal(f"has no model named {wanted}; set served_model to one of {names}.")
