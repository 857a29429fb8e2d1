from __future__ import annotations

import os
import shutil
import sys

from bisect_hooks.core.settings import EngineInfo, Settings


def _environment(settings: Settings) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",  # the model is on disk by now
        # Without an address of its own, vLLM opens a socket towards a public one to learn it.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # The scheduler runs in step with us, so that a batch is the same batch every time.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind"),
    }


INFO = EngineInfo(
    name="vllm",
    summary="vLLM's offline engine. It takes the arguments of vllm.LLM, such as tensor_parallel_size.",
    modules=("vllm",),
    install="install vLLM for your hardware as its manual says, and name that interpreter with python=PATH",
    own_settings=True,
    environment=_environment,
    # On a GPU it claims nearly all of the memory.
    exclusive=lambda settings: any(map(shutil.which, ("nvidia-smi", "rocm-smi"))),
)
