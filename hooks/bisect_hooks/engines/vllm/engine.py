"""The vllm engine: vLLM's own scheduler and workers, stepped from here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
import vllm
import vllm.triton_utils
from vllm.platforms import current_platform

from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.model_files import generation_to_obey
from bisect_hooks.core.sampling import in_effect
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Description, Note, Request, Tokens, Watch, Weight
from bisect_hooks.engines.torch.arrays import format_of
from bisect_hooks.engines.vllm import loading
from bisect_hooks.engines.vllm.follower import SEQUENCE
from bisect_hooks.engines.vllm.text import adapt
from bisect_hooks.engines.vllm.weights import join
from bisect_hooks.text import load_tokenizer
from bisect_hooks.text.auto import has_vocabulary

_PROBE_TOKENS = 20  # past the smallest block, which has 16


def load(settings: Settings) -> Engine:
    return VllmEngine(settings)


class VllmEngine(Engine):
    def __init__(self, settings: Settings) -> None:
        self._settings, self._names = settings, count()
        self._spec, changed_config = loading.read_config(settings)
        arguments = loading.own_arguments(settings)
        defaults = loading.cpu_defaults(arguments, self._spec)
        self._llm = loading.start(arguments | defaults, settings, changed_config)
        self._config = self._llm.llm_engine.vllm_config
        self._defaults = self._config.model_config.get_diff_sampling_param()
        origins, files = self._call("open", self._spec, settings.get("names", {}))[0]
        for file in filter(Path.is_file, map(Path, files)):
            file.open("rb").close()  # so that an edit to code that only the ranks import is noticed
        self._description = replace(self._describe(defaults, self._find_layouts()), origins=origins)

    def describe(self) -> Description:
        return self._description

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        if not self._llm.reset_prefix_cache():
            raise Refusal("vLLM would not empty its prefix cache. Set enable_prefix_caching=false.")
        return [self._generate(request, watch, tap) for request in requests]

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return join(chain(*self._call("weights", layer)))

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        path = Path(self._settings.get("tokenizer", self._settings["model"]))
        if path.is_file():
            return load_tokenizer(path)
        return adapt(self._llm.get_tokenizer()) if has_vocabulary(path) else None

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """Each rank's answer."""
        return self._llm.collective_rpc(f"bisect_{method}", args=arguments)

    def _find_layouts(self) -> dict[int, str]:
        """Once, on a prompt of our own: a cache that later differs from what was written is then a finding."""
        length = min(_PROBE_TOKENS, self._config.model_config.max_model_len - 1)
        probe = Request(0, (tuple(token % self._spec.vocab for token in range(5, 5 + length)),), 1)
        self._generate(probe, Watch(tensors=("out",)), None)
        first, *others = self._call("layouts")
        return {layer: name for layer, name in first.items() if all(layer in other for other in others)}

    def _generate(self, request: Request, watch: Watch, tap: Tap | None) -> list[Tokens]:
        """With no tap, this is the probe."""
        loop, names = self._llm.llm_engine, [str(next(self._names)) for _ in request.sequences]
        self._call("begin", request, watch, tap is None)
        hooked = False
        try:
            for sequence, (name, prompt) in enumerate(zip(names, request.sequences)):
                greedy = vllm.SamplingParams(
                    temperature=0,
                    max_tokens=request.steps,
                    ignore_eos=True,
                    detokenize=False,
                    extra_args={SEQUENCE: sequence},
                    **{key: value for key, value in self._defaults.items() if key.endswith("_penalty")},
                )
                loop.add_request(name, {"prompt_token_ids": list(prompt)}, greedy)
            while loop.has_unfinished_requests():
                loop.step()
                for rows in chain(*self._call("drain")):
                    hooked |= rows.site.tensor == "out"
                    if tap is not None:
                        tap(rows.site, rows.positions, rows.values, rows.format, shard=rows.shard)
        finally:
            loop.abort_request(names)
            chosen = self._call("end")[0]
        if tap is None and not hooked:
            raise Refusal("No hook fired, since vLLM ran compiled code all the same. Set enforce_eager=true.")
        return chosen

    def _describe(self, defaults: dict[str, Any], layouts: dict[int, str]) -> Description:
        model, cache, scheduler = (
            self._config.model_config,
            self._config.cache_config,
            self._config.scheduler_config,
        )
        chosen = defaults | {
            "dtype": format_of(model.dtype),
            "enforce_eager": model.enforce_eager,
            "block_size": cache.block_size,
            "enable_prefix_caching": cache.enable_prefix_caching,
            "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        }
        borders = {"page": cache.block_size, "chunk": scheduler.max_num_batched_tokens}
        return Description(
            engine="vllm",
            spec=self._spec,
            dtype=chosen["dtype"],
            device="cpu" if current_platform.is_cpu() else current_platform.get_device_name(),
            versions={"vllm": vllm.__version__, "torch": str(torch.__version__)},
            settings={key: value for key, value in chosen.items() if key not in self._settings},
            stop_ids=self._stop_ids(),
            generation=self._generation(),
            max_length=model.max_model_len - 1,  # its limit counts the last new token too
            borders={kind: length for kind, length in borders.items() if length < model.max_model_len},
            notes=tuple(self._notes(layouts)),
            disturbed=True,
        )

    def _generation(self) -> dict[str, Any]:
        """What vLLM takes from the generation config for a request that says nothing. It ignores `do_sample`."""
        defaults = self._defaults
        asked = generation_to_obey(Path(self._settings["model"]))
        return in_effect({"do_sample": "do_sample" in asked and defaults.get("temperature") != 0, **defaults})

    def _stop_ids(self) -> Tokens | None:
        """vLLM stops at its tokenizer's end token, and at those of the generation config."""
        model = self._config.model_config
        named = model.try_get_generation_config().get("eos_token_id")
        own = None if model.skip_tokenizer_init else self._llm.get_tokenizer().eos_token_id
        ids = {own, *(named if isinstance(named, list) else [named])}
        return tuple(sorted(token for token in ids if token is not None)) or None

    def _notes(self, layouts: dict[int, str]) -> Iterator[Note]:
        if unread := len(self._spec.layers) - len(layouts):
            yield Note(
                "cache",
                f"In {unread} layers no known layout gave back the K and V just written, so their cache was not read.",
            )
        if self._config.model_config.quantization and not hasattr(self._config.quant_config, "weight_bits"):
            yield Note("weights", "Weights that are quantised other than by GPTQ or AWQ were not read.")
        if any(layer.experts for layer in self._spec.layers):
            yield Note("weights", "The experts' weights were not read.")
        if getattr(vllm.triton_utils, "HAS_TRITON", False) and hasattr(self._config, "use_v2_model_runner"):
            yield Note(
                "runner", "It ran on vLLM's first model runner, though left alone it may choose the second."
            )
