from __future__ import annotations

from bisect_hooks.core.settings import EngineInfo, Setting

INFO = EngineInfo(
    name="server",
    summary="A running server, by its address: vLLM, SGLang, llama-server, Ollama, mlx_lm, any OpenAI API.",
    modules=("httpx",),
    install="pip install httpx",
    settings=(
        # A stranger's file must not choose whom this machine calls, nor which variable it sends.
        Setting("url", str, "The address, with or without /v1.", runs_code=True),
        Setting("served_model", str, "The model's name on the server. Default: its only one."),
        Setting("api_key_env", str, "The environment variable that holds the key to send.", runs_code=True),
        Setting("format", str, "Its weights' format, if it does not say: bfloat16, fp8, int4, Q4_K_M, ..."),
    ),
    needs_model=False,
    shows_tensors=False,
)
