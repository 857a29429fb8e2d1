"""What a server answers, in our words. It shows no tensors: at most its likeliest tokens at each step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from bisect_hooks.core.types import Note

Token = int | str  # an id, or the token's text where a server gives no ids


@dataclass(frozen=True)
class Choice:
    """One step."""

    token: Token | None  # None: the server's text for it is no token of the model
    top: dict[Token, float]  # log-probabilities of the likeliest tokens, and of the chosen one
    piece: str = ""
    rest: float | None = None  # no token outside `top` has a higher log-probability; None if that is unknown
    seen: bool = True  # False: the server did not say what it chose, and its likeliest token stands in
    stops: bool | None = None  # whether the token ended the text; None if that is unknown


@dataclass(frozen=True)
class Reply:
    choices: tuple[Choice, ...]  # [step]; none from a server that gives only text
    text: str = ""
    prompt_length: int | None = None  # as the server counted it
    cached: int | None = None  # tokens of the prompt that came from its cache
    prompt_choices: tuple[Choice, ...] = ()  # for the prompt's last tokens, each given those before it

    @property
    def tokens(self) -> tuple[Token | None, ...]:
        return tuple(choice.token for choice in self.choices)


@dataclass(frozen=True)
class Step:
    """A `Choice` as a runtime's worker sends it."""

    token: int | None  # None: the text does not tell, and the answer is not followed further
    seen: bool = True  # False: this token or one before it is only the likeliest reading of the text
    stops: bool | None = False
    logprob: tuple[float | None, ...] = ()  # its own, or none


@dataclass(frozen=True)
class Answer:
    steps: tuple[Step, ...]
    text: str
    notes: tuple[Note, ...] = ()
    odd_steps: tuple[int, ...] = ()  # for each repetition that gave another answer, the step at which it did


@dataclass(frozen=True)
class Rounding:
    """How a weight format rounds a model. Each field but the name is a format of `formats`."""

    name: str
    weights: str
    activations: str
    inputs: str | None = None  # what matrix products round their input to
    head: str | None = None  # of the output layer, if it is kept finer than the other weights


@dataclass(frozen=True)
class ServerDescription:
    """What a server says of itself, and what it can be asked."""

    kind: str  # llama-server, vLLM, ...
    versions: dict[str, str] = field(default_factory=dict)
    model: str | None = None
    rounding: Rounding | None = None
    takes_ids: bool = False
    controls_cache: bool = False  # a request can go round the prefix cache
    inside: dict[str, Any] = field(default_factory=dict)  # settings of the engine that can watch its layers
    notes: tuple[Note, ...] = ()
    noun: str = "the server"  # what a sentence calls it
