"""Reads a checkpoint's tokenizer files the way transformers does."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import require_no_lfs_pointer
from bisect_hooks.text.tokenizer import TextTokenizer, readable
from bisect_hooks.text.vocabularies import Added, JsonVocabulary, SentencePieceVocabulary, tokenizers_library

FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.model", "vocab.json")
_SPECIAL = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_END_OF_TEXT = "<|endoftext|>"
# A vocab.json does not say how text is split into words: the tokenizer's class does.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(path: Path) -> TextTokenizer | None:
    """From a folder, a tokenizer.json or a sentencepiece model. None for a folder that has no tokenizer."""
    if path.is_dir():
        found = [path / name for name in FILES if (path / name).is_file()] or sorted(path.glob("*.model"))
        if not found:
            return None
        path = found[0]
    elif not path.is_file():
        raise Refusal(f"There is no tokenizer at {path}. Name a folder, a tokenizer.json or a .model file.")
    with readable(path):
        data = _read(path)
        config = _config(path.parent)
        if path.name == "vocab.json":
            return _byte_pairs(path, config)
        if path.suffix.lower() == ".json":
            inner = tokenizers_library().Tokenizer.from_str(_text(data))
            vocabulary = JsonVocabulary(inner, _added(config))
            return TextTokenizer(vocabulary, *vocabulary.frame(), config["chat_template"], _special(config))
        return _sentencepiece(data, config)


def _sentencepiece(data: bytes, config: dict[str, Any]) -> TextTokenizer:
    kind = config.get("tokenizer_class") or ""
    prefix = "own"
    if kind.startswith("Gemma") or config.get("add_prefix_space") is False:
        prefix = "never"
    elif kind.startswith("Llama"):
        prefix = "always" if config.get("legacy") else "first"
    vocabulary = SentencePieceVocabulary(data, _added(config), prefix)
    return _framed(vocabulary, {"add_bos_token": True, **vocabulary.special_tokens(), **config})


def _byte_pairs(path: Path, config: dict[str, Any]) -> TextTokenizer:
    library = tokenizers_library()
    inner = library.Tokenizer(library.models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    splitters = library.pre_tokenizers
    inner.pre_tokenizer = splitters.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    if (config.get("tokenizer_class") or "").startswith("Qwen"):
        inner.normalizer = library.normalizers.NFC()
        words = splitters.Split(library.Regex(_QWEN_WORDS), "isolated")
        inner.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(False, use_regex=False)])
    inner.decoder = library.decoders.ByteLevel()
    if inner.token_to_id(_END_OF_TEXT) is not None:
        config = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, **config}
    return _framed(JsonVocabulary(inner, _added(config)), config)


def _framed(vocabulary: JsonVocabulary | SentencePieceVocabulary, config: dict[str, Any]) -> TextTokenizer:
    special = _special(config)
    before, after = (
        vocabulary.encode(special.get(name, "")) if config.get(f"add_{name}") else []
        for name in ("bos_token", "eos_token")
    )
    return TextTokenizer(vocabulary, before, after, config["chat_template"], special)


def _config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what older and newer checkpoints keep in files beside it."""
    config = _table(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _table(folder / "special_tokens_map.json")
        older = _table(folder / "added_tokens.json")
        config["added_tokens_decoder"] = {id: {"content": text} for text, id in older.items()}
    template: Any
    if (folder / "chat_template.jinja").is_file():
        template = _text(_read(folder / "chat_template.jinja"))
    else:
        template = config.get("chat_template") or _table(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if (for_tools := folder / "additional_chat_templates" / "tool_use.jinja").is_file():
        template = {"default": template, "tool_use": _text(_read(for_tools))}
    config["chat_template"] = template
    return config


def _special(config: dict[str, Any]) -> dict[str, str]:
    return {name: _token(config[name]).content for name in _SPECIAL if config.get(name)}


def _added(config: dict[str, Any]) -> list[Added]:
    numbered = sorted((int(id), entry) for id, entry in config["added_tokens_decoder"].items())
    named = [config.get(name) for name in _SPECIAL]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(key) or []
        named += more.values() if isinstance(more, dict) else more
    tokens: dict[str, Added] = {}
    for token in (*(_token(entry, id) for id, entry in numbered), *map(_token, filter(None, named))):
        tokens.setdefault(token.content, token)
    return [token for token in tokens.values() if token.content]


def _token(entry: str | dict[str, Any], id: int | None = None) -> Added:
    if isinstance(entry, str):
        return Added(entry, id)
    return Added(entry["content"], id, bool(entry.get("lstrip")), bool(entry.get("rstrip")))


def _table(path: Path) -> dict[str, Any]:
    with readable(path):
        return dict(json.loads(_read(path))) if path.is_file() else {}


def _read(path: Path) -> bytes:
    data = path.read_bytes()
    require_no_lfs_pointer(path, data)
    return data


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data))
