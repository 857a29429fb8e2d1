"""A checkpoint that can be cut without reading it: its config, and views of its tensors."""

from __future__ import annotations

import json
import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from bisect_hooks.core.files import read_json
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.decoder.checkpoint import required_weight_files

Table = Mapping[str, Any]  # a config, or a table inside one

CONFIG, GENERATION, WEIGHTS = "config.json", "generation_config.json", "model.safetensors"
# Small files that engines read beside the config. A tokenizer is not among them: the prompts become ids.
_COMPANIONS = ("hf_quant_config.json", "modules.json", "sentence_bert_config.json", "[0-9]_*/config.json")
_NOT_IN_NUMPY = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@dataclass(frozen=True)
class Tensor:
    source: np.ndarray
    kept: Mapping[int, np.ndarray] = field(default_factory=dict)  # by axis: the indices that are left

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = enumerate(self.source.shape)
        return tuple(len(self.kept[axis]) if axis in self.kept else size for axis, size in sizes)

    def take(self, axis: int, indices: Sequence[int]) -> Tensor:
        so_far = self.kept.get(axis, np.arange(self.source.shape[axis]))
        return replace(self, kept={**self.kept, axis: so_far[list(indices)]})

    def values(self) -> np.ndarray:
        values = self.source
        for axis, indices in self.kept.items():
            values = values.take(indices, axis)
        return values


@dataclass(frozen=True)
class Checkpoint:
    config: Table
    tensors: Mapping[str, Tensor]
    generation: Table | None = None
    companions: Mapping[str, Path] = field(default_factory=dict)  # by name: files that are copied as they are

    @property
    def size(self) -> int:
        """Of the weights, in bytes."""
        return sum(math.prod(tensor.shape) * tensor.source.itemsize for tensor in self.tensors.values())

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / CONFIG).write_text(json.dumps(self.config, indent=2), encoding="utf-8")
        if self.generation is not None:
            (folder / GENERATION).write_text(json.dumps(self.generation, indent=2), encoding="utf-8")
        for name, source in self.companions.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)
        arrays = {name: tensor.values() for name, tensor in self.tensors.items()}
        save_file(arrays, folder / WEIGHTS, {"format": "pt"})
        shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # the library lets only its owner read it


def read_checkpoint(folder: Path) -> Checkpoint:
    """Raises Refusal."""
    config = read_json(folder / CONFIG)
    config.pop("_name_or_path", None)  # a path on its owner's machine
    tensors = {}
    for file in map(TensorFile, required_weight_files(folder)):
        for name in file.shapes:
            dtype = _NOT_IN_NUMPY.get(file.code(name))
            tensors[name] = Tensor(file.viewed_as(name, dtype) if dtype else file[name])
    patterns = (*_COMPANIONS, "*.py") if "auto_map" in config else _COMPANIONS
    companions = {
        path.relative_to(folder).as_posix(): path for each in patterns for path in folder.glob(each)
    }
    generation = read_json(folder / GENERATION) if (folder / GENERATION).is_file() else None
    return Checkpoint(config, tensors, generation, companions)


def tables(config: Table) -> Iterator[Table]:
    """The config and every table inside it."""
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from tables(value)


def edited(config: Table, edit: Callable[[Table], Table]) -> dict[str, Any]:
    """With what `edit` returns for each of its tables laid over that table."""
    inner = {key: edited(value, edit) if isinstance(value, dict) else value for key, value in config.items()}
    return {**inner, **edit(inner)}


def numbers(table: Table, pattern: str) -> dict[str, int]:
    """The positive whole numbers whose keys match."""
    return {
        key: value
        for key, value in table.items()
        if type(value) is int and value > 0 and re.search(pattern, key)
    }


def place_in_stack(name: str) -> tuple[str, int, str] | None:
    """`model.layers.3.mlp.weight` is `model.layers`, 3 and `mlp.weight`."""
    match = re.fullmatch(r"(.+?)\.([0-9]{1,4})\.(.+)", name)
    return (match[1], int(match[2]), match[3]) if match else None
