"""The cases that a search makes out of the user's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, Final

from bisect_cli.case.addresses import is_server
from bisect_cli.case.secrets import is_secret
from bisect_cli.case.settings import declared
from bisect_cli.case.types import Case, Prompt, Side
from bisect_cli.searching.axes import LENGTH, STEPS, Axis
from bisect_cli.searching.releases import pins, requirements_but
from bisect_hooks.engines import engine_info

UNSET: Final = None  # the engine's default, as a report shows it


def differences(case: Case) -> dict[str, Any]:
    """What turns A's settings into B's. The engine comes first, since other keys depend on it."""
    if is_server(case.a) or is_server(case.b):  # a running server has no setting that could be moved
        return {}
    a, b = case.a.settings, case.b.settings
    keys = sorted({*a, *b}, key=lambda key: (key != "engine", key))
    return {
        key: as_number(key, b.get(key, UNSET))
        for key in keys
        if (key in a, a.get(key)) != (key in b, b.get(key)) and (key in b or _takes(b, key))
    }


def as_number(key: str, value: Any) -> Any:
    """An environment variable is text, but one that holds a whole number has a boundary like any other."""
    whole = (
        key.startswith("env.") and not is_secret(key) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(value))
    )
    return int(value) if whole else value


def from_a(case: Case, changes: Mapping[str, Any]) -> Case | None:
    """The case whose B is A with these changes. None if they give an engine a key that it does not have."""
    settings = {**case.a.settings, **{key: _as_setting(key, value) for key, value in changes.items()}}
    for key in list(settings):
        if key in changes and changes[key] is UNSET and key not in case.b.settings:
            del settings[key]
        elif not _takes(settings, key):
            if key in changes:
                return None
            del settings[key]
    return replace(case, b=Side("b", settings))


def with_setting(case: Case, key: str, value: Any) -> Case:
    return replace(case, b=Side("b", {**case.b.settings, key: _as_setting(key, value)}))


def moved(case: Case, axis: Axis, value: Any, ids: Sequence[int] = ()) -> Case:
    """`ids` are those of the user's last prompt, which is cut or repeated to a length."""
    if axis.package:
        return replace(case, b=_pinned(case.b, axis.key, value))
    if axis.key == STEPS:
        return replace(case, options=replace(case.options, steps=value))
    if axis.key != LENGTH:
        return with_setting(case, axis.key, value)
    last = case.prompts[-1] if case.prompts else Prompt()
    prompt = Prompt(token_ids=tuple(islice(cycle(ids), value))) if ids else Prompt(length=value)
    return replace(case, prompts=(*case.prompts[:-1], replace(prompt, batch=last.batch, series=last.series)))


def trusting_good_release(case: Case, axis: Axis) -> Case:
    """An A that would load the same package as B gets GOOD, since the installed release may be a bad one."""
    a, b = case.a.settings, case.b.settings
    alike = all(a.get(key) == b.get(key) for key in ("engine", "python"))
    if axis.package and alike and not pins(a, axis.key):
        return replace(case, a=_pinned(case.a, axis.key, axis.start))
    return case


def _as_setting(key: str, value: Any) -> Any:
    return str(value) if key.startswith("env.") and value is not UNSET else value


def _pinned(side: Side, package: str, release: str) -> Side:
    requires = " ".join([*requirements_but(side.settings, package), f"{package}=={release}"])
    return Side(side.name, {**side.settings, "requires": requires})


def _takes(settings: Mapping[str, Any], key: str) -> bool:
    info = engine_info(settings["engine"])
    return info.own_settings or declared(info, key) is not None
