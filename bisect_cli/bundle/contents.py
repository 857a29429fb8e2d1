"""The names of a bundle's files, and what they give away."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from bisect_hooks.core.types import Media

CASE, REPORT = "case.json", "report.json"
SHRUNK = "shrunk"  # the folder that `shrink` wrote
MAX_BYTES = 25_000_000  # GitHub's limit for an attachment
MEDIA_NAME = re.compile(r"media/[0-9a-f]{16}(\.[a-z0-9]{1,5})?")


def code_name(side: str, key: str) -> str:
    return f"code/{side}_{key}.py"


def media_name(media: Media) -> str:
    name, suffix = f"media/{media.digest[:16]}", Path(media.path).suffix.lower()
    return name + suffix if MEDIA_NAME.fullmatch(name + suffix) else name


def has_checkpoint(names: Collection[str]) -> bool:
    return f"{SHRUNK}/config.json" in names


def holds(names: Collection[str]) -> str:
    """What its author should know before sharing a bundle of these files."""
    private = ["the prompt", "both outputs"]
    if any(name.startswith("media/") for name in names):
        private.append("its image or sound files")
    if any(name.endswith((".npy", ".safetensors")) for name in names):
        private.append("activations")
    culprit_is_a_weight = "culprit/actual.npy" in names and "culprit/positions.npy" not in names
    if culprit_is_a_weight or any(name.startswith("culprit/weights/") for name in names):
        private.append("the culprit's weight")
    if has_checkpoint(names):
        private.append("the shrunk checkpoint")
    private += [name for name in names if name.startswith("code/")]
    return f"It holds {', '.join(private[:-1])} and {private[-1]}."
