"""A file may come from a stranger, so a setting in it that runs code needs the user's say-so."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from bisect_cli.case.entries import Entry
from bisect_cli.case.secrets import redact
from bisect_cli.case.settings import declared
from bisect_cli.errors import CaseError
from bisect_hooks.core.settings import EngineInfo

Trust = bool | Callable[[str], bool]  # the answer, or how to ask for it

# Keys by which engines import a module, load a library or fetch code.
_LOADS_CODE = re.compile(
    r"trust|remote_code|plugin|auto_map|logits_processor|middleware|executor_backend|pickle|compilation_config"
    r"|(^|[._])(cls|class|module|script|library|model_file)(es|s)?($|[._])|custom_generate|module_path",
    re.IGNORECASE,
)


def runs_code(info: EngineInfo, key: str, value: Any) -> bool:
    setting = declared(info, key)
    if setting and setting.runs_code:
        return True
    if re.search("attention|attn|implementation", key) and "/" in str(value):  # a kernel from the hub
        return True
    if setting is None and value not in (False, None, ""):
        # A table may come as one value, with such a key inside it.
        inner = re.findall(r"\w+", str(value)) if re.search(r"[{\[]", str(value)) else []
        return any(_LOADS_CODE.search(name) for name in (key, *inner))
    return False


def check_trust(risky: Sequence[tuple[Entry, Any]], trust: Trust) -> None:
    """`risky` holds the entries from files that would run code, each with its final value."""
    if not risky or trust is True:
        return
    files = " and ".join(dict.fromkeys(str(entry.file) for entry, _ in risky))
    words = dict.fromkeys(f"{entry.key}={redact({entry.key: value})[entry.key]!r}" for entry, value in risky)
    calls = " or call an address" if any(entry.key in ("url", "api_key_env") for entry, _ in risky) else ""
    what = f"{files} has settings that run code{calls}: {', '.join(words)}."
    if not (callable(trust) and trust(what)):
        raise CaseError(f"{what} If you have read the file and trust it, add --trust.")
