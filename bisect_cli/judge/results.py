"""What the judge finds. These types are part of the JSON report, so their fields only grow."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict

# Strict JSON has no NaN or infinity: they become null.
Number = Annotated[float | None, AfterValidator(lambda x: x if x is not None and math.isfinite(x) else None)]
Verdict = Literal["agree", "diverge", "inconclusive"]
Stage = Literal["tokens", "inputs", "weights", "prefill", "decode", "sampling"]
Method = Literal["replay", "drift", "fixed", "exact"]
Letter = Literal["a", "b"]
SIDES: tuple[Letter, Letter] = ("a", "b")
Blame = Literal["a", "b", "both"]

MOST_TILES, MOST_PATCHES = 4, 6400  # in a picture of a fault, and in each of its tiles

_T = TypeVar("_T")
_ADDED = object()
# A field that older reports of the same schema number lack. It is always written, but never required.
Added = Annotated[_T, _ADDED]


def _without_added(schema: dict[str, Any], model: type[BaseModel]) -> None:
    for name, field in model.model_fields.items():
        if _ADDED in field.metadata and name in schema.get("required", ()):
            schema["required"].remove(name)


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        validate_by_name=True,
        serialize_by_alias=True,
        json_schema_serialization_defaults_required=True,
        json_schema_extra=_without_added,
        use_attribute_docstrings=True,
    )


class Note(Model):
    kind: str
    message: str
    rerun_with: str | None = None
    """Options that would check it, added to the same command."""


class Names(Model):
    a: str | None = None
    b: str | None = None


class Value(Model):
    channel: int
    expected: Number
    actual: Number


class Detail(Model):
    """One row of a tensor: what the referee (or A) expected, beside what the blamed side has."""

    position: int | None = None
    heads: list[Number] = []
    """The error of each head, for a tensor that has heads."""
    values: list[Value] = []
    """The channels that differ most."""


class Attended(Model):
    """The positions that one row attended to, as ranges of first and last."""

    position: int
    expected: list[tuple[int, int]]
    actual: list[tuple[int, int]]
    padding: int = 0
    """Slots attended to that hold no token."""


class Cause(Model):
    kind: str
    evidence: str
    advice: str | None = None
    """What to try next."""
    attended: Attended | None = None


class SourceLine(Model):
    file: str
    number: int
    code: str


class Excerpt(Model):
    """Some lines of one side's source."""

    file: str
    first: int
    """The number of the first line."""
    lines: list[str]


class CulpritLine(SourceLine):
    """Where the wrong value first enters, in the wrong side's source (B's if no side is named)."""

    candidates: list[SourceLine] = []
    """Other lines that are likely too."""
    releases: dict[str, Excerpt] = {}
    """By side, where the sides are two releases of one package: each one's version of the lines round it."""


class Tile(Model):
    number: int
    picture: str
    """What the model was given, as a small JPEG in base64."""
    ratios: list[Number]
    """[patch], row by row: error over allowance. Null where it was not compared."""


class Patches(Model):
    """A tensor of a vision tower, laid on the image."""

    rows: int
    columns: int
    extra: int = 0
    """How many of each tile's first rows were taken to be no patch, as a class token is."""
    of_tiles: int = 1
    tiles: list[Tile] = []
    """Those with the most patches over their allowance."""


class Finding(Model):
    stage: Stage
    request: int = 0
    step: int = 0
    layer: int | None = None
    tensor: str
    position: int | None = None
    side: Blame | None = None
    error: Number = None
    """Null where a value is not finite, or where no distance applies."""
    threshold: Number = None
    method: Method
    module: Added[str | None] = None
    """The innermost module whose own code or state is at fault, by its path in transformers."""
    tower: Added[str | None] = None
    """In an encoder or another tower: the path of its stack of layers, or "" outside one. Null in the decoder.

    `position` then counts that tower's rows: its tokens, patches or frames.
    """
    line: Added[CulpritLine | None] = None
    names: Names = Names()
    sources: Names = Names()
    """Each engine's file and line."""
    token: str | None = None
    causes: list[Cause] = []
    layers: list[int] = []
    """Every layer in which this tensor fails."""
    group: str | None = None
    """Those layers in words, such as "all sliding-window layers"."""
    rows: int = 0
    """How many rows of the first layer are over their allowance."""
    worst_position: int | None = None
    worst_error: Number = None
    shape: str | None = None
    """How the error lies over heads, channels and positions."""
    detail: Detail | None = None
    patches: Added[Patches | None] = None
    """Only for a request's first finding in a vision tower."""
    rank: int | None = None
    """The process that is wrong, for a side that runs as several."""


class Trial(Model):
    """What the output becomes when the culprit is carried into a healthy model, or healed."""

    kind: Literal["carry", "heal"]
    confirmed: bool
    message: str
    kl: Number = None


class Cost(Model):
    """What quantising one tensor costs: the relative error that it adds to its operation's output."""

    layer: int | None
    tensor: str
    format: str
    error: Number
    kl: Added[Number] = None
    """An estimate of the KL that this error alone causes, in the first request. Null where none was made."""


class Widening(Model):
    """A trial in which one module of a half-precision side ran in float32."""

    side: Letter
    module: str
    """Its path, with `*` for every layer, as `keep_float32` takes it."""
    request: int
    kl_before: Number
    kl: Number
    """What remains, in that request."""


class Headroom(Model):
    """How near an operation of a float16 side comes to overflow."""

    side: Literal["a", "b"]
    layer: int | None
    tensor: str
    what: Literal["value", "square", "scores"]
    """Its output; the square of a norm's input; or q·k inside a fused attention kernel.

    The last two overflow only in a kernel that keeps them in float16.
    """
    peak: Number
    headroom: Number
    """65,504 over the peak."""


class Difference(Model):
    """A setting, a part of the architecture as loaded, a version or a generation setting in which the sides differ."""

    kind: Literal["setting", "config", "version", "generation"]
    key: str
    a: Any = None
    b: Any = None


class Parting(Model):
    """Where the two outputs first differ."""

    step: int
    margin: Number = None
    """How far A's logit for its own token is above that for B's."""
    near_tie: bool = False


class TensorSummary(Model):
    """A tensor's worst row."""

    tensor: str
    step: int
    error: Number
    threshold: Number
    detail: Detail
