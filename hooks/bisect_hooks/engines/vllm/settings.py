from __future__ import annotations

import os

from bisect_hooks.core.devices import claims_a_gpu
from bisect_hooks.core.settings import EngineInfo, Setting, Settings, offline_environment


def _environment(settings: Settings) -> dict[str, str]:
    return {
        **offline_environment(),
        # The scheduler runs in step with us, so that a batch is the same batch every time.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind"),
    }


INFO = EngineInfo(
    name="vllm",
    summary="vLLM's offline engine. It takes the arguments of vllm.LLM, such as tensor_parallel_size.",
    modules=("vllm",),
    install="install vLLM for your hardware as its manual says, and name that interpreter with python=PATH",
    settings=(
        Setting("adapter", str, "A LoRA to serve with every request: a hub id or a folder.", path=True),
    ),
    own_settings=True,
    environment=_environment,
    exclusive=claims_a_gpu,
)
