"""What an exported decoder and an exported encoder have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.types import Description, Note, Watch, Weight
from bisect_hooks.engines.exported.folders import Folders
from bisect_hooks.engines.exported.points import Point, Points, weight_keys
from bisect_hooks.engines.exported.reading import UNMEASURED, Reader
from bisect_hooks.engines.exported.runtime import Runtime, Session

_KEEP_BOTH_BYTES = 1 << 30  # a larger model is loaded once: as it is, or with the outputs that we add


class Exported(Engine):
    files_used = ("sentence_bert_config.json", "config_sentence_transformers.json")

    def __init__(self, runtime: Runtime, folders: Folders, points: Points) -> None:
        self.runtime, self.graph, self.folders = runtime, runtime.graph, folders
        self.points = points
        factors = self.graph.format_of_factors
        self.reader = Reader(points.flow, coarsest([runtime.describe().dtype, factors]))
        self._angles = factors if any(node.kind == "Cos" for node in self.graph.nodes) else "float32"
        self.unbatched = False  # some batch was run one sequence at a time
        self._sessions: dict[bool, Session] = {}  # by whether the run is blind

    def tokenizer(self) -> Tokenizer | None:
        return self.folders.tokenizer

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return {
            key: weight
            for name, unit in self.points.units.get(layer, {}).items()
            for key, weight in zip(weight_keys(name), unit.weights(self.runtime.input_format))
        }

    def describe(self) -> Description:
        own = self.runtime.describe()
        return replace(
            own,
            angles=self._angles,
            origins=self.points.origins,
            operations=tuple(self.points.operations),
            notes=(*own.notes, *self.folders.notes(), *self._notes()),
            narrowest=UNMEASURED if self.reader.is_coarse or self._hides_quantised else own.narrowest,
            disturbed=True,  # a tensor that is an output cannot be fused away
        )

    def session(self, watch: Watch) -> Session:
        if watch.blind not in self._sessions:
            if self.runtime.size > _KEEP_BOTH_BYTES:
                self._sessions.clear()
            self._sessions[watch.blind] = self.runtime.open(self._tensors(self.points.offered, watch))
        return self._sessions[watch.blind]

    def outputs_to_ask(self, own: Sequence[str], points: Sequence[Point], watch: Watch) -> list[str]:
        """`own` are among the graph's outputs and states. The rest are needed for the points."""
        return list(dict.fromkeys([*own, *self._tensors(points, watch)]))

    def wanted(self, watch: Watch) -> list[Point]:
        if watch.blind:
            return []
        return [point for point in self.points.offered if watch.wants(point.layer, point.name)]

    @property
    def pad(self) -> int:
        pad = self.folders.config.get("pad_token_id")
        return pad if isinstance(pad, int) and pad >= 0 else 0

    @property
    def head_dim(self) -> int | None:
        spec = self.folders.spec
        return spec.head_dim if spec else None

    @property
    def _hides_quantised(self) -> bool:
        """Its layers were not made out, so no weight tells the judge how coarse it is."""
        return not self.points.units and any(constant.steps for constant in self.graph.constants.values())

    def _tensors(self, points: Sequence[Point], watch: Watch) -> list[str]:
        """Those of the graph from which these points are read."""
        if watch.blind:
            return []
        return list(dict.fromkeys([*self.reader.needed(points), *self.points.consulted]))

    def _notes(self) -> Iterator[Note]:
        if self.reader.is_coarse:
            yield Note(
                "activations",
                "The graph rounds its activations to fixed grids. Its tensors were held only to what 4 bits allow, "
                "and its biases were not compared, so a small fault would pass.",
            )
        if self._hides_quantised:
            yield Note(
                "weights",
                "The graph is quantised, and its layers were not made out. Its tensors were held only to what "
                "4 bits allow, so a small fault would pass.",
            )
        if self.unbatched:
            yield Note(
                "batch", "The graph cannot take this batch with padding, so its sequences ran one by one."
            )
