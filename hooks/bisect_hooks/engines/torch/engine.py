"""The torch engine: a transformers model, driven by its own `generate`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from bisect_hooks.core.compiled import Compiling
from bisect_hooks.core.engine import Composite, Engine, Tokenizer, Written, is_composite
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.operators import Probe
from bisect_hooks.core.processed import Processed
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Drafts, Request, Tokens, Watch, Weight
from bisect_hooks.core.user_code import load_function, patched
from bisect_hooks.engines.torch import hooks
from bisect_hooks.engines.torch.adapters import Adapter
from bisect_hooks.engines.torch.attention import AttentionWatcher
from bisect_hooks.engines.torch.cache import cache_of_pass, offer_cache
from bisect_hooks.engines.torch.compilation import Compilation
from bisect_hooks.engines.torch.config import prefill_in_chunks, spec_of
from bisect_hooks.engines.torch.description import describe_decoder, uncompiled_notes, usual_dtype
from bisect_hooks.engines.torch.dispatch import OperatorWatcher
from bisect_hooks.engines.torch.drive import call_generate, check_length
from bisect_hooks.engines.torch.encoder import EncoderEngine
from bisect_hooks.engines.torch.generation import Generation, Speculates
from bisect_hooks.engines.torch.greedy import make_greedy, unseen_settings
from bisect_hooks.engines.torch.layout import find_layout
from bisect_hooks.engines.torch.loading import load_model
from bisect_hooks.engines.torch.model_class import generates, runs_towers
from bisect_hooks.engines.torch.offloaded import in_memory
from bisect_hooks.engines.torch.operators import OperatorLog
from bisect_hooks.engines.torch.peaks import PeakWatcher
from bisect_hooks.engines.torch.processor import NO_TEXT, Processor
from bisect_hooks.engines.torch.quantized.model import QuantizedModules, decompress
from bisect_hooks.engines.torch.quantized.weighing import weigh
from bisect_hooks.engines.torch.ranks import RankTap, exchange, rank_count, whole_widths
from bisect_hooks.engines.torch.speculation import Speculation, drafting_options
from bisect_hooks.engines.torch.state import Snapshot
from bisect_hooks.engines.torch.tokenizer import open_processor, open_tokenizer
from bisect_hooks.engines.torch.towers.inputs import Inputs, first_tokens, start_token
from bisect_hooks.engines.torch.towers.run import offer_inputs, tower_weights, watch_towers
from bisect_hooks.engines.torch.towers.structure import Towers, find_towers, has_encoder
from bisect_hooks.engines.torch.weights import read_weights
from bisect_hooks.engines.torch.widen import keep_in_float32


def load(settings: Settings) -> Engine:
    compilation = Compilation(patched="patch" in settings)
    with compilation.noticing():
        patch = load_function(settings["patch"]) if "patch" in settings else None
    ranks = rank_count(settings)
    model, unloaded, unused = load_model(settings, ranks)
    has_decoder = generates(model, settings)
    if "adapter" in settings and not has_decoder:
        raise Refusal(
            "Only a model that generates text can run with an adapter. Compare the adapter's merge."
        )
    adapter = Adapter()
    adapter.load(model, settings)
    if patch is not None:
        with torch.no_grad(), compilation.noticing():  # no_grad, so that it can change weights in place
            model = patched(patch, model, torch.nn.Module, "generate" if has_decoder else "config")
    model = compilation.prepare(adapter.hide(model) if has_decoder else model, settings.get("compile"))
    if not has_decoder:
        return EncoderEngine(model, settings, unloaded, unused, compilation)
    return TorchEngine(
        model, settings, ranks, unloaded, unused=unused, compilation=compilation, adapter=adapter
    )


class TorchEngine(Engine):
    takes = ("image", "audio", "pair")

    def __init__(
        self,
        model: Any,
        settings: Settings,
        ranks: int = 1,
        unloaded: Sequence[str] = (),
        every_module: bool = False,
        unused: Sequence[str] = (),
        compilation: Compilation | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self._adapter = adapter or Adapter()
        self._compilation = compilation or Compilation()
        self._cache_index: dict[int, int] = {}  # as the last watched run found it
        self._model, self._settings = model, settings
        if ranks > 1:
            self.rank, self.ranks = torch.distributed.get_rank(), ranks
        self._autocast: str | None = settings.get("autocast")
        folder = Path(settings["model"])
        decompress(model, folder)
        self._towers = find_towers(model, generates=True) if runs_towers(model, settings) else Towers((), ())
        self._adapter.require_decoder_only(model, self._towers)
        self._spec = spec_of(model, with_towers=bool(self._towers.roots))
        self._reads_text = has_encoder(model) and model.main_input_name == "input_ids"
        every_module = every_module or (ranks == 1 and bool(self._spec.unsupported))
        self._layout = find_layout(model, self._spec, settings.get("names", {}), every_module)
        self._greedy = make_greedy(model, folder, settings.get("cache", "default"), self._spec.vocab)
        self._options = self._greedy.arguments | drafting_options(model, settings)
        self._drafts: dict[int, Drafts] = {}  # by request
        if "prefill_chunk" in settings:
            prefill_in_chunks(model, settings["prefill_chunk"])
        self._quantized = QuantizedModules(model, self._layout.layer_paths, folder, usual_dtype(model))
        self._description = self._describe(unloaded, unused)
        self._probe = Probe()
        self._watchers: list[OperatorWatcher] = []
        if patterns := settings.get("keep_float32", "").replace(",", " ").split():
            self._kept = ExitStack()  # never closed
            keep_in_float32(self._kept, model, self._layout, patterns)
        self._fresh = Snapshot(model)

    def describe(self) -> Description:
        return self._compilation.described(replace(self._description, drafts=tuple(self._drafts.values())))

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        if self.ranks > 1:
            tap = RankTap(tap, whole_widths(self._layout), self.rank, self.ranks)
        try:
            return [self._generate(request, watch, tap) for request in requests]
        finally:
            self._fresh.restore()

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return self._adapter.merged_into(self._unadapted(layer))

    def updates(self, layer: int | None) -> Mapping[str, Weight]:
        return self._adapter.updates(self._unadapted(layer))

    def _unadapted(self, layer: int | None) -> Mapping[str, Weight]:
        if layer is not None and layer >= len(self._layout.layers):
            return {}
        layers = [each.module for each in self._layout.layers]
        with torch.no_grad(), in_memory(self._model, layers, layer), self._quantized.as_plain(layer):
            found = read_weights(self._model, self._layout, layer, self._autocast)
            return self._quantized.described(found | tower_weights(self._towers) if layer is None else found)

    @contextmanager
    def probing(self, probe: Probe, folder: Path) -> Iterator[None]:
        self._probe = probe
        self._watchers = [OperatorLog(self._model, self._layout, probe.log)] if probe.log else []
        self._watchers += [PeakWatcher(self._model, self._layout)] if probe.peaks else []
        try:
            with self._compilation.probing(probe.compiling, folder) if probe.compiling else nullcontext():
                yield
            for watcher in self._watchers:
                watcher.write(folder)
            if probe.weigh:
                weigh(self._model, self._layout, self._quantized, probe.weigh, folder)
        finally:
            self._probe, self._watchers = Probe(), []

    def exchange(self, word: str) -> Sequence[str]:
        return exchange(word) if self.ranks > 1 else [word]

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def encode(self, prompt: Written) -> Tokens:
        if not is_composite(prompt):
            return super().encode(prompt)
        if prompt["media"] and not self._towers.roots:
            raise Refusal("This model reads only text. Leave out --image and --audio.")
        made = self.processor.made(prompt)
        if not has_encoder(self._model) or self._reads_text:
            return made.ids
        return first_tokens(self._model, made.arrays) + (() if made.ids == NO_TEXT else made.ids)

    def process(self, prompt: Composite, changes: Mapping[str, Any]) -> Processed:
        return self.processor.process(prompt, changes)

    @cached_property
    def processor(self) -> Processor:
        return open_processor(self._settings)

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return open_tokenizer(self._settings)

    def _generate(self, request: Request, watch: Watch, tap: Tap) -> list[Tokens]:
        check_length(self._layout, request)
        aliases = self._description.aliases if self._layout.members else None
        try:
            return self._run_watched(Generation(request, tap, aliases), watch, tap)
        except Speculates:
            if has_encoder(self._model):
                raise Refusal(
                    "An encoder-decoder cannot be watched while it speculates. Leave out prompt_lookup and draft."
                ) from None
            speculation = Speculation(request, tap, aliases)
        chosen = self._run_watched(speculation, watch, tap)
        self._drafts[request.index] = speculation.drafts
        return chosen

    def _run_watched(self, generation: Generation, watch: Watch, tap: Tap) -> list[Tokens]:
        request = generation.request
        inputs = [self.processor.inputs(request, sequence) for sequence in range(len(request.sequences))]
        if has_encoder(self._model) and not (request.encoder_ids or inputs[0]):
            raise Refusal(f"This model's encoder reads no text. Give it {self.processor.file_options()}.")
        with ExitStack() as stack:
            watcher, hooked = None, tap.replaces or not watch.blind
            runs_our_code = hooked or self._watchers or self._probe.keep_float32  # which is never compiled
            compiling = None if runs_our_code else self._probe.compiling or Compiling()
            outside = self._compilation.enter(stack, self._model, self._layout, generation, compiling)
            if self._towers.roots:
                offer_inputs(tap, request.index, inputs)
                if hooked:
                    watch_towers(stack, self._towers, generation, tap, watch, self._description)
            if not hooked:
                generation.cache_index = self._cache_index
            else:
                self._cache_index = generation.cache_index
                wants = (lambda layer, tensor: True) if tap.replaces else watch.wants
                watcher = hooks.install(stack, self._layout, self._description, generation, wants)
            end = partial(self._end_pass, generation, watch, watcher)
            stack.enter_context(outside.register_forward_hook(end, with_kwargs=True))
            if self._probe.keep_float32:
                keep_in_float32(stack, self._model, self._layout, self._probe.keep_float32)
            for operators in self._watchers:
                operators.install(stack, generation)
            self._drive(generation, inputs, outside)
        return [tuple(tokens) for tokens in generation.chosen]

    def _drive(
        self, generation: Generation, inputs: Sequence[Inputs], outside: torch.nn.Module | None = None
    ) -> None:
        passes = self._model if outside is None else outside
        call_generate(self._model, generation, inputs, self._options, self._autocast, passes)

    def _end_pass(
        self,
        generation: Generation,
        watch: Watch,
        watcher: AttentionWatcher | None,
        module: Any,
        args: Any,
        kwargs: dict[str, Any],
        output: Any,
    ) -> None:
        if not generation.ends_step:
            return
        if (self._probe.compiling or not watch.blind) and self._options.get("use_cache", True):
            cache = cache_of_pass(kwargs, output)
            if cache is None and watcher:
                cache = watcher.cache
            offer_cache(generation, cache, self._layout, watch)
            if watcher:
                generation.once_settled(watcher.offer_states)
        # Many releases widen the logits to float32 after making them in a narrower format.
        made_in = coarsest([self._description.dtype, self._autocast or "float32"])
        count = len(generation.steps)
        generation.offer_columns(
            None, "logits", output["logits"][:, -count:], generation.end - count, made_in
        )

    def _describe(self, unloaded: Sequence[str], unused: Sequence[str]) -> Description:
        model = self._model
        common = describe_decoder(model, self._layout, self._settings, unused, self.ranks)
        notes = (
            *(() if self._compilation.is_on else uncompiled_notes(model)),
            *self._quantized.notes(),
            *common.notes,
            *self._adapter.notes,
            *unseen_settings(model),
        )
        return replace(
            common,
            spec=self._spec,
            stop_ids=self._greedy.stop_ids,
            generation=self._greedy.generation,
            notes=notes,
            unloaded=tuple(self._quantized.unloaded(unloaded)),
            towers=self._towers.roots,
            decoder_start=start_token(model) if self._reads_text else (),
            updates=self._adapter.kinds,
        )
