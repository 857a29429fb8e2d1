"""A model in Ollama's local store: its GGUF, and the template and parameters that Ollama runs it with.

It imports nothing of llama.cpp, since the command looks names up too. Ollama itself is never contacted.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_hooks.core.engine import Messages
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.sampling import in_effect, malformed
from bisect_hooks.engines.llamacpp.gotemplate import GoTemplate

PREFIX = "ollama:"
_NAME = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and the Linux service's
_GENERATION = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repeat_penalty": "repetition_penalty",
    "stop": "stop_strings",
}
_SIZES = {"num_ctx": "n_ctx", "num_batch": "n_batch"}  # and our settings for them
_AGAIN = "Pull or create the model again."


@dataclass(frozen=True)
class OllamaModel:
    gguf: Path
    template: str
    system: str
    messages: Messages  # that come before every chat
    parameters: dict[str, Any]
    renderer: str  # the name of Ollama's own code that takes the template's place, if any

    def generation(self) -> dict[str, Any]:
        """Its parameters that bear on the choice of a token, under the names of `generation_config.json`."""
        found = in_effect({ours: self.parameters.get(own) for own, ours in _GENERATION.items()})
        if key := malformed(found):
            raise Refusal(f"Ollama's parameters give {key} the value {found[key]!r:.40}. {_AGAIN}")
        return found

    def settings(self) -> dict[str, int]:
        sizes = {ours: self.parameters.get(own) for own, ours in _SIZES.items()}
        return {key: size for key, size in sizes.items() if type(size) is int and size > 0}

    def unapplied(self) -> list[str]:
        return [
            f"{key}={value}" for key, value in self.parameters.items() if key not in (*_GENERATION, *_SIZES)
        ]

    def render(self, messages: Messages, **template_args: Any) -> str:
        turns = [*self.messages, *messages]
        if self.renderer:
            raise Refusal(
                f"Ollama writes this model's chats with its own code ({self.renderer}), and has no template for "
                "them. Give the text without --chat, or name the running server."
            )
        plain = all(turn.keys() == {"role", "content"} and isinstance(turn["content"], str) for turn in turns)
        if template_args or not plain:
            raise Refusal(
                "Ollama's template is rendered for plain messages only, without tools or further arguments. "
                "Give the text without --chat, or name the running server."
            )
        if self.system and messages[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self.system})
        template, collated = GoTemplate(self.template), _collated(turns)
        if not template.mentions("Messages"):
            return _turn_by_turn(template, collated)
        system = "\n\n".join(turn["content"] for turn in turns if turn["role"] == "system")
        return template.render({"System": system, "Messages": collated, "Response": ""})


def find_manifest(reference: str) -> Path:
    """Of `ollama:[[HOST/]NAMESPACE/]NAME[:TAG]`."""
    match = _NAME.fullmatch(reference.removeprefix(PREFIX))
    if match is None:
        raise Refusal(f"{reference} is no name of Ollama's. Write ollama:NAME or ollama:NAME:TAG.")
    stores = [os.environ["OLLAMA_MODELS"]] if os.environ.get("OLLAMA_MODELS") else _STORES
    folders = [Path(store).expanduser().absolute() / "manifests" for store in stores]
    given = match[1].lower().split("/")
    wanted = [*(["library"] if len(given) == 1 else []), *given, (match[2] or "latest").lower()]
    manifests = [path for folder in folders for path in sorted(folder.glob("*/*/*/*"))]
    found = [path for path in manifests if [part.lower() for part in path.parts[-len(wanted) :]] == wanted]
    if len({path.parts[-4] for path in found}) > 1:
        raise Refusal(
            f"{reference} is ambiguous. Write it in full: ollama:{'/'.join(found[0].parts[-4:-1])}."
        )
    if not found:
        names = ", ".join(f"{path.parent.name}:{path.name}" for path in manifests[:8]) or "no model"
        raise Refusal(
            f"{reference} is not in Ollama's store, {folders[0].parent}, which has {names}. "
            "Pull it with Ollama, or set OLLAMA_MODELS."
        )
    return found[0]


def read_manifest(path: Path) -> OllamaModel | None:
    """None if the path is not that of a manifest in a store."""
    if path.parts[-5:-4] != ("manifests",) or path.suffix == ".gguf":
        return None

    def blob(layer: dict[str, str]) -> Path:
        if not _DIGEST.fullmatch(layer["digest"]):
            raise ValueError("a digest is malformed")
        return path.parents[4] / "blobs" / layer["digest"].replace(":", "-")

    try:
        manifest = json.loads(path.read_bytes())
        blobs = {layer["mediaType"].rpartition(".")[2]: blob(layer) for layer in manifest["layers"] or ()}
        small = blobs.keys() & {"template", "system", "messages", "params"}
        texts = {kind: blobs[kind].read_bytes().decode() for kind in small}
        messages, parameters = json.loads(texts.get("messages", "[]")), json.loads(texts.get("params", "{}"))
        messages = [{"role": turn["role"], "content": turn["content"]} for turn in messages]
        renderer = json.loads(blob(manifest["config"]).read_bytes()).get("renderer")
        if not isinstance(parameters, dict):
            raise ValueError("its parameters are no table")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(f"Ollama's manifest {path} cannot be followed ({error!s:.200}). {_AGAIN}") from None
    if "model" not in blobs:
        raise Refusal(
            f"Ollama holds no GGUF for {path.parent.name}. Name a model that runs locally from one."
        )
    if "adapter" in blobs:
        raise Refusal(
            f"Ollama runs {path.parent.name} with an adapter. Merge it with llama-export-lora first."
        )
    template = texts.get("template", "{{ .Prompt }}")
    return OllamaModel(
        blobs["model"], template, texts.get("system", ""), messages, parameters, renderer or ""
    )


def _collated(turns: Messages) -> list[dict[str, str]]:
    """Neighbours of one role become one message, unless they are tools' results."""
    collated: list[dict[str, str]] = []
    for turn in turns:
        if collated and collated[-1]["Role"] == turn["role"] != "tool":
            collated[-1]["Content"] += "\n\n" + turn["content"]
        else:
            collated.append({"Role": turn["role"], "Content": turn["content"], "Thinking": ""})
    return collated


def _turn_by_turn(template: GoTemplate, turns: list[dict[str, str]]) -> str:
    """An older template writes one exchange, and is repeated."""
    order = ("System", "Prompt", "Response")
    fields = dict(zip(("system", "user", "assistant"), order))
    text, exchange = "", dict.fromkeys(order, "")
    for turn in turns:
        if name := fields.get(turn["Role"]):
            if any(exchange[later] for later in order[order.index(name) + 1 :]):
                text += _exchange(template, exchange, None)
                exchange = dict.fromkeys(order, "")
            exchange[name] = turn["Content"]
    return text + _exchange(template, exchange, ".Response")


def _exchange(template: GoTemplate, exchange: dict[str, str], last_field: str | None) -> str:
    text = template.render(exchange, last_field)
    return text if template.mentions("Response") else text + exchange["Response"]
