"""From a side's settings to a started `vllm.LLM`."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import inspect
import os
from pathlib import Path
from typing import Any

import vllm
from transformers import CONFIG_MAPPING
from vllm.platforms import current_platform

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import COMMON, Settings, family, nested
from bisect_hooks.core.spec import Spec
from bisect_hooks.decoder.checkpoint import read_json, require_no_bom
from bisect_hooks.decoder.config import override, read_dequantized_spec, text_config
from bisect_hooks.text.auto import has_vocabulary

_EXTENSION = "bisect_hooks.engines.vllm.extension.Extension"
_SMALLEST_CACHE_BYTES = 256 << 20
# Arguments that we cannot follow, each with the value that switches it off.
_UNSUPPORTED = {
    "speculative_config": None,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "worker_extension_cls": "",
    "watermark_config": None,  # it forces the second model runner
}


def read_config(settings: Settings) -> tuple[Spec, dict[str, Any]]:
    """The Spec as the config means it, and the `hf_overrides` that carry out `config.KEY`."""
    folder = Path(settings["model"])
    if not (folder / "config.json").is_file():
        raise Refusal(f"{folder} has no config.json. Give the vllm engine a checkpoint folder or a hub id.")
    require_no_bom(folder)
    written = read_json(folder / "config.json")
    edited = override(written, family(settings, "config."))
    spec, plain = read_dequantized_spec(edited), text_config(written)
    if edited == plain:
        return spec, {}
    before = _as_parsed(plain)
    changed = {key: value for key, value in _as_parsed(edited).items() if before.get(key) != value}
    return spec, {"text_config": changed} if "text_config" in written else changed


def _as_parsed(config: dict[str, Any]) -> dict[str, Any]:
    """vLLM overrides a config after transformers has parsed it, when `rope_theta` and its like no longer count."""
    kind = config.get("model_type")
    if kind not in CONFIG_MAPPING:
        return config
    try:
        return CONFIG_MAPPING[kind].from_dict(copy.deepcopy(config)).to_dict()
    except Exception as error:  # its validators raise kinds of their own
        raise Refusal(
            f"transformers cannot read the config: {first_line(error)}. Check this side's config settings."
        ) from error


def own_arguments(settings: Settings) -> dict[str, Any]:
    """The keys that are vLLM's own, with `a.b=1` as a table."""
    ours = {setting.key.rstrip(".") for setting in COMMON} - {"model", "dtype"}
    flat = {key: value for key, value in settings.items() if key.split(".")[0] not in ours}
    arguments = nested(flat | family(settings, "engine_args."))
    known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    known |= set(inspect.signature(vllm.LLM.__init__).parameters) - {"self", "kwargs"}
    for key in arguments.keys() - known:
        nearest = difflib.get_close_matches(key, known, 1, 0)[0]
        raise Refusal(f"vLLM {vllm.__version__} has no argument {key}. Did you mean {nearest}?")
    for key, off in _UNSUPPORTED.items():
        if arguments.get(key, off) != off:
            raise Refusal(f"The vllm engine cannot follow a run with {key}. Leave it out.")
    return arguments


def cpu_defaults(arguments: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Left alone on a CPU, vLLM claims nine tenths of the machine's memory, and the other side needs some."""
    given = {"kv_cache_memory_bytes", "gpu_memory_utilization"} & arguments.keys()
    if not current_platform.is_cpu() or given or os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        return {}
    length = arguments.get("max_model_len")
    length = length if isinstance(length, int) and length > 0 else spec.context or 0
    longest = length * len(spec.layers) * 2 * spec.kv_heads * spec.head_dim * 4  # one sequence in float32
    return {"kv_cache_memory_bytes": longest + _SMALLEST_CACHE_BYTES}


def start(arguments: dict[str, Any], settings: Settings, changed_config: dict[str, Any]) -> Any:
    for name in ("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_V2_MODEL_RUNNER"):
        if os.environ.get(name) != "0":
            raise Refusal(f"The vllm engine needs {name}=0. Leave env.{name} out.")
    tokenizer = Path(settings.get("tokenizer", settings["model"]))
    ours: dict[str, Any] = {"worker_extension_cls": _EXTENSION}
    ours |= {"tokenizer": str(tokenizer)} if has_vocabulary(tokenizer) else {"skip_tokenizer_init": True}
    if changed_config:
        ours["hf_overrides"] = {**arguments.get("hf_overrides", {}), **changed_config}
    try:
        return vllm.LLM(**arguments | ours)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise Refusal(
            f"vLLM {vllm.__version__} does not start: {first_line(error)}. Check this side's settings."
        ) from error
