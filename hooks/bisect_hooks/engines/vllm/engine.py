"""The vllm engine: vLLM's own scheduler and workers, stepped from here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import vllm
from vllm.platforms import current_platform

from bisect_hooks.core.engine import (
    Composite,
    Engine,
    Tokenizer,
    Written,
    composite_of,
    is_composite,
    not_taken,
)
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.processed import Processed
from bisect_hooks.core.settings import Settings, tokenizer_path
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.towers import offer_input
from bisect_hooks.core.types import Description, Request, Tokens, Watch
from bisect_hooks.engines.batched.arguments import read_config
from bisect_hooks.engines.batched.engine import BatchedEngine, Take, default_sampling, penalties, stop_ids
from bisect_hooks.engines.torch.arrays import format_of
from bisect_hooks.engines.vllm import loading
from bisect_hooks.engines.vllm.adapter import ServedAdapter
from bisect_hooks.engines.vllm.images import Images, on_ids, pixels_of, processed
from bisect_hooks.engines.vllm.runners import NAME
from bisect_hooks.engines.vllm.text import adapt


def load(settings: Settings) -> Engine:
    return VllmEngine(settings)


class VllmEngine(BatchedEngine):
    library, newest_tested = "vLLM", "0.35.0"
    files_used = ("hf_quant_config.json",)

    def __init__(self, settings: Settings) -> None:
        spec, changed_config = read_config(settings)
        arguments = loading.read_arguments(settings)
        defaults = loading.cpu_defaults(arguments, spec) | loading.interpreter_defaults(arguments)
        self._adapter = ServedAdapter(settings)
        defaults |= loading.speculation_defaults(arguments) | self._adapter.defaults(arguments)
        self._llm = loading.start(arguments | defaults, settings, changed_config)
        self._adapter.load(self._llm)
        self.update_kind = self._adapter.kind if self._adapter.request else None
        self._config = self._llm.llm_engine.vllm_config
        self._sampling = self._config.model_config.get_diff_sampling_param()
        self._images = Images(self._llm, tokenizer_path(settings), bool(arguments.get("trust_remote_code")))
        self._rendered: dict[tuple[int, int], dict[str, Any]] = {}  # of a run, by request and sequence
        self.takes = ("image",) if self._config.model_config.is_multimodal_model else ()
        super().__init__(settings, spec, self._describe(settings, defaults))

    def encode(self, prompt: Written) -> Tokens:
        if is_composite(prompt) and not not_taken(self, prompt):
            return tuple(self._images.rendered(prompt)["prompt_token_ids"])
        return super().encode(prompt)

    def process(self, prompt: Composite, changes: Mapping[str, Any]) -> Processed | None:
        super().process(prompt, changes)
        return None if changes else processed(self._images.rendered(prompt))

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        self._rendered = {}
        for request in requests:
            for sequence, ids in enumerate(request.sequences):
                if prompt := composite_of(request, sequence):
                    super().process(prompt, {})
                    made = on_ids(self._images.rendered(prompt), ids)
                    self._rendered[request.index, sequence] = made
                    for key, pixels in pixels_of(made).items():
                        offer_input(tap, request.index, sequence, key, pixels)
        if self._rendered:
            self._images.forget()
        return super().run(requests, watch, tap)

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return self._llm.collective_rpc("bisect_call", args=(method, *arguments))

    def _drive(self, request: Request, names: Sequence[str], take: Take) -> None:
        loop = self._llm.llm_engine
        try:
            for sequence, (name, ids) in enumerate(zip(names, request.sequences)):
                greedy = vllm.SamplingParams(
                    temperature=0,
                    max_tokens=request.steps,
                    ignore_eos=True,
                    detokenize=False,
                    extra_args={NAME: name},
                    **penalties(self._sampling),
                )
                prompt = self._rendered.get((request.index, sequence), {"prompt_token_ids": list(ids)})
                loop.add_request(name, prompt, greedy, lora_request=self._adapter.request)
            while loop.has_unfinished_requests():
                loop.step()
                for offered in self._call("drain"):
                    take(offered)
        finally:
            loop.abort_request(list(names))

    def _empty_prefix_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise Refusal("vLLM would not empty its prefix cache. Set enable_prefix_caching=false.")

    def _own_tokenizer(self) -> Tokenizer:
        return adapt(self._llm.get_tokenizer())

    def _describe(self, settings: Settings, defaults: dict[str, Any]) -> Description:
        model = self._config.model_config
        cache = self._config.cache_config
        scheduler = self._config.scheduler_config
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
            dtype=chosen["dtype"],
            device="cpu" if current_platform.is_cpu() else current_platform.get_device_name(),
            versions={"vllm": vllm.__version__, "torch": str(torch.__version__)},
            settings={key: value for key, value in chosen.items() if key not in settings},
            stop_ids=self._stop_ids(),
            tower_format=chosen["dtype"] if self.takes else None,
            generation=default_sampling(settings, self._sampling),
            max_length=model.max_model_len - 1,  # its limit counts the last new token too
            borders={kind: length for kind, length in borders.items() if length < model.max_model_len},
        )

    def _stop_ids(self) -> Tokens | None:
        """vLLM stops at its tokenizer's end token, and at those of the generation config."""
        model = self._config.model_config
        named = model.try_get_generation_config().get("eos_token_id")
        own = None if model.skip_tokenizer_init else self._llm.get_tokenizer().eos_token_id
        return stop_ids(own, *named) if isinstance(named, list) else stop_ids(own, named)
