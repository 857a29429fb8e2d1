"""What the user asked for, unchecked: the one form that the command line and the Python API share."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bisect_cli.case.entries import Given
from bisect_cli.case.sides import SideArgument
from bisect_cli.case.trust import Trust


@dataclass(frozen=True)
class Arguments:
    a: SideArgument | None = None
    b: SideArgument | None = None
    shared: Given = ()
    only_a: Given = ()
    only_b: Given = ()
    requests: Sequence[Any] = ()  # each as `Reader.prompts` takes it
    prompts_files: Sequence[str | os.PathLike[str]] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # None: not given
    trust: Trust = False
    field: str | None = None  # the field of each request that holds its prompt
    media: Sequence[tuple[str, Any]] = ()  # the kind and the file of each --image and --audio
