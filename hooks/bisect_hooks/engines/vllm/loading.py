"""From a side's settings to a started `vllm.LLM`."""

from __future__ import annotations

import dataclasses
import inspect
import os
from typing import Any

import vllm
from vllm.platforms import current_platform

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import Settings, tokenizer_path
from bisect_hooks.core.spec import Spec
from bisect_hooks.engines.batched.arguments import own_arguments
from bisect_hooks.text.auto import has_vocabulary

_EXTENSION = "bisect_hooks.engines.vllm.extension.Extension"
_IN_STEP = "VLLM_ENABLE_V1_MULTIPROCESSING"
_SMALLEST_CACHE_BYTES = 256 << 20
# Arguments that we cannot follow, each with the value that switches it off.
_UNSUPPORTED = {
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "worker_extension_cls": "",
}


def read_arguments(settings: Settings) -> dict[str, Any]:
    known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    known |= set(inspect.signature(vllm.LLM.__init__).parameters) - {"self", "kwargs"}
    return own_arguments(settings, f"vLLM {vllm.__version__}", known, _UNSUPPORTED)


def cpu_defaults(arguments: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Left alone on a CPU, vLLM claims nine tenths of the machine's memory, and the other side needs some."""
    given = {"kv_cache_memory_bytes", "gpu_memory_utilization"} & arguments.keys()
    if not current_platform.is_cpu() or given or os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        return {}
    length = arguments.get("max_model_len")
    length = length if isinstance(length, int) and length > 0 else spec.context or 0
    longest = length * len(spec.layers) * 2 * spec.kv_heads * spec.head_dim * 4  # one sequence in float32
    return {"kv_cache_memory_bytes": longest + _SMALLEST_CACHE_BYTES}


def interpreter_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """Where Triton's kernels run in its interpreter there is nothing to warm up, and vLLM fails if it tries."""
    options = getattr(getattr(vllm.config, "KernelConfig", None), "__dataclass_fields__", ())
    if os.environ.get("TRITON_INTERPRET") != "1" or "enable_jit_warmup" not in options:
        return {}
    return {"kernel_config": {"enable_jit_warmup": False, **arguments.get("kernel_config", {})}}


def speculation_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """Scheduled ahead, a pass is told positions that assume every draft of the pass before was accepted."""
    if not arguments.get("speculative_config"):
        return {}
    if arguments.get("async_scheduling"):
        raise Refusal(
            "The vllm engine cannot follow speculation with async_scheduling. Leave one of them out."
        )
    return {"async_scheduling": False}


def start(arguments: dict[str, Any], settings: Settings, changed_config: dict[str, Any]) -> Any:
    if os.environ.get(_IN_STEP) != "0":
        raise Refusal(f"The vllm engine needs {_IN_STEP}=0. Leave env.{_IN_STEP} out.")
    tokenizer = tokenizer_path(settings)
    ours: dict[str, Any] = {"model": settings["model"], "worker_extension_cls": _EXTENSION}
    ours |= {"tokenizer": str(tokenizer)} if has_vocabulary(tokenizer) else {"skip_tokenizer_init": True}
    if changed_config:
        ours["hf_overrides"] = {**arguments.get("hf_overrides", {}), **changed_config}
    try:
        return vllm.LLM(**arguments | ours)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise Refusal(
            f"vLLM {vllm.__version__} does not start: {first_line(error)}. Check this side's settings."
        ) from error
