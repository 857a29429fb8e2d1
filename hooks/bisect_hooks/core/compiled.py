"""What a side under torch.compile is asked about its compiled code, and the file in which it answers."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from bisect_hooks.core.wire import from_json, to_json

_FILE = "compiled.json"


@dataclass(frozen=True)
class Compiling:
    """How one run is compiled.

    deployed: as the side has it. off: not at all. traced: as deployed, but each graph runs operator by operator.
    inspected: as deployed, but each graph also returns what its modules make, and that is checked.
    """

    how: str = "deployed"
    only: str | None = None  # compile this module alone, with the side's backend unless `how` is traced
    within: str | None = None  # inspect every operator of this module
    format: str = "float32"  # the narrowest that the side computes in


@dataclass(frozen=True)
class Operator:
    name: str
    file: str
    number: int
    code: str


@dataclass(frozen=True)
class Miscompiled:
    """A result of compiled code that its own inputs do not give."""

    request: int
    sequence: int
    step: int
    position: int | None
    layer: int | None
    tensor: str  # the first of our tensors that it reaches
    module: str
    maker: str  # the same, but for a table that layers share: then `module` is the first that uses it
    error: float | None  # None where it is not finite
    allowance: float
    rows: int
    operator: Operator | None  # where only one lies between the inputs and the result


@dataclass(frozen=True)
class Part:
    """A module that runs in compiled code."""

    path: str
    layer: int | None
    tensor: str  # that holds its output, or comes next


@dataclass(frozen=True)
class Compiled:
    graphs: int  # that the side has compiled so far
    parts: tuple[Part, ...] = ()  # of an inspected run, in order of execution
    wrong: tuple[Miscompiled, ...] = ()  # the same, in the first pass that has any

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(to_json(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Compiled:
        return from_json(cls, json.loads((folder / _FILE).read_bytes()))


def in_any_layer(path: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in path.split("."))
