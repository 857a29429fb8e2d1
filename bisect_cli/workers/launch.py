"""From a side's settings to what its process is started with, and to its identity in the store."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import shutil
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from bisect_cli.cache_root import COMPILED, cache_root
from bisect_cli.case.secrets import REDACTED
from bisect_cli.errors import refused
from bisect_cli.progress import Progress
from bisect_cli.version import __version__
from bisect_cli.workers.adapters import with_base
from bisect_cli.workers.models import resolve, resolve_tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.core.settings import CHECKPOINT, DTYPES, Settings, family
from bisect_hooks.core.stamps import stamp
from bisect_hooks.decoder.config import override
from bisect_hooks.engines import engine_info

MAX_FILES = 20_000  # in a folder that a setting names; a side with more is not stored

# What differs from one terminal or CI job to the next and changes no number. All else counts.
_NOISE = re.compile(
    r"_|_P9K.*|PWD|OLDPWD|SHLVL|PS\d|PROMPT.*|HIST.*|LINES|COLUMNS|(LS_|NO_|FORCE_|CLI)COLORS?|COLORTERM|COLORFGBG"
    r"|(TERM|TMUX|ITERM|KITTY|WEZTERM|ALACRITTY|KONSOLE|GNOME|VTE|VSCODE|WT|SSH|GPG|DBUS|STARSHIP)(_.*)?|STY|WINDOW(ID)?"
    r"|XDG_SESSION.*|SECURITYSESSIONID|INVOCATION_ID|JOURNAL_STREAM|WSL_INTEROP|(GITHUB|RUNNER|ACTIONS|CI|GIT)_.*"
    r"|PYTEST_.*|BISECT_CLI_CACHE_GB"
)


@dataclass(frozen=True)
class Launch:
    python: str
    environment: dict[str, str]
    settings: dict[str, Any]  # as the engine gets them: `model` and `tokenizer` are local paths
    identity: str | None  # None: its inputs cannot all be watched, so nothing is stored


def prepare(settings: Settings, progress: Progress) -> Launch:
    settings = {key: value for key, value in settings.items() if value != REDACTED}  # as pasted from a report
    local = dict(settings)
    for key in ("model", "tokenizer", "draft", "adapter"):
        if local.get(key):
            find = resolve_tokenizer if key == "tokenizer" else resolve
            local[key] = str(find(str(local[key]), progress=progress))
    local = with_base(local, progress)
    if local.get(CHECKPOINT.key) and CHECKPOINT in engine_info(local["engine"]).settings:
        local[CHECKPOINT.key] = str(resolve(str(local[CHECKPOINT.key]), progress=progress))
    if local.get("dtype") == "auto":
        del local["dtype"]
        local |= _checkpoints_dtype(local)
    python, environment = _interpreter(settings.get("python")), _environment(settings)
    return Launch(python, environment, local, _identity(python, environment, local))


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _checkpoints_dtype(settings: Settings) -> dict[str, str]:
    """Nothing if the model names none, or the engine has its own idea of `auto`: then the engine chooses."""
    info = engine_info(settings["engine"])
    if info.own_settings or not info.needs_model:
        return {}
    try:
        config = override(read_json(Path(settings["model"]) / "config.json"), family(settings, "config."))
    except Refusal:
        return {}
    for table in (config, config.get("text_config")):
        if isinstance(table, dict) and (dtype := table.get("dtype") or table.get("torch_dtype")) in DTYPES:
            return {"dtype": dtype}
    return {}


def _interpreter(given: str | None) -> str:
    if not given:
        return sys.executable
    path = os.path.expanduser(given)
    for candidate in (
        path,
        *(os.path.join(path, inside) for inside in ("bin/python", "Scripts/python", "python")),
    ):
        if found := shutil.which(candidate):
            return os.path.abspath(found)  # a venv's python is a link, and following it leaves the venv
    raise refused(
        f"There is no interpreter at {given}. Set python= to one, or to a virtual environment's folder."
    )


def _environment(settings: Settings) -> dict[str, str]:
    info = engine_info(settings["engine"])
    variables = {"PYTHONUNBUFFERED": "1", **os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"}
    variables |= info.environment(settings) if info.environment else {}
    variables |= {name: str(value) for name, value in family(settings, "env.").items()}
    if "JAX_COMPILATION_CACHE_DIR" not in variables:
        variables["JAX_COMPILATION_CACHE_DIR"] = str(cache_root() / COMPILED)
        variables.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    return variables


def _identity(python: str, environment: dict[str, str], settings: Settings) -> str | None:
    """All that is known before the process starts. What it reads later is checked by the entry's stamps."""
    stamps = {python: stamp(python)}
    for key, value in settings.items():
        if not isinstance(value, str) or key in ("engine", "python", "requires") or key.startswith("env."):
            continue
        if "://" in value:
            return None
        # Native code reads weights unseen, so whatever a setting names is stamped whole.
        files = _files_under(value) if os.path.exists(value) else []
        if len(files) > MAX_FILES:
            return None
        stamps |= {file: stamp(file) for file in files}
    relevant = {name: value for name, value in environment.items() if not _NOISE.fullmatch(name)}
    machine = (platform.node(), platform.machine(), os.cpu_count())
    return digest(__version__, __file__, machine, os.getcwd(), settings, relevant, stamps)


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    files: list[str] = []
    for folder, inner, names in os.walk(path, followlinks=True):
        inner[:] = [
            name
            for name in inner
            if not name.startswith((".", "__pycache__")) and Path(folder, name) != cache_root()
        ]
        files += islice((os.path.join(folder, name) for name in names), MAX_FILES + 1)
        if len(files) > MAX_FILES:
            break
    return files
