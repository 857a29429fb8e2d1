"""The torch engine for a model with no decoder: one pass, whose output stands for the logits."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bisect_hooks.core.engine import (
    Composite,
    Engine,
    Tokenizer,
    Written,
    is_composite,
    require_in_vocabulary,
)
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.formats import coarsest, widen
from bisect_hooks.core.processed import Processed
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Request, Tokens, Watch, Weight
from bisect_hooks.engines.torch.arrays import to_host
from bisect_hooks.engines.torch.attributes import CONFIG, plain_attributes
from bisect_hooks.engines.torch.compilation import Compilation
from bisect_hooks.engines.torch.description import describe_model, usual_dtype
from bisect_hooks.engines.torch.offloaded import autocasting, in_memory, input_device
from bisect_hooks.engines.torch.quantized.model import QuantizedModules, decompress
from bisect_hooks.engines.torch.state import Snapshot
from bisect_hooks.engines.torch.tokenizer import open_processor, open_tokenizer
from bisect_hooks.engines.torch.towers.inputs import Inputs, as_arguments, batch_of, padded_texts
from bisect_hooks.engines.torch.towers.run import offer_inputs, tower_weights
from bisect_hooks.engines.torch.towers.structure import find_towers
from bisect_hooks.engines.torch.towers.watcher import TowerWatcher
from bisect_hooks.modules.readout import kind_of_logits, offer_output, read_steps


class EncoderEngine(Engine):
    takes = ("image", "audio", "pair")
    files_used = ("sentence_bert_config.json", "config_sentence_transformers.json")

    def __init__(
        self,
        model: Any,
        settings: Settings,
        unloaded: Sequence[str] = (),
        unused: Sequence[str] = (),
        compilation: Compilation | None = None,
    ) -> None:
        self._compilation = compilation or Compilation()
        self._model, self._settings = model, settings
        self._autocast: str | None = settings.get("autocast")
        decompress(model, Path(settings["model"]))
        self._quantized = QuantizedModules(model, (), Path(settings["model"]), usual_dtype(model))
        self._towers = find_towers(model, generates=False)
        self._steps = read_steps(Path(settings["model"]))
        self._processor = open_processor(settings)
        self._tokenizer: Tokenizer | None = None
        self._reads_text = "input_ids" in inspect.signature(type(model).forward).parameters
        self._description = self._describe(unloaded, unused)
        self._fresh = Snapshot(model)

    def describe(self) -> Description:
        return self._compilation.described(self._description)

    def tokenizer(self) -> Tokenizer | None:
        if self._tokenizer is None and self._reads_text:
            self._tokenizer = open_tokenizer(self._settings)
        return self._tokenizer

    def encode(self, prompt: Written) -> Tokens:
        if not self._reads_text and (not is_composite(prompt) or prompt["text"] or prompt["messages"]):
            raise self._no_text()
        return self._processor.encode(prompt) if is_composite(prompt) else super().encode(prompt)

    def process(self, prompt: Composite, changes: Mapping[str, Any]) -> Processed:
        return self._processor.process(prompt, changes)

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        if layer is not None:
            return {}
        with torch.no_grad(), in_memory(self._model), self._quantized.as_plain(None):
            return self._quantized.described(tower_weights(self._towers))

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        try:
            return [self._run(request, watch, tap) for request in requests]
        finally:
            self._fresh.restore()

    def _no_text(self) -> Refusal:
        return Refusal(f"This model reads no text. Give it {self._processor.file_options()} alone.")

    def _run(self, request: Request, watch: Watch, tap: Tap) -> list[Tokens]:
        inputs = [self._processor.inputs(request, n) for n in range(len(request.sequences))]
        if not self._reads_text and not inputs[0]:
            raise self._no_text()
        offer_inputs(tap, request.index, inputs)
        with ExitStack() as stack:
            watched = tap.replaces or not watch.blind
            self._compilation.enter_encoder(stack, watched)
            if watched:
                batch = batch_of(request.index, request.sequences)
                TowerWatcher(self._towers, tap, batch, self._description, watch.tiles).install(stack)
            outputs = self._forward(request, inputs)
        format = coarsest([self._description.dtype, self._autocast or "float32"])
        chosen = []
        for sequence, output in enumerate(outputs):
            values = offer_output(tap, request.index, sequence, to_host(output), self._steps, format)
            is_label = self._description.gives == "label"
            chosen.append((int(widen(values).argmax()) if is_label else 0,) * request.steps)
        return chosen

    def _forward(self, request: Request, inputs: Sequence[Inputs]) -> list[torch.Tensor]:
        """[sequence][row, channel], without padding."""
        model, batch = self._model, batch_of(request.index, request.sequences)
        arguments: dict[str, Any] = {}
        if self._reads_text:
            self._check_text(request.sequences)
            pad = getattr(model.config, "pad_token_id", None) or 0
            arguments = padded_texts(request.sequences, batch.width, pad, input_device(model))
        arguments |= as_arguments(inputs, batch.width, model)
        if self._steps and model.base_model is not model:
            arguments["output_hidden_states"] = True
        with torch.no_grad(), autocasting(model, self._autocast):
            try:
                output = self._output_of(model(**arguments))
            except (ValueError, TypeError) as error:
                raise Refusal(
                    f"{type(model).__name__} cannot run on this input: {first_line(error)}. "
                    "Give it all that it reads: -p, --image or --audio."
                ) from error
        if len(batch.lengths) == 1:
            return [output.reshape(-1, output.shape[-1])]
        return [own[None] if own.ndim == 1 else own[:n] for own, n in zip(output, batch.lengths)]

    def _output_of(self, outputs: Any) -> torch.Tensor:
        found = {key: value for key, value in outputs.items() if isinstance(value, torch.Tensor)}
        if self._steps:
            return (
                found["last_hidden_state"] if "last_hidden_state" in found else outputs["hidden_states"][-1]
            )
        if "start_logits" in found:
            found = {"logits": torch.stack([found["start_logits"], found["end_logits"]], -1)}
        embeddings = [value for key, value in found.items() if key.endswith("_embeds") and value.ndim == 2]
        output = found.get("logits", torch.cat(embeddings) if embeddings else next(iter(found.values())))
        gives = "embedding" if output.ndim == 2 else "features"
        if "logits" in found:
            gives = kind_of_logits(output.shape)
        self._description = replace(self._description, gives=gives)
        return output

    def _check_text(self, texts: Sequence[Tokens]) -> None:
        config = self._model.config.get_text_config()
        require_in_vocabulary(texts, getattr(config, "vocab_size", None))
        longest = max(map(len, texts))
        for path, module in self._model.named_modules():
            if isinstance(module, torch.nn.Embedding) and "position" in path and "vision" not in path:
                # Some tables begin after the padding's id, or after a few spare rows.
                spare = getattr(module, "offset", 0) if module.padding_idx is None else module.padding_idx + 1
                limit = module.num_embeddings - spare
                if longest > limit and module.num_embeddings >= getattr(config, "max_position_embeddings", 0):
                    raise Refusal(
                        f"A text of {longest:,} tokens does not fit the {limit:,} positions that the model has "
                        "learned. Shorten it."
                    )

    def _describe(self, unloaded: Sequence[str], unused: Sequence[str]) -> Description:
        model = self._model
        common = describe_model(model, self._settings, unused)
        owners = {part.path: part.module for part in self._towers.parts} | {CONFIG: model.config}
        labels = getattr(model.config, "id2label", None) or {}
        return replace(
            common,
            notes=(*self._quantized.notes(), *common.notes),
            patchable=True,
            every_module=True,
            attributes={path: found for path, owner in owners.items() if (found := plain_attributes(owner))},
            unloaded=tuple(self._quantized.unloaded(unloaded)),
            towers=self._towers.roots,
            gives="embedding" if self._steps else "features",
            labels=tuple(str(labels[number]) for number in sorted(labels)),
        )
