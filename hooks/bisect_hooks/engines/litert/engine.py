"""The `litert` engine: drives a model's prefill and decode signatures, as LiteRT-LM and MediaPipe do.

Tensors are read as extra outputs of a copy in memory, whose logits are checked against the model without
them. The prompt goes through the shortest prefill signatures that hold it, and its last token through
`decode`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal, if_it_crashes
from bisect_hooks.core.names import label
from bisect_hooks.core.settings import Settings, first_given
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Origin, Request, Site, Tokens, Watch, Weight
from bisect_hooks.engines.litert.anatomy import CACHE_NAMES, Anatomy
from bisect_hooks.engines.litert.bundles import open_bundle
from bisect_hooks.engines.litert.flatbuffer import edited
from bisect_hooks.engines.litert.model import Model, length_of
from bisect_hooks.engines.litert.precision import precision_of
from bisect_hooks.engines.litert.session import Embedder, Session
from bisect_hooks.engines.litert.weights import read_weights
from bisect_hooks.text import load_tokenizer

_KEEP_BOTH_BYTES = 64 << 20  # a larger model is held once: as it is, or with the outputs that we add


def load(settings: Settings) -> Engine:
    return LiteRT(settings)


class LiteRT(Engine):
    def __init__(self, settings: Settings) -> None:
        if key := first_given(settings, "names", "config.", "engine_args."):
            raise Refusal(
                f"A LiteRT model is a finished graph, so {key} has no use. Set it for the other side."
            )
        self._accelerator = settings.get("accelerator", "cpu")
        self._precision = precision_of(settings, "precision", self._accelerator == "gpu")
        self._bundle = open_bundle(Path(settings["model"]))
        self._model = Model(self._bundle.model, Path(settings["model"]).name, self._bundle.embedder)
        self._inline = settings.get("inline_composites", False) and bool(self._model.composites)
        named = settings.get("tokenizer")
        self._tokenizer = load_tokenizer(Path(named)) if named else self._bundle.tokenizer
        self._sessions: dict[bool, Session] = {}
        self._partly_on_cpu = False

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return read_weights(
            self._model.decode, layer, self._model.spec.norm_offset, self._accelerator == "cpu"
        )

    def describe(self) -> Description:
        model, on_gpu = self._model, self._accelerator == "gpu"
        longest = max((length_of(signature) for signature in model.prefills), default=0)
        return Description(
            engine="litert",
            spec=model.spec,
            dtype=self._precision,
            accumulate=self._precision,
            angles=self._precision,
            device=self._accelerator,
            versions={"ai-edge-litert": version("ai-edge-litert")},
            settings={"accelerator": self._accelerator, "precision": self._precision},
            origins={
                label(*place): Origin(f"{model.decode.graph.key} tensor {tensor}")
                for place, tensor in model.decode.tensors.items()
            },
            stop_ids=self._bundle.stop_ids,
            max_length=model.slots,
            borders={"chunk": longest} if longest < model.slots - 1 else {},
            notes=tuple(self._notes(on_gpu)),
            disturbed=True,  # more outputs mean another compilation, which may fuse less
        )

    def _notes(self, on_gpu: bool) -> Iterator[Note]:
        if on_gpu:
            message = "This machine's GPU accelerator ran the model. A phone's has other kernels, and was not tested."
            yield Note("device", message)
        elif self._precision == "float16":
            message = (
                "XNNPACK's forced float16 keeps some operators in float32, so it cannot stand in for a GPU."
            )
            yield Note("device", message)
        if self._partly_on_cpu:
            yield Note(
                "fallback", "The GPU accelerator does not take every operator, and the CPU ran the rest."
            )
        if self._inline:
            message = (
                f"inline_composites put plain operators in the place of {', '.join(self._model.composites)}"
            )
            yield Note("inlined", f"{message}. A device's fused kernels were not tested, and may differ.")

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        if_it_crashes(self._way_forward(crashed=True))
        try:
            session = self._session(not watch.blind)
            chosen = [
                [self._generate(session, request, n, watch, tap) for n in range(len(request.sequences))]
                for request in requests
            ]
        except RuntimeError as error:
            print(error, file=sys.stderr)  # only source lines: it belongs in the log, beside LiteRT's reason
            raise Refusal(f"LiteRT cannot run the model. {self._way_forward(crashed=False)}") from None
        if_it_crashes(None)
        return chosen

    def _way_forward(self, crashed: bool) -> str:
        if self._accelerator == "gpu" and not crashed:
            return (
                "Its GPU accelerator found no Vulkan, Metal or Direct3D device, or refused the graph. With no GPU, "
                "use software Vulkan (docs/engines/litert.md); or set accelerator=cpu."
            )
        if self._model.composites and not self._inline:
            return (
                f"LiteRT's fused kernel for {', '.join(self._model.composites)} may be at fault. "
                "Set inline_composites=true for this side, which runs plain operators in its place."
            )
        if self._accelerator == "gpu":
            return "Set accelerator=cpu to see whether the file is sound, then try another GPU driver."
        return "Convert the model again, or try another release with requires=ai-edge-litert==VERSION."

    def _session(self, watched: bool) -> Session:
        if watched not in self._sessions:
            model = self._model
            if len(self._bundle.model) > _KEEP_BOTH_BYTES:
                self._sessions.clear()
            outputs = {
                s.graph.key: self._added_outputs(s) for s in (model.decode, *model.prefills) if watched
            }
            data = (
                edited(model.parsed, self._inline, outputs)
                if watched or self._inline
                else bytes(self._bundle.model)
            )
            session = Session(
                data, model.decode.graph, model.slots, self._accelerator, self._precision, self._embedder
            )
            self._partly_on_cpu |= session.partly_on_cpu
            self._sessions[watched] = session
        return self._sessions[watched]

    @functools.cached_property
    def _embedder(self) -> Embedder | None:
        data, graph = self._bundle.embedder, self._model.decode.embedder
        return Embedder(bytes(data), graph) if data and graph else None

    def _added_outputs(self, signature: Anatomy) -> dict[str, int]:
        """A tensor inside a composite exists only when that is inlined."""
        limit = len(signature.graph.tensors) if self._inline else signature.graph.outside_composites
        return {f"tap_{tensor}": tensor for tensor in signature.tensors.values() if tensor < limit}

    def _generate(self, session: Session, request: Request, sequence: int, watch: Watch, tap: Tap) -> Tokens:
        def call(signature: Anatomy, tokens: Sequence[int], start: int, step: int) -> None:
            session.call(signature.graph, tokens, start)
            site, positions = Site(request.index, sequence, step, None, ""), start + np.arange(len(tokens))
            if not watch.blind:
                self._offer_tensors(session, signature, site, positions, watch, tap)

        prompt, decode = request.sequences[sequence], self._model.decode
        session.clear()
        # A prefill signature makes no logits, so the prompt's last token goes through decode, still as step 0.
        for signature, start, end in self._model.prefill_plan(len(prompt) - 1):
            call(signature, prompt[start:end], start, 0)
        token, chosen = prompt[-1], []
        for step, position in enumerate(range(len(prompt) - 1, len(prompt) - 1 + request.steps)):
            call(decode, [token], position, step)
            site = Site(request.index, sequence, step, None, "logits")
            logits = session.read(decode.graph, "logits", decode.graph.outputs["logits"]).reshape(1, -1)
            self._offer(tap, site, np.array([position]), logits)
            self._offer_caches(session, site, position + 1, watch, tap)
            chosen.append(int(logits.argmax()))
            token = request.forced[sequence][step] if request.forced else chosen[-1]
        return tuple(chosen)

    def _offer_tensors(
        self, session: Session, signature: Anatomy, site: Site, positions: np.ndarray, watch: Watch, tap: Tap
    ) -> None:
        graph, added = signature.graph, self._added_outputs(signature)
        for (layer, name), tensor in signature.tensors.items():
            if f"tap_{tensor}" in added and watch.wants(layer, name):
                rows = graph.by_token(
                    tensor, -session.read(graph, f"tap_{tensor}", tensor), length_of(signature)
                )
                self._offer(tap, site._replace(layer=layer, tensor=name), positions, rows)

    def _offer_caches(self, session: Session, site: Site, length: int, watch: Watch, tap: Tap) -> None:
        graph = self._model.decode.graph
        for (layer, cache), axis in self._model.sequence_axes.items():
            if watch.wants(layer, cache):
                name = CACHE_NAMES[cache].format(layer)
                held = np.moveaxis(session.read(graph, name, graph.outputs[name]), axis, 0)
                self._offer(tap, site._replace(layer=layer, tensor=cache), np.arange(length), held)

    def _offer(self, tap: Tap, site: Site, positions: np.ndarray, padded: np.ndarray) -> None:
        rows = padded[: len(positions)].reshape(len(positions), -1)
        tap(site, positions, rows, "float16" if rows.dtype == np.float16 else self._precision)
