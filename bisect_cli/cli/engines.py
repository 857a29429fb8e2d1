"""`bisect-cli engines`: what is installed, how to get the rest, and each engine's settings."""

from __future__ import annotations

import importlib.util

from rich.table import Table

from bisect_cli.case.settings import all_engines, named_engine
from bisect_cli.cli.terminal import console
from bisect_hooks.core.settings import COMMON, EngineInfo, Setting

_TYPES = {bool: "true|false", int: "N", float: "X", dict: "TABLE|FILE", object: "VALUE"}


def engines_command(name: str | None) -> int:
    screen = console()
    if name is None:
        table = _table("engine", "installed", "what it is")
        for info in all_engines():
            how = "" if _installed(info) else f"\nTo get it: {info.install}"
            table.add_row(info.name, "no" if how else "yes", info.summary + how)
        screen.print(table)
        screen.print("\n`bisect-cli engines NAME` lists an engine's settings.")
        screen.print("An engine in another environment is reached with -s python=PATH.")
        return 0

    info = named_engine(name)
    screen.print(f"{info.name}: {info.summary}")
    state = "Installed." if _installed(info) else f"Not installed. To get it: {info.install}"
    screen.print(f"{state}\n", soft_wrap=True)
    own = {setting.key for setting in info.settings}
    table = _table("setting", "what it does")
    for setting in (*info.settings, *(setting for setting in COMMON if setting.key not in own)):
        table.add_row(_usage(setting), _help(setting))
    screen.print(table)
    if info.own_settings:
        screen.print(
            f"\nAny other key is passed on to {info.name}, which refuses those that it does not know."
        )
    screen.print("\n* Runs code: from a file, it needs --trust.")
    return 0


def _table(*headers: str) -> Table:
    table = Table(*headers, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    table.columns[-1].overflow = "fold"
    return table


def _installed(info: EngineInfo) -> bool:
    # The top package alone: finding a module inside it would import it.
    return all(importlib.util.find_spec(module.partition(".")[0]) for module in info.modules)


def _usage(setting: Setting) -> str:
    key = f"{setting.key}NAME" if setting.key.endswith(".") else setting.key
    value = _TYPES.get(setting.type, "PATH" if setting.path else "TEXT")
    return f"{key}={value} *" if setting.runs_code else f"{key}={value}"


def _help(setting: Setting) -> str:
    return f"{setting.help} One of {', '.join(setting.choices)}." if setting.choices else setting.help
