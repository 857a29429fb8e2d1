"""Parses TOML, YAML and JSON into plain data of bounded size."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyjson5
import tomllib
import yaml

from bisect_cli.case.files import MAX_SETTINGS_BYTES, read_lines
from bisect_cli.errors import CaseError

MAX_DEPTH = 32
MAX_VALUES = 500_000  # with every YAML alias written out
SUFFIXES = (".toml", ".yaml", ".yml", ".json", ".jsonc", ".json5")

_LINE_START = re.compile(r'(?m)^[ \t\xa0{-]*(?:"?[\w.-]+"?[ \xa0]*[:=][ \xa0]*)?')
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
# In sound JSON5: a comment, a brace, a key with its value if that is a plain one, or any other text.
_JSON_TOKEN = re.compile(
    rf"//[^\n\r\u2028\u2029]*|/\*.*?\*/|[{{}}]|({_QUOTED}|(?<![\w$])(?!\d)[\w$]++)(\s*:\s*({_QUOTED}|[-+.\w]+)?)?",
    re.DOTALL,
)
_HALF_A_PAIR = re.compile(r"(?i)\\ud[89ab]..(?!\\ud[c-f])(?=.)|(?<!\\ud[89ab]..)\\ud[c-f]")
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"


class Bare(str):
    """Text that came without quotes, from the command line or YAML. Its key decides its type."""


def read_document(path: Path) -> Any:
    text, suffix = unpasted(read_lines(path, MAX_SETTINGS_BYTES)), path.suffix.lower()
    if suffix == ".toml":
        language, parse = "TOML", _parse_toml
    elif suffix in (".yaml", ".yml"):
        language, parse = "YAML", _parse_yaml
    else:
        language, parse = "JSON", parse_json
    try:
        return parse(text)
    except ValueError as error:
        raise CaseError(f"{path} cannot be read as {language}: {str(error).rstrip('.')}.") from None


def unpasted(text: str) -> str:
    """Without what a copy from a web page brings along: a code fence, and no-break spaces around a key."""
    lines = text.strip().split("\n")
    if len(lines) > 2 and lines[0].startswith("```") and lines[-1].strip() == "```":
        text = "\n".join(["", *lines[1:-1]])
    return _LINE_START.sub(lambda match: match[0].replace("\xa0", " "), text) if "\xa0" in text else text


def parse_json(text: str) -> Any:
    """JSON, also with comments, trailing commas and single quotes. Raises ValueError."""
    try:
        data = pyjson5.decode(text, maxdepth=MAX_DEPTH + 1)
    except pyjson5.Json5NestingTooDeep:
        raise ValueError(_TOO_DEEP) from None
    except pyjson5.Json5DecoderException as error:
        raise ValueError(_json_problem(error.message or "", text)) from None
    _refuse_repeated_keys(text)
    return data


def flatten(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested tables as dotted keys."""
    for key, value in table.items():
        if isinstance(value, Mapping) and (value or not prefix):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _json_problem(message: str, text: str) -> str:
    """The parser counts characters, and people count lines."""
    if not text.strip():
        return "it is empty"
    near = re.search(r"near (\d+)", message)
    place = max(int(near[1]) - 1, 0) if near else 0
    line, there = text.count("\n", 0, place) + 1, text[place : place + 20].partition("\n")[0]
    if _HALF_A_PAIR.search(text, max(place - 6, 0), place + 24):
        return f"line {line} is not valid Unicode: it has half of a surrogate pair"
    what = "something is left open" if message.startswith("Unclosed") else "something is missing or too much"
    return f"{what} at line {line}, near {there!r}{_backslash_hint(text[max(place - 20, 0) : place + 20])}"


def _refuse_repeated_keys(text: str) -> None:
    """The parser keeps the last value of a repeated key, and would drop the other in silence."""
    tables: list[dict[str, str | None]] = []
    for token in _JSON_TOKEN.finditer(text):
        if token[0] == "{":
            tables.append({})
        elif token[0] == "}":
            tables.pop()
        elif token[2]:
            key, value = token[1].strip("\"'"), token[3]
            if key in tables[-1] and (value is None or tables[-1][key] != value):
                raise ValueError(f"it sets {key[:60]} twice. Keep one")
            tables[-1][key] = value


def _parse_toml(text: str) -> Any:
    try:
        return _shallow(tomllib.loads(text, parse_float=_toml_number))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError as error:
        hint = '. Text needs quotes, as in dtype = "float16"' if "Invalid value" in str(error) else ""
        raise ValueError(f"{error}{hint or _backslash_hint(text)}") from None


def _toml_number(text: str) -> float | Bare:
    """TOML has no null, so `nan`, which no setting takes, stands for it."""
    return Bare("null") if text == "nan" else float(text)


def _backslash_hint(text: str) -> str:
    return ". If that is a Windows path, write it with / in place of \\" if "\\" in text else ""


def _parse_yaml(text: str) -> Any:
    """Built from the nodes, so that no tag runs code, no scalar is typed too early, and aliases are counted."""
    left = MAX_VALUES

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal left
        left -= 1 + (len(node.value) // 64 if isinstance(node, yaml.ScalarNode) else 0)
        if left < 0:
            raise ValueError(f"with its aliases written out, it is over the limit of {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if not node.tag.startswith("tag:yaml.org,2002:") or ":python/" in node.tag:
            raise ValueError(f"line {node.start_mark.line + 1} has the tag {node.tag[:60]}. Use plain values")
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":null"):
                return None
            return node.value if node.style else Bare(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        pairs = []
        for key, item in node.value:
            value = build(item, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(
                    f"line {key.start_mark.line + 1} has a key that is not text. Put it in quotes"
                )
            if not key.tag.endswith(":merge"):
                pairs.append((key.value, value))
                continue
            for table in value if isinstance(value, list) else [value]:
                if not isinstance(table, dict):
                    raise ValueError(f"line {key.start_mark.line + 1} merges something that is no table")
                merged = table | merged
        return merged | _table(pairs)

    try:
        documents = [build(node, 0) for node in yaml.compose_all(text, yaml.SafeLoader)]
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". Indent with spaces, not tabs" if "'\\t'" in str(error.problem) else _backslash_hint(text)
        raise ValueError(f"{error.problem}{place}{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ValueError("it holds several documents. Keep one")
    return documents[0] if documents else {}


def _table(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"it sets {key[:60]} twice. Keep one")
        table[key] = value
    return table


def _shallow(data: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            if isinstance(item, dict | list):
                _shallow(item, depth + 1)
    return data
