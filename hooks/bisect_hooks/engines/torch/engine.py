"""The torch engine: a transformers model, driven by its own `generate`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bisect_hooks.core.compiled import Compiling
from bisect_hooks.core.engine import Composite, Engine, Tokenizer, Written, is_composite
from bisect_hooks.core.errors import Refusal, first_line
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
from bisect_hooks.engines.torch.cache import offer_cache
from bisect_hooks.engines.torch.compilation import Compilation
from bisect_hooks.engines.torch.config import prefill_in_chunks, spec_of
from bisect_hooks.engines.torch.description import describe_decoder, uncompiled_notes, usual_dtype
from bisect_hooks.engines.torch.dispatch import OperatorWatcher
from bisect_hooks.engines.torch.encoder import EncoderEngine
from bisect_hooks.engines.torch.generation import Generation, Speculates
from bisect_hooks.engines.torch.greedy import (
    generation_of,
    lookup_of_patch,
    make_greedy,
    stop_ids,
    unseen_settings,
)
from bisect_hooks.engines.torch.layout import find_layout
from bisect_hooks.engines.torch.loading import load_model
from bisect_hooks.engines.torch.model_class import generates, runs_towers
from bisect_hooks.engines.torch.offloaded import computing_device, in_memory, input_device
from bisect_hooks.engines.torch.operators import OperatorLog
from bisect_hooks.engines.torch.peaks import PeakWatcher
from bisect_hooks.engines.torch.processor import NO_TEXT, Processor
from bisect_hooks.engines.torch.quantized.model import QuantizedModules, decompress
from bisect_hooks.engines.torch.quantized.weighing import weigh
from bisect_hooks.engines.torch.ranks import RankTap, exchange, rank_count, whole_widths
from bisect_hooks.engines.torch.speculation import Speculation, drafting_options
from bisect_hooks.engines.torch.state import Snapshot
from bisect_hooks.engines.torch.tokenizer import open_tokenizer
from bisect_hooks.engines.torch.towers.inputs import (
    Inputs,
    first_tokens,
    generate_of,
    generation_arguments,
    start_token,
)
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
        self.rank, self.ranks = torch.distributed.get_rank() if ranks > 1 else 0, ranks
        self._autocast: str | None = settings.get("autocast")
        decompress(model, Path(settings["model"]))
        self._towers = find_towers(model, generates=True) if runs_towers(model, settings) else Towers((), ())
        # The replay of an encoder takes in the decoder's projections of it, and knows no adapter.
        if self._adapter.kinds and (
            has_encoder(model) or self._adapter.kinds.keys() & self._towers.parameters().keys()
        ):
            raise Refusal(
                "An adapter on an encoder-decoder or a tower cannot be judged. Compare the adapter's merge."
            )
        self._spec = spec_of(model, with_towers=bool(self._towers.roots))
        self._reads_text = has_encoder(model) and model.main_input_name == "input_ids"
        self._layout = find_layout(
            model,
            self._spec,
            settings.get("names", {}),
            every_module or (ranks == 1 and bool(self._spec.unsupported)),
        )
        self._stop_ids, self._generation = stop_ids(model), generation_of(model, Path(settings["model"]))
        lookup = lookup_of_patch(model, Path(settings["model"]))
        self._generation = {key: value for key, value in self._generation.items() if key not in lookup}
        self._options = make_greedy(model, settings.get("cache", "default"), self._spec.vocab)
        self._options |= lookup | drafting_options(model, settings)
        self._drafts: dict[int, Drafts] = {}  # by request
        if "prefill_chunk" in settings:
            prefill_in_chunks(model, settings["prefill_chunk"])
        layer_paths = [layer.path for layer in self._layout.layers]
        self._quantized = QuantizedModules(model, layer_paths, Path(settings["model"]), usual_dtype(model))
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
        path = Path(self._settings.get("tokenizer", self._settings["model"]))
        return Processor(path, bool(self._settings.get("engine_args.trust_remote_code")))

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        path = Path(self._settings.get("tokenizer", self._settings["model"]))
        return open_tokenizer(path, bool(self._settings.get("engine_args.trust_remote_code")))

    def _generate(self, request: Request, watch: Watch, tap: Tap) -> list[Tokens]:
        self._check_length(request)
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
            changed = hooked or self._watchers or self._probe.keep_float32
            compiling = None if changed else self._probe.compiling or Compiling()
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
            end = partial(self._end, generation, watch, watcher)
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
        """`outside` takes the model's hooks, where they would be compiled with it."""
        model, passes = self._model, self._model if outside is None else outside
        pad = self._options["pad_token_id"]
        tokens = generation.inputs(pad, input_device(model))
        with ExitStack() as stack:
            options = self._options | stack.enter_context(generation.following(model))
            stack.enter_context(
                passes.register_forward_pre_hook(partial(_begin, generation), with_kwargs=True)
            )
            if self._autocast:
                stack.enter_context(
                    torch.autocast(computing_device(model).type, getattr(torch, self._autocast))
                )
            try:
                generate_of(model)(
                    **generation_arguments(model, generation.request, tokens, inputs, pad),
                    **options,
                    max_new_tokens=generation.request.steps,
                    logits_processor=transformers.LogitsProcessorList([generation]),
                )
            except (ValueError, ImportError) as error:
                if generation.end:  # the model had begun to run, so this is a crash and not a setting
                    raise
                raise Refusal(
                    f"transformers {transformers.__version__} cannot generate with these settings: "
                    f"{first_line(error)}. Try another cache or attention."
                ) from error

    def _end(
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
            places = (place.get(name) for place in (output, kwargs) for name in ("past_key_values", "cache"))
            cache = next((cache for cache in places if cache is not None), watcher and watcher.cache)
            offer_cache(generation, cache, self._layout, watch)
            if watcher:
                generation.once_settled(watcher.offer_states)
        # Many releases widen the logits to float32 after making them in a narrower format.
        made_in = coarsest([self._description.dtype, self._autocast or "float32"])
        count = len(generation.steps)
        generation.offer_columns(
            None, "logits", output["logits"][:, -count:], generation.end - count, made_in
        )

    def _check_length(self, request: Request) -> None:
        table, longest = self._layout.position_table, max(map(len, request.sequences))
        limit = table.num_embeddings - getattr(table, "offset", 0) if table is not None else None
        if limit is not None and longest + request.steps - 1 > limit:
            raise Refusal(
                f"A prompt of {longest} tokens and {request.steps} steps do not fit the {limit} positions that "
                "the model has learned. Shorten the prompt or lower --steps."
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
            stop_ids=self._stop_ids,
            generation=self._generation,
            notes=notes,
            unloaded=tuple(self._quantized.unloaded(unloaded)),
            towers=self._towers.roots,
            decoder_start=start_token(model) if self._reads_text else (),
            updates=self._adapter.kinds,
        )


def _begin(generation: Generation, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tokens = kwargs.get("decoder_input_ids", args[0] if args else kwargs.get("input_ids"))
    generation.begin_pass((kwargs["inputs_embeds"] if tokens is None else tokens).shape[1])
