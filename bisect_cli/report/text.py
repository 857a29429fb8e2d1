"""Turns values into text that is safe to show. Prompts, tokens and names may all come from strangers."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_hooks.core.names import shown

if TYPE_CHECKING:
    from bisect_cli.judge.results import Finding

_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
# Controls, format characters (bidi, zero width), lone surrogates, and separators of lines and paragraphs.
_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def plain(text: str) -> str:
    """One line, in which whatever would steer a terminal or hide from a reader is spelt out."""
    return text if text.isprintable() else "".join(map(_visible, text))


def _visible(character: str) -> str:
    if unicodedata.category(character) not in _UNSEEN:
        return character
    return _ESCAPES.get(character) or character.encode("unicode_escape").decode("ascii")


def without_home(text: str) -> str:
    """For text that is meant to be shared: this user's home folder becomes `~`."""
    try:
        home = Path.home()
    except RuntimeError:
        return text
    if home == home.parent:
        return text
    # A Windows path may come with either slash, and with its backslashes doubled.
    pattern = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", str(home))))
    return re.sub(rf"(?<![\w.\\/-]){pattern}(?![\w-]|\.\w)", "~", text)


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: max(length - 3, 0)] + "..."


def quoted(piece: str) -> str:
    return f'"{piece}"'


def number(value: float | None, digits: int = 3, missing: str = "-") -> str:
    if value is None:
        return missing
    value += 0.0  # no negative zero
    return f"{value:,.0f}" if 10**digits <= abs(value) + 0.5 < 1e7 else f"{value:.{digits}g}"


def setting(value: object) -> str:
    """A setting's value as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def size(count: int) -> str:
    if 0 < count < 1e6:
        return f"{max(count / 1e3, 1):.0f} kB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], most: int) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def spans(ranges: Iterable[tuple[int, int]], most: int = 8) -> str:
    """`0-3, 7`, from ranges of first and last."""
    return listed([str(a) if a == b else f"{a}-{b}" for a, b in ranges], most) or "none"


def joined(pieces: Iterable[str]) -> str:
    r"""Tokens as text. A character that is split over tokens, each with its bytes as `\xc3`, is whole again."""
    data = b"".join(
        re.sub(rb"\\x([89a-f][0-9a-f])", lambda m: bytes([int(m[1], 16)]), piece.encode(errors="replace"))
        for piece in pieces
    )
    return data.decode(errors="backslashreplace")


def place(layer: int | None, tensor: str) -> str:
    return tensor if layer is None else f"layer {layer} {tensor}"


def place_of(finding: Finding) -> str:
    tensor = shown(finding.tensor)
    if finding.tower and finding.layer is not None:
        return f"layer {finding.layer} of {finding.tower}, {finding.tensor}"
    return tensor if finding.layer is None else f"layer {finding.layer}, {tensor}"


def tensor_or_weight(finding: Finding) -> str:
    return f"the weight of {place_of(finding)}" if finding.stage == "weights" else place_of(finding)


def at_tensor(finding: Finding, several_requests: bool) -> str:
    """The part of a summary that gives a tensor's place and error. Views show these below the headline."""
    where = tensor_or_weight(finding)
    error = "another shape, or not finite" if finding.stage == "weights" else "not finite"
    if finding.error is not None:
        error = f"error {finding.error:.2g}, allowed {finding.threshold or 0:.2g}"
    if finding.stage == "weights":
        return f"at {where}: {error}"
    request = f"request {finding.request}, " if several_requests else ""
    token = "" if finding.token is None else f" {json.dumps(finding.token, ensure_ascii=False)}"
    stage = f"decode step {finding.step}" if finding.stage == "decode" else finding.stage
    return f"at {request}{where}, position {finding.position}{token} ({stage}): {error}"
