"""Generates with an exported decoder: through its cache if it has one, else from all the tokens at each step."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.names import NORMS, label
from bisect_hooks.core.sampling import process
from bisect_hooks.core.spec import LayerSpec, Spec
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Origin, Request, Site, Tokens, Watch, Weight
from bisect_hooks.engines.exported import inputs
from bisect_hooks.engines.exported.engine import Exported
from bisect_hooks.engines.exported.folders import Folders
from bisect_hooks.engines.exported.graph import Flow
from bisect_hooks.engines.exported.layers import find_layers
from bisect_hooks.engines.exported.points import Point, decoder_points
from bisect_hooks.engines.exported.runtime import Arrays, Runtime
from bisect_hooks.engines.exported.units import Unit


@dataclass(frozen=True)
class Call:
    """One call of the graph."""

    sites: Sequence[Site]  # [sequence]
    mask: np.ndarray  # [sequence, column], of all tokens so far
    width: int  # the last columns, which this call ran
    arrays: Arrays

    def offer(
        self, tap: Tap, layer: int | None, name: str, row: int, values: np.ndarray, format: str
    ) -> None:
        """`values` [column, channel] are those of a sequence's last columns."""
        values = values[-self.mask.shape[1] :]
        mask = self.mask[row] > 0
        kept, positions = mask[-len(values) :], (mask.cumsum() - 1)[-len(values) :]
        site = self.sites[row]._replace(layer=layer, tensor=name)
        tap(site, positions[kept], values if kept.all() else values[kept], format)


class Decoder(Exported):
    def __init__(
        self, runtime: Runtime, folders: Folders, flow: Flow, units: Sequence[Unit], logits: str
    ) -> None:
        layers, spec = find_layers(flow, units, logits), folders.spec
        points = decoder_points(
            flow, units, layers, logits, every_input=spec is None or bool(spec.unsupported)
        )
        super().__init__(runtime, folders, points)
        self.layers = layers
        self._logits, self._generation = logits, folders.generation
        self._past = inputs.caches(self.graph.inputs)
        self._present = inputs.caches((*self.graph.outputs, *self.graph.states))
        if missing := [name for key, name in self._past.items() if key not in self._present]:
            raise Refusal(
                f"The graph takes {missing[0]}, and has no output present.* for it. Export it with one."
            )
        self._has_cache = bool(self._past or self.graph.states)
        for key, name in self._present.items():
            points.origins[label(*key)] = Origin(name)
        # A fused attention turns the keys by itself, and shows them only in its cache.
        self._rotating = [n for n, layer in enumerate(layers) if layer.attention.attributes.get("do_rotary")]
        for number in self._rotating:
            points.origins[label(number, "k_rope")] = Origin(layers[number].attention.name)

    def describe(self) -> Description:
        table = self.points.outside("embed.positions")
        return replace(
            super().describe(),
            spec=self._spec,
            stop_ids=self.folders.stop_ids,
            max_length=inputs.fixed_length(self.graph) or (table.weight.shape[0] if table else None),
            generation=self._generation,
        )

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        offset = self._spec.norm_offset if self._spec else 0.0  # an exporter folds it into the weight
        return {
            name: replace(weight, values=weight.values - np.float32(offset)) if name in NORMS else weight
            for name, weight in super().weights(layer).items()
        }

    @functools.cached_property
    def head_dim(self) -> int | None:
        """A fused attention tells it without a config."""
        for layer in self.layers:
            heads, projection = layer.attention.attributes.get("num_heads"), layer.roles.get("attn_out")
            if heads and projection:
                return projection.weight.shape[1] // heads
        return super().head_dim

    @functools.cached_property
    def _spec(self) -> Spec | None:
        """The config's, unless the graph has other sizes: the config may be another model's."""
        spec, table = self.folders.spec, self.points.outside("embed")
        if not self.layers or table is None:
            return spec
        vocab, hidden = table.weight.shape
        if spec and (len(spec.layers), spec.hidden) == (len(self.layers), hidden):
            return replace(spec, vocab=vocab)
        if spec is None or spec.unsupported:
            return None
        layers = (LayerSpec(),) * len(self.layers)
        return replace(
            spec, layers=layers, vocab=vocab, hidden=hidden, unsupported=("a graph of other sizes",)
        )

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        return [
            [
                tokens
                for group in self._groups(request)
                for tokens in self._generate(request, group, watch, tap)
            ]
            for request in requests
        ]

    def _groups(self, request: Request) -> list[Sequence[int]]:
        """Padding on the left needs a graph that is told the positions."""
        everyone = range(len(request.sequences))
        is_told_positions = {"position_ids", "attention_mask"} <= self.graph.inputs.keys()
        # That operator takes only a length from the mask, and so cannot skip padding on the left.
        has_group_query = any(layer.attention.kind == "GroupQueryAttention" for layer in self.layers)
        takes_padding = is_told_positions and not has_group_query
        is_level = len(set(map(len, request.sequences))) == 1
        if (takes_padding or is_level) and not inputs.fixed_batch(self.graph):
            return [everyone]
        self.unbatched |= len(everyone) > 1
        return [[sequence] for sequence in everyone]

    def _generate(self, request: Request, group: Sequence[int], watch: Watch, tap: Tap) -> list[Tokens]:
        session, points = self.session(watch), self.wanted(watch)
        texts = [request.sequences[sequence] for sequence in group]
        kept = [name for key, name in self._present.items() if key in self._past or watch.wants(*key)]
        outputs = self.outputs_to_ask([self._logits, *kept], points, watch)
        chosen: list[Tokens] = [()] * len(group)
        session.reset()
        # A causal graph of a fixed length needs neither mask nor positions for padding on the right.
        on_left = not inputs.fixed_length(self.graph)
        ids, mask = inputs.padded(self.graph, texts, self.pad, on_left)
        past = inputs.empty_cache(self.graph, len(ids), self.head_dim)
        for step in range(request.steps):
            if step and self._has_cache:  # only the newest token runs
                ids[: len(texts), -1] = [text[-1] for text in texts]
                ids, mask = ids[:, -1:], np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
            elif step:
                ids, mask = inputs.padded(self.graph, texts, self.pad, on_left)
            arrays = session.call(inputs.token_inputs(self.graph, ids, mask) | past, outputs)
            past = {name: arrays[self._present[key]] for key, name in self._past.items()}
            sites = [Site(request.index, sequence, step, None, "logits") for sequence in group]
            call = Call(sites, mask, ids.shape[1], arrays)
            self._offer_tensors(call, points, tap)
            self._offer_caches(call, watch, tap)
            for row, sequence in enumerate(group):
                logits = self._offer_logits(call, row, tap)
                token = int(process(logits, texts[row], step, self._generation).argmax())
                chosen[row] += (token,)
                texts[row] += (request.forced[sequence][step] if request.forced else token,)
        return chosen

    def _offer_tensors(self, call: Call, points: Sequence[Point], tap: Tap) -> None:
        for point in points:
            values = self.reader.whole(point, call.arrays, len(call.mask), call.width)
            if values is None:
                continue
            for row in range(len(call.sites)):
                format = self.reader.format_of(point.unit, call.arrays, values[row])
                call.offer(tap, point.layer, point.name, row, values[row], format)

    def _offer_caches(self, call: Call, watch: Watch, tap: Tap) -> None:
        format = coarsest([self.reader.format, self.runtime.cache_format or "float32"])
        for (layer, cache), name in sorted(self._present.items()):
            if not watch.wants(layer, cache) or call.arrays[name].ndim != 4:
                continue
            for row, heads in enumerate(call.arrays[name][: len(call.sites)]):
                held = heads.swapaxes(0, 1).reshape(heads.shape[1], -1)
                if cache == "k_cache" and layer in self._rotating and not watch.blind:
                    call.offer(tap, layer, "k_rope", row, held[-call.width :], format)
                call.offer(tap, layer, cache, row, held, format)

    def _offer_logits(self, call: Call, row: int, tap: Tap) -> np.ndarray:
        values = call.arrays[self._logits][row]
        values = values.reshape(-1, values.shape[-1])
        columns = np.flatnonzero(call.mask[row])
        # A graph gives the logits of all the columns that it ran, or of the last alone.
        from_end = columns[-1] - call.mask.shape[1] if len(values) > 1 else -1
        newest = values[from_end][None]
        format = self.reader.format_of(self.points.outside("logits"), call.arrays, newest)
        tap(call.sites[row], np.array([len(columns) - 1]), newest, format)
        return newest[0]
