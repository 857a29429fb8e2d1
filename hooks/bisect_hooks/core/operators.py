"""What a torch side tells of its single operators: what is asked, and the files that lie beside the trace."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bisect_hooks.core.compiled import Compiling
from bisect_hooks.core.tensorfile import TensorFile, write_tensors
from bisect_hooks.core.wire import from_json, to_json

SKETCH = 61  # sums that stand for a result. A prime, so that no channel's values all fall into one.
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution")
SCORES = "q·k"  # the product inside a fused attention kernel
WEIGHED = "weighed.json"  # by label: the KL that a tensor's error causes
MOST_WEIGHED_TOKENS = 256  # a backward pass keeps every layer's activations
_LOG, _PEAKS = "operators.safetensors", "peaks.json"


@dataclass(frozen=True)
class Scope:
    """Log the operators of one layer and of the code round the layers, in some steps of one request."""

    request: int
    steps: tuple[int, ...]
    layer: int | None
    tensor: str
    module: str  # whose inputs and outputs are marked
    chunk: int | None = None  # prefill in passes of this many tokens


@dataclass(frozen=True)
class Weighing:
    """Estimate what the errors of some tensors cost in KL, over a sequence's last `steps` tokens."""

    errors: str  # a file: by label, [row, channel]. Its metadata has each one's positions
    tokens: tuple[int, ...]
    steps: int


@dataclass(frozen=True)
class Probe:
    """What a run does beyond the usual, for this once."""

    log: Scope | None = None
    peaks: bool = False  # note each operator's largest float16 result
    keep_float32: tuple[str, ...] = ()  # as the setting of that name
    compiling: Compiling | None = None
    weigh: Weighing | None = None


@dataclass(frozen=True)
class Frame:
    file: str
    number: int
    code: str


@dataclass(frozen=True)
class Result:
    """One tensor, as an operator left it."""

    operator: str  # empty if it was made out of sight: a buffer, an older cache, the layer's input
    inputs: tuple[int, ...]  # earlier results, by their place in the log
    # Its line, and where that is in a helper's file, the line that called the helper.
    frames: tuple[Frame, ...]
    step: int
    shape: tuple[int, ...]  # without axes of size 1
    format: str  # "mask" for booleans, and for floats that only hide positions
    norm: float
    peak: float
    lost: int  # values that are NaN or overflowed


@dataclass(frozen=True)
class Contents:
    results: tuple[Result, ...]
    given: tuple[int, ...]  # the module's input, in each of its calls
    outputs: tuple[int, ...]
    package: str  # the folder of transformers


@dataclass(frozen=True)
class Log:
    contents: Contents
    sketches: np.ndarray  # [result, values in their order or sorted, SKETCH]

    def write(self, folder: Path) -> None:
        metadata = {"contents": json.dumps(to_json(self.contents))}
        write_tensors(folder / _LOG, {"sketches": self.sketches}, metadata)

    @classmethod
    def read(cls, folder: Path) -> Log:
        file = TensorFile(folder / _LOG)
        return cls(from_json(Contents, json.loads(file.metadata["contents"])), np.array(file["sketches"]))


@dataclass(frozen=True)
class Peak:
    """The largest result of one kind of operator in one module, before it was rounded to float16."""

    layer: int | None
    module: str  # its path
    name: str  # its path within the layer
    operator: str
    value: float
    first: bool  # no result overflowed before this one did


@dataclass(frozen=True)
class Peaks:
    peaks: tuple[Peak, ...]

    def write(self, folder: Path) -> None:
        (folder / _PEAKS).write_text(json.dumps(to_json(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Peaks:
        return from_json(cls, json.loads((folder / _PEAKS).read_bytes()))
