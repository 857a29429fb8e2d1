"""Seeded ways to damage a file. Most keep it well-formed, so that the damage gets past the parser."""

from __future__ import annotations

import json
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from bisect_hooks.core.tensorfile import TensorFile, write_tensors

_NUMBERS = [0, -1, 1, 2, 3, 127, 128, 4095, 1 << 24, (1 << 31) - 1, 1 << 31, 1 << 62, -(1 << 62)]
_FLOATS = [0.0, -1.0, 0.5, 1e-320, 1e38, 1e308, -1e308, float("inf"), float("nan")]
_TEXTS = [
    *("", " ", "\x1b[2J", "\ud800", "\0", "~\0", "[/bold]", "{", "x" * 5000, "9" * 5000, "/dev/null"),
    *("int1/1", "int99/999999999", "float16", "yarn", "dynamic", "longrope", "layers.99999999.q", "..", "."),
]
_KEYS = [
    "config.hidden_size.x",
    "config.rope_scaling",
    "layers." + "9" * 5000 + ".q",
    "layers.4095.q",
    "names",
]
_DEEP = "[" * 900 + "]" * 900
_NOISE = [
    b"\0",
    b"\xff",
    b"\r",
    b"\n",
    b"\t",
    b'"',
    b"[",
    b"{",
    b"\\",
    b"-",
    b"9" * 30,
    b"&a ",
    b"*a",
    b"\x1b",
]


def damage_bytes(data: bytes, random: Random) -> bytes:
    for _ in range(random.randint(1, 3)):
        at = random.randrange(random.choice([len(data), min(len(data), 200)]) + 1)
        rest = random.choice([at, at + 1, at + 1, at + 8, len(data), max(at - 8, 0)])
        data = data[:at] + random.choice([b"", random.randbytes(1), *_NOISE]) + data[rest:]
    return data


def damage_json(text: bytes, random: Random) -> bytes:
    data = json.loads(text)
    for _ in range(random.choice([1, 1, 2])):
        data = _descend(data, random)
    return json.dumps(data).replace('"DEEP"', _DEEP).encode()


def _descend(value: Any, random: Random) -> Any:
    if not value or not isinstance(value, dict | list) or random.random() < 0.1:
        return _other(value, random)
    keys = list(value) if isinstance(value, dict) else list(range(len(value)))
    # A branch with more kinds of things in it is taken more often.
    [key] = random.choices(keys, [_variety(value[key]) for key in keys])
    value[key] = _descend(value[key], random)
    return value


def _variety(value: Any) -> int:
    if isinstance(value, list):
        return 1 + (_variety(value[0]) if value else 0)
    return 1 + min(sum(map(_variety, value.values())), 40) if isinstance(value, dict) else 1


def _other(value: Any, random: Random) -> Any:
    anything = random.choice([None, True, [], {}, [[]], [{}], "DEEP", *_NUMBERS, *_FLOATS, *_TEXTS])
    if random.random() < 0.15 or value is None:
        return anything
    if isinstance(value, dict):
        sample = random.choice([anything, *value.values()])
        return random.choice([dict(list(value.items())[1:]), value | {random.choice(_KEYS + _TEXTS): sample}])
    if isinstance(value, list):
        return random.choice([[], value[1:], value * 2, value[::-1], [*value, anything]])
    if isinstance(value, bool):
        return not value
    return random.choice({int: _NUMBERS, float: _FLOATS, str: _TEXTS}[type(value)])


def damage_arrays(source: Path, target: Path, random: Random) -> None:
    """Changes one tensor of a trace's part, at one step or at all of them."""
    file = TensorFile(source)
    arrays, metadata = {key: file[key] for key in file.shapes}, dict(file.metadata)
    keys = [key for key in arrays if "/values/" in key or "/sketch/" in key]
    tensor = random.choice(keys).rpartition("/")[2]
    named = [key for key in keys if key.endswith(f"/{tensor}")]
    kind, number = random.randrange(9), random.choice(_NUMBERS)
    width, value = random.choice([1, 3, 16, 63, 200]), random.choice([0, 1e-44, 3e38, np.inf, np.nan])
    name = random.choice(["out", "logits", "embed", "k_cache", "router", "q_norm", "in", "\x1b[2J", ""])
    for key in random.choice([named, [random.choice(named)]]):
        parts, values = key.split("/"), arrays[key]
        positions = "/".join([*parts[:5], "positions", tensor])
        if kind == 0:
            arrays[key] = np.ones((len(values), width), np.float32)
        elif kind == 1:
            arrays[key] = np.full(values.shape, value, np.float32)
        elif kind == 2:
            arrays[key] = np.zeros((0, random.choice([values.shape[1], 1 << 24])), np.float32)
            arrays[positions] = np.zeros(0, np.int32)
        elif kind == 3:
            arrays[positions] = np.array([random.randrange(7) for _ in values], np.int32)
        elif kind == 4:
            shard = {"rank": number, "start": 0, "width": values.shape[1] * random.choice([1, 2, 4096])}
            metadata[key] = json.dumps(random.choice([{"shard": shard}, {"format": random.choice(_TEXTS)}]))
        elif kind == 5:
            arrays["/".join([*parts[:5], "held", tensor])] = np.array(
                [[random.randrange(4), number]], np.int64
            )
        elif kind == 6:
            del arrays[key]
        else:
            moved = [*parts[:3], random.choice(["-", "0", "4095"]) if kind == 7 else parts[3], parts[4]]
            for role, old in ((parts[5], key), ("positions", positions)):
                arrays["/".join([*moved, role, tensor if kind == 7 else name])] = arrays.pop(old)
    write_tensors(target, arrays, metadata)
