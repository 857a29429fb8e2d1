"""All that a comparison with a server found, before it is put into words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bisect_cli.case.types import Case, Prompt
from bisect_cli.explain.served import Measure
from bisect_cli.judge.probes import Probe
from bisect_cli.judge.results import Finding
from bisect_cli.judge.served import Followed
from bisect_cli.recording.served import Model
from bisect_hooks.core.replies import Reply, ServerDescription
from bisect_hooks.core.types import Output, Tokens


@dataclass(frozen=True)
class Answered:
    """One side's own answer to one request."""

    ids: Tokens | None  # of the prompt
    reply: Reply | Output


@dataclass(frozen=True)
class ServedOutcome:
    """The server is `case.b` here, even if the user gave it as A."""

    case: Case
    swapped: bool
    prompts: Sequence[Prompt]
    steps: int
    server: ServerDescription
    trusted: Model | ServerDescription | None  # None: the server was compared only with itself
    answers: Sequence[tuple[Answered, Answered]]  # [request][side]
    followed: Sequence[Followed]
    measure: Measure
    probes: Sequence[Probe]
    findings: Sequence[Finding]
    tokens_compared: bool  # id by id, for every prompt that is text
