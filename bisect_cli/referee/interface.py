"""What every referee promises. By itself it is nobody: nothing is replayed, and drift decides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bisect_cli.judge.recorded import Line, Pair
from bisect_cli.judge.replayed import Replayer
from bisect_cli.judge.results import Letter
from bisect_cli.judge.towers import Measurement
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.sources import Source
from bisect_cli.referee.weights import TrueWeights, differing_names
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Fingerprint, Operation, Weight
from bisect_hooks.decoder.checkpoint import Checkpoint

Fingerprints = Mapping[Letter, Mapping[str, Fingerprint]]  # one stage's weights on each side


class Referee:
    name: str | None = None
    checkpoint: Checkpoint | None = None  # where the built-in decoder can read the true weights
    own_weights = False  # it reads them by itself, and so can tell which side has a wrong one
    optional = False  # if it fails, the comparison goes on without it

    def __init__(self, spec: Spec | None, owner: Source | None, why_not: str = "") -> None:
        """`owner` is the source whose weights are the standard. `why_not` says why nothing is replayed."""
        self.spec, self.owner, self.why_not = spec, owner, why_not

    @property
    def spec_with_heads(self) -> Spec | None:
        """None for an architecture of which only the number of layers and the width could be told."""
        return self.spec if self.spec and self.spec.head_dim else None

    def prepare(self, passes: Passes, traces: Traces) -> None:
        """Run whatever has to run before these traces are judged. Raises NoVerdict if this referee cannot."""

    def replayers(self, sides: Pair) -> dict[Letter, Replayer]:
        return {}

    def tower_measurements(self, side: Letter, line: Line) -> list[Measurement]:
        """The points of the side's towers that were replayed, in order of execution."""
        return []

    def true_weights(self, layer: int | None, stage: str, prints: Fingerprints, replays: bool) -> TrueWeights:
        values = self.weights(layer, differing_names(prints["a"], prints["b"]))
        return TrueWeights(layer, values, prints["a"], list(prints.values()))

    def weights(self, layer: int | None, names: Sequence[str]) -> Mapping[str, Weight]:
        return self.owner.weights(layer, names) if self.owner else {}

    def unadapted(self, layer: int | None, names: Sequence[str]) -> Mapping[str, Weight]:
        """The same without A's adapter, where the referee has added that itself."""
        return {}

    def operations(self, layer: int | None) -> Sequence[Operation]:
        """Its modules, with its names for their tensors and weights, for `match`."""
        return ()

    def module_of(self, layer: int | None, tensor: str) -> str | None:
        """The path in transformers of the module that makes a tensor, where the referee knows it."""
        return None

    def owner_of(self, layer: int | None, weight: str, path: str) -> str | None:
        """The same for the module that owns a weight. `path` is the name that `weights` gave it."""
        return self.module_of(layer, weight.removesuffix(".bias"))

    def is_foreign(self, side: Letter) -> bool:
        """Whether the side may lay a weight out in a way of its own, which its engine has not undone."""
        return False

    def release(self) -> None:
        """Give back the memory that the last stage took."""
