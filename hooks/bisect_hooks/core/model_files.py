"""What a checkpoint's folder holds, read apart from any engine, so that none can leave it out."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import MAX_JSON_BYTES
from bisect_hooks.core.sampling import RARE, in_effect, malformed
from bisect_hooks.core.stamps import stamp
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.core.types import ModelFiles, Tokens, Unrun

# Saving a model again rewrites these, and changes nothing else.
_INCIDENTAL = ("transformers_version", "_name_or_path")
# Files that may hold settings, weights or code. What the known ones say is compared, or is not about text.
_MAY_MATTER = ("*config*.json", "params.json", "*.safetensors", "*.py", "custom_generate")
_KNOWN = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "*processor_config.json",
    "consolidated*.safetensors",  # the same weights again, under Mistral's names
)
_IN_STACK = re.compile(r"(.+?)\.(\d+)(?:\.|$)")
_TENSORS_IN_A_LAYER = 4  # at least: fewer make a numbered list of projections, and no stack of layers


def read_model_files(folder: Path, tokenizer: Path | None = None) -> ModelFiles | None:
    """None for what is no checkpoint. A file that cannot be read is for the engine to refuse."""
    config = _table(folder / "config.json")
    if not config:
        return None
    # Without a file of their own, transformers takes these settings from the model's config.
    written = _table(folder / "generation_config.json") or config
    generation = in_effect(written)
    if key := malformed(generation):
        raise Refusal(f"The generation config in {folder} has a {key} that cannot be used. Correct it.")
    stops = written.get("eos_token_id", config.get("eos_token_id"))
    return ModelFiles(
        config=_digest({key: value for key, value in config.items() if key not in _INCIDENTAL}),
        weights=_digest([stamp(str(path)) for path in weight_files(folder)]),
        template=_template(tokenizer or folder),
        decoder=_decoder(tokenizer or folder),
        generation=generation,
        stop_ids=token_ids(stops),
        encoder=config.get("is_encoder_decoder") is True,
    )


def token_ids(written: Any) -> Tokens:
    """A config writes one id, a list of them, or null."""
    listed = written if isinstance(written, list) else [written]
    return tuple(id for id in listed if type(id) is int)


def generation_to_obey(folder: Path) -> dict[str, Any]:
    """The checkpoint's generation settings, for an engine that chooses its tokens by `sampling.process`."""
    files = read_model_files(folder)
    return {key: value for key, value in files.generation.items() if key not in RARE} if files else {}


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    shards = _table(folder / "model.safetensors.index.json").get("weight_map")
    listed = set(map(str, shards.values())) if isinstance(shards, dict) else None
    return [path for path in sorted(folder.glob("*.safetensors")) if listed is None or path.name in listed]


def other_files(folder: Path, used: Collection[str]) -> list[str]:
    """Files that could change the output, and that neither the comparison nor the patterns `used` account for."""
    found = {path for pattern in _MAY_MATTER for path in folder.glob(pattern)} - set(weight_files(folder))
    return sorted(path.name for path in found if not any(map(path.match, (*_KNOWN, *used))))


def tensor_sizes(folder: Path) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for path in weight_files(folder):
        with suppress(Refusal):
            sizes |= {key: math.prod(shape) for key, shape in TensorFile(path).shapes.items()}
    return sizes


def unrun_stacks(sizes: dict[str, int], own_names: Iterable[str], layers: int) -> tuple[Unrun, ...]:
    """The checkpoint's stacks of layers that the engine did not run, such as an encoder or a vision tower,
    and the layers past the `layers` that it did.

    `own_names` are the engine's names for what it ran. Engines rename modules as they load them, so each stack
    that they name stands for the checkpoint's stack whose name has most words in common with it.
    """
    values: Counter[str] = Counter()
    surplus: Counter[str] = Counter()  # in layers past the last that ran
    members: dict[str, Counter[int]] = {}
    for key, size in sizes.items():
        if match := _IN_STACK.match(key):
            values[match[1]] += size
            surplus[match[1]] += size if int(match[2]) >= layers > 0 else 0
            members.setdefault(match[1], Counter())[int(match[2])] += 1
    stacks = [name for name in members if max(members[name].values()) >= _TENSORS_IN_A_LAYER]
    if not stacks:
        return ()

    def counterpart(own: str) -> str:
        words = set(own.split(".")) - {"model", "layers"}
        return max(
            stacks,
            key=lambda name: (len(words & set(name.split("."))), len(members[name]) == layers, values[name]),
        )

    named = {match[1] for name in own_names if (match := _IN_STACK.match(name))}
    ran = {counterpart(own) for own in named or {""}}
    total = max(sum(sizes.values()), 1)
    found = [Unrun(name, values[name] / total) for name in stacks if name not in ran]
    if len(ran) == 1 and surplus[name := ran.pop()]:
        found.append(Unrun(f"{name} from {layers} on", surplus[name] / total))
    return tuple(found)


def _template(tokenizer: Path) -> str | None:
    folder = tokenizer if tokenizer.is_dir() else tokenizer.parent
    text = (
        _text(folder / "chat_template.jinja")
        or _table(folder / "tokenizer_config.json").get("chat_template")
        or _table(folder / "chat_template.json").get("chat_template")
    )
    if not text:
        return None
    return _digest(text.replace("\r\n", "\n").removesuffix("\n") if isinstance(text, str) else text)


def _decoder(tokenizer: Path) -> str | None:
    """A digest of the tokenizer's decoder. It is picked out of the file, since parsing a large vocabulary is slow."""
    text = _text(tokenizer / "tokenizer.json" if tokenizer.is_dir() else tokenizer)
    with suppress(ValueError, RecursionError):
        if match := re.search(r'"decoder":\s*(?=\{|null)', text):
            decoder = json.JSONDecoder().raw_decode(text, match.end())[0]
            # A byte-level decoder has options, but uses none of them.
            return _digest("ByteLevel" if decoder and decoder.get("type") == "ByteLevel" else decoder)
    return None


def _text(path: Path) -> str:
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= MAX_JSON_BYTES:
            data = path.read_bytes()
            return data.decode(json.detect_encoding(data))
    return ""


def _table(path: Path) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(table := json.loads(_text(path)), dict):
            return table
    return {}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
