"""How an engine declares itself to the command, without importing its library."""

from __future__ import annotations

import copy
import difflib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal

Settings = Mapping[str, Any]
DTYPES = ("float32", "bfloat16", "float16")
# The variable that names a folder which is removed when the side's process ends.
SCRATCH = "BISECT_CLI_SCRATCH"


@dataclass(frozen=True)
class Setting:
    key: str  # ending in a dot, it stands for a family: `env.` for `env.NAME`
    type: type  # bool, int, float, str, dict (a table, or a file that holds one), or object (as it looks)
    help: str
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    runs_code: bool = False  # obeyed from a file only with the user's say-so
    path: bool = False  # relative to the file that sets it; may end in `:FUNC`


@dataclass(frozen=True)
class Gpus:
    """The GPUs over which a side spreads its model, by CUDA's numbers among those that it can see."""

    numbers: tuple[int, ...] | None = (0,)  # None: all
    certain: bool = True  # False: only if the machine has any


@dataclass(frozen=True)
class EngineInfo:
    """`engines/NAME/settings.py` exports one of these as `INFO`."""

    name: str
    summary: str
    modules: tuple[str, ...]  # what the side's interpreter must be able to import
    install: str  # how to get them
    settings: tuple[Setting, ...] = ()
    own_settings: bool = False  # other keys are passed on, and the engine refuses those it does not know
    suffixes: tuple[str, ...] = ()  # model files that choose this engine
    own_files: tuple[str, ...] = ()  # suffixes of settings files that are handed over unread, as `model`
    needs_model: bool = True
    loads_again: bool = False  # one process can load one model after another
    shows_tensors: bool = True  # False: it cannot be forced or watched, and is compared as a server is
    environment: Callable[[Settings], Mapping[str, str]] | None = None  # variables to set before it starts
    exclusive: Callable[[Settings], bool] | None = None  # whether it takes a device that cannot be shared
    gpus: Callable[[Settings], Gpus | None] | None = None  # those that it takes, and may share


COMMON = (
    Setting(
        "engine", str, "What runs the model. Default: by file type; torch where jax lacks the architecture."
    ),
    Setting("model", str, "A hub id, a checkpoint folder or a model file.", path=True),
    Setting(
        "tokenizer", str, "A hub id, a folder, a tokenizer.json or a sentencepiece .model file.", path=True
    ),
    Setting(
        "dtype",
        str,
        "The number format; auto is the checkpoint's. Default: float32 on jax, else the engine's own.",
        (*DTYPES, "auto"),
    ),
    Setting("python", str, "The interpreter for this side.", runs_code=True, path=True),
    Setting("requires", str, "Package releases for this side, such as transformers==4.44.2.", runs_code=True),
    Setting("env.", str, "An environment variable of this side.", runs_code=True),
    Setting("config.", object, "Overrides a key of the model's config."),
    Setting("names", dict, "A table from the engine's names for tensors to ours, or a file with one."),
    # What an unread argument does cannot be known, and some load remote code.
    Setting("engine_args.", object, "Passed on to the engine unread.", runs_code=True),
)

# An engine that declares this one is lent the other side's model, unless the user names another.
CHECKPOINT = Setting(
    "checkpoint",
    str,
    "The model whose config, tokenizer and pooling serve where the graph has none. Default: the other side's.",
    path=True,
)


def tokenizer_path(settings: Settings) -> Path:
    return Path(settings.get("tokenizer", settings["model"]))


def family(settings: Settings, prefix: str) -> dict[str, Any]:
    """The keys under `prefix` (such as `config.`), without it."""
    return {key[len(prefix) :]: settings[key] for key in settings if key.startswith(prefix)}


def first_given(settings: Settings, *keys: str) -> str | None:
    """The first setting that is one of `keys`. A key that ends in a dot stands for its family."""
    families = tuple(key for key in keys if key.endswith("."))
    return next((key for key in settings if key in keys or key.startswith(families)), None)


def nearest_key(key: str, known: Iterable[str]) -> str:
    """The one to suggest in place of an unknown key, however far it is."""
    return difflib.get_close_matches(key, list(known), n=1, cutoff=0)[0]


def nested(flat: Settings) -> dict[str, Any]:
    """Dotted keys as tables: `a.b=1` is `{"a": {"b": 1}}`."""
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        *path, last = key.split(".")
        table = tables
        for name in path:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise Refusal(f"{key} cannot be set, since {name} is set to something that is not a table.")
        table[last] = copy.deepcopy(value)
    return tables


def offline_environment() -> dict[str, str]:
    """For vLLM, and for SGLang, which borrows its kernels."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",  # the model is on disk by now
        # Without an address of its own, vLLM opens a socket towards a public one to learn it.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
