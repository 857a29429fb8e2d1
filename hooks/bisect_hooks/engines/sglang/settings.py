from __future__ import annotations

import shutil
import sys

from bisect_hooks.core.settings import EngineInfo, Settings


def _environment(settings: Settings) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "HF_HUB_OFFLINE": "1",  # the model is on disk by now
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",  # SGLang borrows kernels from vLLM
        # Without an address of their own, both open a socket towards a public one to learn it.
        "SGLANG_HOST_IP": "127.0.0.1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


INFO = EngineInfo(
    name="sglang",
    summary="SGLang's offline engine. It takes the arguments of sglang.Engine, such as chunked_prefill_size.",
    modules=("sglang",),
    install="install SGLang for your hardware as its manual says, and name that interpreter with python=PATH",
    own_settings=True,
    environment=_environment,
    # On a GPU it claims nearly all of the memory.
    exclusive=lambda settings: any(map(shutil.which, ("nvidia-smi", "rocm-smi"))),
)
