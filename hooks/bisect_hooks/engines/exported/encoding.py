"""Runs an exported encoder: one call, then the pooling that the model's files ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bisect_hooks.core.engine import Composite, Written, composite_of, is_composite, require_in_vocabulary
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
from bisect_hooks.engines.exported.units import TABLE, Unit
from bisect_hooks.modules.readout import kind_of_logits, offer_output, read_steps
from bisect_hooks.text.vocabularies import JsonVocabulary

_POOLED = "sentence_embedding"  # the output of a graph that has the pooling inside it
_SPANS = ("start_logits", "end_logits")


class Encoder(Exported):
    takes = ("pair",)

    def __init__(
        self, runtime: Runtime, folders: Folders, flow: Flow, units: Sequence[Unit], output: str
    ) -> None:
        super().__init__(runtime, folders, encoder_points(flow, units))
        self._outputs = _outputs_to_read(self.graph.outputs, output)
        pooling = folders.holding("modules.json")
        self._steps = read_steps(pooling) if pooling else ()
        self._gives = "embedding" if self._steps else "features"
        tables = [unit for unit in units if unit.kind == TABLE and _reads_ids(flow, unit)]
        self._vocab = tables[0].weight.shape[0] if tables else None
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
        size = inputs.fixed_batch(self.graph) or count
        if "attention_mask" not in self.graph.inputs and len(set(map(len, request.sequences))) > 1:
            size = 1
        self.unbatched |= size == 1 and count > 1
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def _run(self, request: Request, group: Sequence[int], watch: Watch, tap: Tap) -> list[Tokens]:
        texts = [request.sequences[sequence] for sequence in group]
        require_in_vocabulary(texts, self._vocab)
        points, session = self.wanted(watch), self.session(watch)
        ids, mask = inputs.padded(self.graph, texts, self.pad, on_left=False)
        types = np.zeros_like(ids)
        for row, sequence in enumerate(group):
            if (own := self._token_types(request, sequence)) is not None:
                types[row, : len(own)] = own
                offer_input(tap, request.index, sequence, "token_type_ids", own[None])
        given = inputs.token_inputs(self.graph, ids, mask, types)
        given |= inputs.empty_cache(self.graph, len(ids), self.head_dim)
        session.reset()
        arrays = session.call(given, self.outputs_to_ask(self._outputs, points, watch))
        self._offer_tensors(request, group, points, arrays, ids.shape, tap)

        if self._outputs == _SPANS:
            output = np.stack([arrays[name] for name in _SPANS], -1)
        else:
            output = arrays[self._outputs[0]]
        by_token = output.ndim > 2
        if not by_token:
            output = output.reshape(len(ids), -1)
        self._learn_kind(output)
        chosen = []
        for row, sequence in enumerate(group):
            rows = output[row, : len(texts[row])] if by_token else output[row : row + 1]
            chosen.append(self._offer_output(request, sequence, rows, by_token, tap))
        return chosen

    def _learn_kind(self, output: np.ndarray) -> None:
        if self._outputs == _SPANS or self._outputs == ("logits",):
            self._gives = kind_of_logits(output.shape)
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
        """The ids, and each one's type."""
        vocabulary = self.folders.tokenizer.vocabulary if self.folders.tokenizer else None
        if not isinstance(vocabulary, JsonVocabulary):
            raise Refusal("A pair of texts needs the model's tokenizer.json. Name it with -s tokenizer=PATH.")
        return vocabulary.encode_pair(prompt["text"], prompt["pair"] or "")

    def _token_types(self, request: Request, sequence: int) -> np.ndarray | None:
        """Offered even where the graph takes none, since leaving that input out is a fault of the export."""
        prompt = composite_of(request, sequence)
        if prompt is None:
            return None
        model_has_types = (self.folders.config.get("type_vocab_size") or 0) > 1
        if not model_has_types and "token_type_ids" not in self.graph.inputs:
            return None
        _, types = self._pair(prompt)
        length = len(request.sequences[sequence])  # the ids may be another side's
        return np.array((types + types[-1:] * length)[:length])


def _outputs_to_read(names: Sequence[str], usual: str) -> tuple[str, ...]:
    if set(_SPANS) <= set(names):
        return _SPANS
    return (_POOLED,) if _POOLED in names else (usual,)


def _reads_ids(flow: Flow, table: Unit) -> bool:
    return flow.before(table.node.inputs[1], ("Cast", "Reshape")) == flow.source
