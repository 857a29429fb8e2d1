from __future__ import annotations

from bisect_hooks.core.devices import claims_a_gpu
from bisect_hooks.core.settings import EngineInfo, Settings, offline_environment


def _environment(settings: Settings) -> dict[str, str]:
    # Without an address of its own, SGLang too opens a socket towards a public one.
    return {**offline_environment(), "SGLANG_HOST_IP": "127.0.0.1"}


INFO = EngineInfo(
    name="sglang",
    summary="SGLang's offline engine. It takes the arguments of sglang.Engine, such as chunked_prefill_size.",
    modules=("sglang",),
    install="install SGLang for your hardware as its manual says, and name that interpreter with python=PATH",
    own_settings=True,
    environment=_environment,
    exclusive=claims_a_gpu,
)
