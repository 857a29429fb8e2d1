"""Turns one side's entries into its settings: the engine chosen, later entries winning, each value typed."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bisect_cli.case.architecture import decoder_lacks
from bisect_cli.case.entries import Entry
from bisect_cli.case.names import names_table
from bisect_cli.case.pasted import whole_checkpoint, with_home
from bisect_cli.case.paths import setting_path
from bisect_cli.case.requirements import parse_requirements
from bisect_cli.case.secrets import REDACTED, is_secret
from bisect_cli.case.values import as_choice, as_it_looks, shown, suggestion, typed
from bisect_cli.errors import CaseError
from bisect_hooks.core.settings import COMMON, EngineInfo, Setting
from bisect_hooks.engines import engine_info, engine_names
from bisect_hooks.engines.llamacpp.ollama import PREFIX as OLLAMA_PREFIX

DEFAULT_ENGINE = "jax"
_ENGINE_SPELLINGS = {
    "pytorch": "torch",
    "transformers": "torch",
    "llama.cpp": "llamacpp",
    "tflite": "litert",
    "onnxruntime": "onnx",
}
# Keys that a case file may have among its settings by mistake.
_UNDER_RUN = ("steps", "threshold", "atol", "rtol", "max_kl", "timeout", "chat", "referee", "image", "audio")
_UNDER_REQUESTS = ("prompt", "prompts", "text", "token_ids")


def all_engines() -> list[EngineInfo]:
    return [engine_info(name) for name in engine_names()]


def named_engine(name: object) -> EngineInfo:
    word = str(name).strip().lower()
    return engine_info(as_choice("engine", _ENGINE_SPELLINGS.get(word, name), tuple(engine_names())))


def default_engine(model: object) -> str:
    name = str(model or "").strip().lower()
    if name.startswith(OLLAMA_PREFIX):
        return "llamacpp"
    for info in all_engines():
        if name.endswith(info.suffixes + info.own_files):
            return info.name
    return DEFAULT_ENGINE


def last(entries: Sequence[Entry], key: str) -> Entry | None:
    """The entry that decides a key. None if there is none, or if it is empty, which means the default."""
    entry = next((entry for entry in reversed(entries) if entry.key == key), None)
    return None if entry is None or _is_empty(entry.value) else entry


def engine_of(entries: Sequence[Entry]) -> EngineInfo:
    if entry := last(entries, "engine"):
        try:
            return named_engine(entry.value)
        except CaseError as error:
            raise entry.error(error) from None
    model = last(entries, "model")
    name = default_engine(model and _graph_in_folder(model))
    if name == DEFAULT_ENGINE and model and (last(entries, "adapter") or _needs_transformers(model)):
        name = "torch"
    return engine_info(name)


def _graph_in_folder(model: Entry) -> object:
    """An exporter's folder chooses its engine as its graph would. Any other model stays as it is."""
    with suppress(OSError, ValueError):
        folder = model.base / os.path.expanduser(str(model.value).strip())
        if not any(folder.glob("*.safetensors")):
            return next((path for kind in ("*.onnx", "*.xml") for path in folder.glob(kind)), model.value)
    return model.value


def _needs_transformers(model: Entry) -> bool:
    try:
        return isinstance(model.value, str) and decoder_lacks(
            setting_path("model", model.value.strip(), model.base)
        )
    except (CaseError, OSError):  # the setting is checked later
        return False


def declared(info: EngineInfo, key: str) -> Setting | None:
    for setting in (*info.settings, *COMMON):
        is_family = setting.key.endswith(".")
        if (key.startswith(setting.key) and key != setting.key) if is_family else key == setting.key:
            return setting
    return None


def resolve(entries: Sequence[Entry], others: Sequence[EngineInfo]) -> tuple[dict[str, Any], list[Entry]]:
    """A side's settings, and the entries that decided them. `others` may know a shared key in its stead."""
    info = engine_of(entries)
    others = [other for other in others if other.name != info.name]
    settings: dict[str, Any] = {"engine": info.name}
    winners: dict[str, Entry] = {}
    for entry in entries:
        if entry.key != "engine" and not (entry.shared and _is_for_others(entry, info, others)):
            winners = _without_parts(winners, entry.key)
            winners[entry.key] = entry
    for key, entry in winners.items():
        setting = declared(info, key)
        try:
            if key.partition(".")[0] == "names":
                if not _is_empty(entry.value):
                    settings["names"] = settings.get("names", {}) | names_table(entry)
            elif setting is None:
                _check_own(entry, info, others)
                settings[key] = _as_printed(key, as_it_looks(key, entry.value))
            elif setting.type is object or not _is_unset(entry):
                value = _as_printed(key, typed(setting, key, entry.value))
                if key == "model" and info.needs_model:  # the user's own code may read any file
                    value = whole_checkpoint(value, entry.base)
                settings[key] = setting_path(key, value, entry.base) if setting.path else value
                if key == "requires":
                    parse_requirements(value)
        except CaseError as error:
            raise entry.error(error) from None
    return settings, [entry for key, entry in winners.items() if key in settings]


def _as_printed(key: str, value: Any) -> Any:
    """A report prints the home folder as `~`, and a secret as `<redacted>`, which a side then goes without."""
    if value != REDACTED and REDACTED in str(value):
        raise CaseError(f"A secret in {key} was printed as {REDACTED}. Put it back, or take that part out.")
    return value if is_secret(key) else with_home(value, bare=key.startswith("env."))


def _without_parts(winners: dict[str, Entry], key: str) -> dict[str, Entry]:
    """A later `config.rope_scaling` replaces an earlier `config.rope_scaling.factor` too."""
    if key.startswith("names."):
        winners.pop(key, None)
        return winners
    return {name: entry for name, entry in winners.items() if name != key and not name.startswith(f"{key}.")}


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_unset(entry: Entry) -> bool:
    return entry.value is None if entry.key.startswith("env.") else _is_empty(entry.value)


def _accepts(info: EngineInfo, entry: Entry) -> bool:
    setting = declared(info, entry.key)
    try:
        if setting and not _is_unset(entry):
            typed(setting, entry.key, entry.value)
    except CaseError:
        return False
    return setting is not None


def _is_for_others(entry: Entry, info: EngineInfo, others: Sequence[EngineInfo]) -> bool:
    if entry.key.startswith("names."):
        return False
    if declared(info, entry.key):
        # `attention=dot_product` is meant for an engine with keys of its own, not for ours of the same name.
        theirs = any(other.own_settings and not declared(other, entry.key) for other in others)
        return theirs and not _accepts(info, entry)
    if info.own_settings:
        return any(_accepts(other, entry) for other in others)
    return any(other.own_settings or declared(other, entry.key) for other in others)


def _check_own(entry: Entry, info: EngineInfo, others: Sequence[EngineInfo]) -> None:
    key = entry.key
    if declared(info, f"{key.rstrip('.')}.NAME"):
        if _is_empty(entry.value):
            raise CaseError(f"{key} is empty. Remove it.")
        raise CaseError(f"{key} needs a name after it, as in {key.rstrip('.')}.NAME=VALUE.")
    if info.own_settings:
        return
    known = [
        s.key for engine in (info, *(others if entry.shared else ())) for s in (*engine.settings, *COMMON)
    ]
    head, dot, rest = key.partition(".")
    hint = suggestion(key, [name + (rest or "NAME") if name.endswith(".") else name for name in known if dot])
    hint = hint or suggestion(head, known)
    if owners := [other.name for other in all_engines() if declared(other, key)]:
        hint = f" It is a setting of {' and '.join(owners)}.{hint}"
    elif entry.file and key in _UNDER_RUN:
        hint = " It belongs under run."
    elif entry.file and key in _UNDER_REQUESTS:
        hint = " Prompts belong under requests."
    raise CaseError(
        f"The {info.name} engine has no setting {shown(key)}.{hint} `bisect-cli engines {info.name}` lists them."
    )
