"""Runs an exported encoder: one call, then the pooling that the model's files ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bisect_hooks.core.engine import Composite, Written, composite_of, is_composite
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.towers import HIDDEN, OUTPUT, offer_input, offer_rows, tower_site
from bisect_hooks.core.types import Description, Origin, Request, Tokens, Watch
from bisect_hooks.engines.exported import inputs
from bisect_hooks.engines.exported.engine import Exported
from bisect_hooks.engines.exported.folders import Folders
from bisect_hooks.engines.exported.graph import Flow
from bisect_hooks.engines.exported.points import Point, encoder_points
from bisect_hooks.engines.exported.runtime import Arrays, Runtime
from bisect_hooks.engines.exported.units import LINEAR, TABLE, Unit
from bisect_hooks.modules.readout import offer_output, read_steps
from bisect_hooks.text.vocabularies import JsonVocabulary

_POOLED = "sentence_embedding"  # the output of a graph that has the pooling inside it
_SPANS = ("start_logits", "end_logits")


class Encoder(Exported):
    takes = ("pair",)

    def __init__(
        self, runtime: Runtime, folders: Folders, flow: Flow, units: Sequence[Unit], output: str
    ) -> None:
        fused = {unit: list(unit.parts([unit.weight.shape[0] // 3] * 3)) for unit in units if _is_qkv(unit)}
        super().__init__(runtime, folders, encoder_points(flow, units, fused))
        names = self.graph.outputs
        self._outputs = _SPANS if set(_SPANS) <= set(names) else (_POOLED if _POOLED in names else output,)
        pooling = folders.holding("modules.json")
        self._steps = read_steps(pooling) if pooling else ()
        self._gives = "embedding" if self._steps else "features"
        self._vocab = next(
            (u.weight.shape[0] for u in units if u.kind == TABLE and _reads_ids(flow, u)), None
        )
        made_by = Origin(flow.maker[self._outputs[0]].name)
        self.points.origins |= {HIDDEN: made_by, OUTPUT: made_by}

    def describe(self) -> Description:
        labels = self.folders.config.get("id2label")
        ordered = [labels.get(str(n), n) for n in range(len(labels))] if isinstance(labels, dict) else []
        return replace(super().describe(), towers=("",), gives=self._gives, labels=tuple(map(str, ordered)))

    def encode(self, prompt: Written) -> Tokens:
        if is_composite(prompt) and not prompt["media"]:
            return tuple(self._pair(prompt)[0])
        return super().encode(prompt)

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        return [
            [tokens for group in self._groups(request) for tokens in self._run(request, group, watch, tap)]
            for request in requests
        ]

    def _groups(self, request: Request) -> list[Sequence[int]]:
        count = len(request.sequences)
        size = inputs.fixed_size(self.graph, 0) or count
        if "attention_mask" not in self.graph.inputs and len(set(map(len, request.sequences))) > 1:
            size = 1
        self.unbatched |= size == 1 < count
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def _run(self, request: Request, group: Sequence[int], watch: Watch, tap: Tap) -> list[Tokens]:
        texts, points, session = (
            [request.sequences[n] for n in group],
            self.wanted(watch),
            self.session(watch),
        )
        if self._vocab and (outside := [token for text in texts for token in text if token >= self._vocab]):
            raise Refusal(
                f"Token id {outside[0]} is outside the vocabulary. Use ids from 0 to {self._vocab - 1}."
            )
        ids, mask = inputs.padded(self.graph, texts, self.pad, on_left=False)
        types = np.zeros_like(ids)
        for row, sequence in enumerate(group):
            if (own := self._token_types(request, sequence)) is not None:
                types[row, : len(own)] = own
                offer_input(tap, request.index, sequence, "token_type_ids", own[None])
        given = inputs.token_inputs(self.graph, ids, mask, types) | inputs.empty_cache(
            self.graph, len(ids), self.head_dim
        )
        session.reset()
        arrays = session.call(given, list(dict.fromkeys([*self._outputs, *self.tensors(points, watch)])))
        self._offer_tensors(request, group, points, arrays, ids.shape, tap)

        output = (
            np.stack([arrays[name] for name in _SPANS], -1)
            if self._outputs == _SPANS
            else arrays[self._outputs[0]]
        )
        output = output.reshape(len(ids), -1) if output.ndim < 3 else output
        self._learn_kind(output)
        chosen = []
        for row, sequence in enumerate(group):
            rows = output[row, : len(texts[row])] if output.ndim > 2 else output[row : row + 1]
            chosen.append(self._offer_output(request, sequence, rows, output.ndim > 2, tap))
        return chosen

    def _learn_kind(self, output: np.ndarray) -> None:
        if self._outputs == _SPANS or self._outputs == ("logits",):
            self._gives = "labels" if output.ndim > 2 else "label" if output.shape[-1] > 1 else "score"
        elif output.ndim == 2:
            self._gives = "embedding"

    def _offer_output(
        self, request: Request, sequence: int, rows: np.ndarray, by_token: bool, tap: Tap
    ) -> Tokens:
        steps = self._steps if by_token and self._gives == "embedding" else ()
        values = offer_output(tap, request.index, sequence, rows, steps, self.reader.format)
        return (int(values.argmax()) if self._gives == "label" else 0,) * request.steps

    def _offer_tensors(
        self,
        request: Request,
        group: Sequence[int],
        points: Sequence[Point],
        arrays: Arrays,
        shape: tuple[int, ...],
        tap: Tap,
    ) -> None:
        for point in points:
            values = self.reader.whole(point, arrays, *shape)
            # A tensor that is cut into heads has its rows in an order that only its module knows.
            if values is None or self.reader.is_by_head(point, arrays):
                continue
            for row, sequence in enumerate(group):
                rows = values[row, : len(request.sequences[sequence])]
                site = tower_site(request.index, sequence, point.name)
                offer_rows(tap, site, rows, self.reader.format_of(point.unit, arrays, rows))

    def _pair(self, prompt: Composite) -> tuple[list[int], list[int]]:
        vocabulary = self.folders.tokenizer.vocabulary if self.folders.tokenizer else None
        if not isinstance(vocabulary, JsonVocabulary):
            raise Refusal("A pair of texts needs the model's tokenizer.json. Name it with -s tokenizer=PATH.")
        return vocabulary.encode_pair(prompt["text"], prompt["pair"] or "")

    def _token_types(self, request: Request, sequence: int) -> np.ndarray | None:
        """Offered even where the graph takes none, since leaving that input out is a fault of the export."""
        prompt = composite_of(request, sequence)
        if prompt is None or not (
            "token_type_ids" in self.graph.inputs or self.folders.config.get("type_vocab_size", 0) > 1
        ):
            return None
        types, length = self._pair(prompt)[1], len(request.sequences[sequence])
        return np.array([*types, *types[-1:] * length][:length])


def _is_qkv(unit: Unit) -> bool:
    return unit.kind == LINEAR and unit.is_hidden


def _reads_ids(flow: Flow, table: Unit) -> bool:
    return flow.before(table.node.inputs[1], ("Cast", "Reshape")) == flow.source
