"""The report as JSON: writing it, reading a stranger's, and its schema."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bisect_cli.errors import CaseError
from bisect_cli.report.model import Report
from bisect_cli.report.text import clip, plain

# The map of 126 layers with 128 heads, over 512 columns, takes some 23,000 objects, 280,000 values and 9 MB.
MAX_BYTES = 64 << 20
MAX_CONTAINERS = 500_000
MAX_VALUES = 4_000_000
MAX_DEPTH = 64
MAX_DIGITS = 40

_WAY_OUT = "write it again with `bisect-cli run ... --json FILE`"


def to_json(report: Report) -> str:
    """Strict JSON in ASCII, so that it passes through any console and any parser."""
    return json.dumps(_strict(report.model_dump()), indent=2, allow_nan=False)


def _strict(value: Any) -> Any:
    """Settings are typed Any, so they may hold what JSON cannot: infinity, a path, a numpy number."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {_strict(str(key)): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if hasattr(value, "tolist"):
        return _strict(value.tolist())
    return str(value).encode("utf-8", "backslashreplace").decode()  # parsers disagree on lone surrogates


def read_report(path: Path | str) -> Report:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CaseError(f"Cannot read {plain(str(path))} ({error.strerror}); check its path.") from None
    return parse_report(data, str(path))


def parse_report(data: bytes, name: str) -> Report:
    """`name` is what an error calls the file."""
    try:
        return _parse(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        why = f"{clip('.'.join(map(str, first['loc'])), 80)}: {first['msg']}"
    except json.JSONDecodeError as error:
        why = f"it is cut short or is not JSON, at line {error.lineno}"
    except UnicodeError:
        why = "it is not text in UTF-8 or UTF-16"
    except RecursionError:
        why = f"it is nested over {MAX_DEPTH} deep"
    except ValueError as error:
        why = str(error)
    raise CaseError(plain(f"Cannot read {name} as a report ({why}); {_WAY_OUT}."))


def _parse(data: bytes) -> Report:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MB")
    # Counted before parsing, since a few bytes of JSON can become a large object.
    if data.count(b"{") + data.count(b"[") > MAX_CONTAINERS or data.count(b",") > MAX_VALUES:
        raise ValueError(f"it is over the limit of {MAX_CONTAINERS:,} objects or {MAX_VALUES:,} values")
    content = json.loads(data, parse_int=_integer)  # from bytes it detects a BOM, UTF-16 and UTF-32
    if not isinstance(content, dict) or "schema" not in content:
        raise ValueError('it has no "schema" field')
    if content["schema"] != 1:
        raise ValueError("its schema is not 1, so it may need a newer bisect-cli")
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        items = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise RecursionError
    return Report.model_validate(content)


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise ValueError(f"it has a number of over {MAX_DIGITS} digits")
    return int(digits)


def schema() -> str:
    """The text of docs/report.schema.json."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | Report.model_json_schema(mode="serialization"), indent=2) + "\n"


if __name__ == "__main__":
    print(schema(), end="")
