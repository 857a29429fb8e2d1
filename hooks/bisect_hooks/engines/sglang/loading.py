"""From a side's settings to a started `sglang.Engine`."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import is_cpu

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import Settings, tokenizer_path
from bisect_hooks.core.spec import Spec
from bisect_hooks.engines.batched.arguments import own_arguments
from bisect_hooks.engines.sglang.scheduler import run_scheduler
from bisect_hooks.text.auto import has_vocabulary

_SPARE_TOKENS = 4096
# Arguments that we cannot follow, each with the value that switches it off.
_UNSUPPORTED = {
    "speculative_algorithm": None,
    "dllm_algorithm": None,
    "disaggregation_mode": "null",
    "pp_size": 1,
    "dp_size": 1,
    "dcp_size": 1,
    "attn_dp_size": 1,
    "attn_cp_size": 1,
    "nnodes": 1,
    "tokenizer_worker_num": 1,
    "enable_two_batch_overlap": False,
}


def read_arguments(settings: Settings) -> dict[str, Any]:
    known = set(inspect.signature(ServerArgs).parameters) - {"model_path", "tokenizer_path"}
    return own_arguments(settings, f"SGLang {sglang.__version__}", known, _UNSUPPORTED)


def cpu_defaults(arguments: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Left alone on a CPU, SGLang claims most of the machine's memory, and the other side needs some."""
    if arguments.get("device", "cpu" if is_cpu() else None) != "cpu":
        return {}
    defaults: dict[str, Any] = {"device": "cpu"}
    if "mem_fraction_static" not in arguments:
        defaults["max_total_tokens"] = (arguments.get("context_length") or spec.context or 0) + _SPARE_TOKENS
    return {key: value for key, value in defaults.items() if key not in arguments}


def start(
    arguments: dict[str, Any],
    settings: Settings,
    changed_config: dict[str, Any],
    lines: Sequence[Connection],
    scratch: Path,
) -> Any:
    """Each rank takes its end of `lines`."""
    # Without a file to meet in, its processes meet on a port that listens on all interfaces.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (scratch / "meeting").as_uri()
    quiet = {
        "host": "127.0.0.1",
        "nccl_port": 1,  # unused; but with none it looks for a free one, by binding all interfaces
        "sleep_on_idle": True,  # else each rank spins while the other side runs
        "grammar_backend": "none",
    }
    tokenizer = tokenizer_path(settings)
    ours: dict[str, Any] = {"model_path": settings["model"]}
    ours |= {"tokenizer_path": str(tokenizer)} if has_vocabulary(tokenizer) else {"skip_tokenizer_init": True}

    class Followed(Engine):
        run_scheduler_process_func = staticmethod(partial(run_scheduler, tuple(lines)))

    try:
        given = arguments.get("json_model_override_args", {})
        overrides = json.loads(given) if isinstance(given, str) else given
        ours["json_model_override_args"] = json.dumps({**overrides, **changed_config})
        return Followed(**quiet | arguments | ours)
    except (ValueError, TypeError, NotImplementedError, AssertionError) as error:
        raise Refusal(
            f"SGLang {sglang.__version__} does not start: {first_line(error)}. Check this side's settings."
        ) from error
