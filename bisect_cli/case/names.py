"""Reads the `names` setting: a table from an engine's names for tensors to ours, or a file with one."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping

from bisect_cli.case.documents import flatten, parse_json, read_document
from bisect_cli.case.entries import Entry
from bisect_cli.case.paths import existing
from bisect_cli.case.values import as_text, plain_key, shown
from bisect_cli.errors import CaseError
from bisect_hooks.core.names import IN_LAYER, OUTSIDE, unlabel


def names_table(entry: Entry) -> dict[str, str]:
    """The rows that one entry adds: `names.OWN` is one row, `names` a file or a table in JSON."""
    _, dot, own = entry.key.partition(".")
    table = {own: entry.value} if dot else _whole_table(entry)
    rows = {}
    for name, ours in flatten(table):
        if not isinstance(ours, str) or not ours.strip():
            raise CaseError(f"names must give one of our names for {shown(name)}, such as attn_out.")
        tidy = unicodedata.normalize("NFKC", ours).strip().rstrip(".").lower()
        rows[name.strip()] = tidy if unlabel(tidy)[1] in (*IN_LAYER, *OUTSIDE) else ours.strip()
    return rows


def _whole_table(entry: Entry) -> Mapping[str, object]:
    text = as_text("names", entry.value).strip()
    if text.startswith("{") and text.endswith("}"):
        try:
            return parse_json(text)
        except ValueError as error:
            raise CaseError(f"names cannot be read as JSON: {error}.") from None
    path = existing("The names file", text, entry.base)
    table = read_document(path)
    if isinstance(table, dict) and [plain_key(key) for key in table] == ["names"]:
        [table] = table.values()
    if not isinstance(table, dict):
        raise CaseError(f"{path} must hold a table from the engine's names to ours.")
    return table
