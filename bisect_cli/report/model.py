"""The report: the one result that every view draws. Its JSON is the published contract, so fields only grow."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from bisect_cli.judge.results import (
    Added,
    Cause,
    Cost,
    Difference,
    Finding,
    Headroom,
    Model,
    Names,
    Note,
    Number,
    Parting,
    TensorSummary,
    Trial,
    Verdict,
    Widening,
)
from bisect_cli.version import __version__


class Error(Model):
    message: str
    log: str | None = None
    """The end of the log of the side that failed."""


class Impact(Model):
    kl: Number = None
    """KL(A || B) in nats, the mean over steps."""
    top1_agreement: Number = None
    max_kl: Number = None
    """The limit that `kl` was held to."""
    cosine: Added[Number] = None
    """Between the sides' embeddings, where it is least. Only for a model with no decoder."""
    same_order: Added[bool | None] = None
    """Whether the sides rank the requests alike: by score, or by the likeness of each embedding to the first."""
    costs: list[Cost] = []
    costliest: Added[Widening | None] = None
    """Of a divergence with no faulty operation: the module whose rounding costs most."""


class Coverage(Model):
    depth: Added[Literal["layers", "logprobs", "tokens"] | None] = None
    """How deep the sides were compared. Null where nothing was, and in reports of the first release."""
    referee: str | None = None
    tensors: list[str] = []
    """Names of the tensors that were compared, in at least one layer."""
    layers: int = 0
    towers: Added[dict[str, int]] = {}
    """The stacks of encoders and other towers that were compared, each with its number of layers."""
    compared: int = 0
    """Tensors compared, counting each layer's."""
    weights: int = 0
    cache: bool = False
    rows: list[tuple[int, int]] | None = None
    """Prompt positions checked in full, as ranges of first and last. Null: all of them."""
    requests: Added[int | None] = None
    """How many requests had their layers checked. Null: all of them. The others' logits were compared."""
    conventions: Added[list[str]] = []
    """Tensors and weights that a side lays out in a way of its own, which was shown to change nothing."""
    replies: Added[list[str]] = []
    """For a server: what its replies were compared with, and how often, in phrases."""
    unpaired: dict[str, list[str]] = {}
    """For each side, its tensors with no partner."""
    likely_pairs: list[Names] = []
    """A layer's tensors that only one side has, each beside the other side's likeliest."""
    names: dict[str, dict[str, str]] = {}
    """For each side, a value of the setting `names` that would make those pairs."""


class SideReport(Model):
    settings: dict[str, Any] = {}
    versions: dict[str, str] = {}
    loaded: dict[str, Any] = {}
    """What the engine chose where the settings are silent."""
    device: str | None = None
    trace: str | None = None


class Sides(Model):
    a: SideReport = SideReport()
    b: SideReport = SideReport()


class Generation(Model):
    """A side's own greedy output."""

    text: str | None = None
    tokens: list[int] = []
    logprobs: list[Number] = []
    pieces: list[str] = []
    token_ids: list[int] = []
    """The prompt, as this side tokenized it."""
    prompt_pieces: list[str] = []


class Step(Model):
    """One step with the same tokens on both sides."""

    token: int
    piece: str | None = None
    a: Number = None
    """A's log-probability of the token."""
    b: Number = None
    kl: Number = None


class RequestReport(Model):
    token_ids: list[int] = []
    files: Added[list[str]] = []
    """The names of its images and sounds."""
    a: Generation = Generation()
    b: Generation = Generation()
    steps: list[Step] = []
    parting: Parting | None = None
    batch: str | None = None
    series: str | None = None


class Failures(Model):
    """Of several requests, those that fail."""

    requests: list[int]
    judged: int
    """How many requests the fault was looked for in."""
    in_common: list[str] = []
    """What all that fail have, and none that passes: each a phrase that follows "Only those that fail"."""


class LayerMap(Model):
    layer: int | None
    """Null: the tensors outside the layers."""
    worst: Number
    """The largest error over allowance. Over 1 is a fault; values are capped at 1e6."""
    ratios: list[Number]
    """[column]: the same for each column of the map; null where nothing was compared."""
    cache: list[Number] = []
    """[column]: the same for the KV cache alone."""
    drift: Number = None
    """The accumulated error of the layer's output between the sides, on the median row."""
    tensors: list[TensorSummary] = []


class ErrorMap(Model):
    """Error over allowance, layers against positions, for the request of the first finding (else the first)."""

    request: int
    prompt_length: int
    positions: list[int]
    """[column]: a column covers the positions from its own up to the next one's."""
    layers: list[LayerMap]


class Plan(Model):
    """What a run would do and need, from --dry-run."""

    passes: int = 0
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    concurrent: bool = False
    """Whether both sides would run at the same time."""
    sentences: list[str] = []


class Boundary(Model):
    """The last value that works, beside the first that does not."""

    good: Any = None
    bad: Any = None


class SearchTrial(Model):
    changed: dict[str, Any] = {}
    """The settings or releases that this trial changed, with their values."""
    result: Literal["same fault", "other fault", "agree", "skipped"]
    message: str = ""


class Search(Model):
    fault: Finding | None = None
    """The finding that the search followed. It is the report's `first`, unless another fault comes before it."""
    settings: dict[str, Boundary] = {}
    versions: dict[str, Boundary] = {}
    keep_float32: list[str] = []
    """The fewest operations found that must stay in float32, as the setting of that name takes them."""
    kl_in_float32: Added[Number] = None
    """The KL that remains with them."""
    runs: int = 0
    summary: list[str] = []
    """What brings the fault on, in sentences."""
    trials: list[SearchTrial] = []
    notes: list[Note] = []


class Shrink(Model):
    fault: Finding | None = None
    """The first finding of the case as it was given. The report's own is that of the shrunk case."""
    folder: str | None = None
    """Null if nothing was written."""
    layers: int | None = None
    bytes: int | None = None
    """The size of its weights."""
    random_weights: bool = False
    """True only if the folder holds none of the real weights."""
    runs: int = 0
    summary: list[str] = []
    trials: list[SearchTrial] = []
    notes: list[Note] = []


class Report(Model):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    tool_version: str = __version__
    verdict: Verdict
    summary: str = ""
    """The verdict in one sentence."""
    error: Error | None = None
    output: Added[str] = "text"
    """What the model gives: text, or with no decoder an embedding, a label, a score, labels or features."""
    first: Finding | None = None
    causes: list[Cause] = []
    findings: list[Finding] = []
    failures: Added[Failures | None] = None
    shared_fault: Added[Finding | None] = None
    """The first error that both sides make alike, compared with the referee. It does not change the verdict."""
    confirmation: list[Trial] = []
    impact: Impact = Impact()
    coverage: Coverage = Coverage()
    not_checked: list[Note] = []
    warnings: list[Note] = []
    headroom: list[Headroom] = []
    differences: list[Difference] = []
    sides: Sides = Sides()
    requests: list[RequestReport] = []
    map: ErrorMap | None = None
    command: str | None = None
    """The one command that reproduces this report."""
    hardware: str | None = None
    plan: Plan | None = None
    search: Search | None = None
    shrink: Added[Shrink | None] = None
    rerun: Literal["same", "another", "gone"] | None = None
    """For a bundle that was run again: whether its fault came back."""

    @property
    def exit_status(self) -> int:
        return {"agree": 0, "diverge": 1, "inconclusive": 125}[self.verdict]
