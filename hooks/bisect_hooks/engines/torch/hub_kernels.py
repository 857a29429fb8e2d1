"""With the `kernels` package, transformers fetches code from the hub by itself. Here that takes the user's say-so."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from bisect_hooks.core.types import Note

ALLOW = "To run it, add -s engine_args.trust_remote_code=true."
_SAY_SO = (
    "trust_remote_code",
    "attn_implementation",
    "experts_implementation",
    "use_kernels",
    "kernel_config",
)


class _Guard:
    """Takes the place of the one function through which transformers gets a kernel."""

    def __init__(self) -> None:
        self.fetch: Any = None
        self.allowed = False
        self.refused: list[str] = []

    def __call__(self, repository: str, *args: Any, **kwargs: Any) -> Any:
        if self.allowed:
            return self.fetch(repository, *args, **kwargs)
        self.refused.append(repository)
        # After this kind of error, a model that can do without the kernel does.
        raise FileNotFoundError(f"{repository} is code from the hub. {ALLOW}")


_GUARD = _Guard()


def guard(engine_args: Mapping[str, Any]) -> None:
    """For this load and all that follows it: some kernels are fetched at their first call."""
    _GUARD.allowed, _GUARD.refused = any(engine_args.get(key) for key in _SAY_SO), []
    try:
        module = importlib.import_module("transformers.integrations.hub_kernels")
    except ImportError:  # the release is older than that module
        return
    except (ValueError, TypeError):
        # Some releases load no model beside a newer `kernels` package, though they need it only on request.
        sys.modules["kernels"] = None  # type: ignore[assignment]
        return
    for name in ("get_kernel_hub", "get_kernel"):  # from 5.0 on, and before
        if fetch := vars(module).get(name):
            if fetch is not _GUARD and fetch.__module__.startswith("kernels"):
                _GUARD.fetch = fetch
                setattr(module, name, _GUARD)
            return


def refused() -> str:
    return ", ".join(dict.fromkeys(_GUARD.refused))


def notes() -> list[Note]:
    message = f"transformers would use {refused()}, which is code from the hub, and ran without it. {ALLOW}"
    return [Note("kernels", message)] if refused() else []
