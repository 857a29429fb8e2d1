from __future__ import annotations

from bisect_hooks.core.settings import EngineInfo, Setting

INFO = EngineInfo(
    name="litertlm",
    summary="LiteRT-LM's own loop on a .litertlm: its template, log-probabilities, choices and stops.",
    modules=("litert_lm", "ai_edge_litert"),
    install="pip install 'bisect-cli[litertlm]'",
    settings=(
        Setting("backend", str, "What runs the model. Default: cpu.", ("cpu", "gpu")),
        Setting(
            "activation_data_type",
            str,
            "The format of the arithmetic. Default: float32 on the CPU, float16 on the GPU.",
            ("float32", "float16"),
        ),
        Setting("max_num_tokens", int, "Positions in the KV cache. Default: the bundle's.", minimum=1),
        Setting(
            "format", str, "The weights' format, for the limit: int8, int4/32, ... Default: the graph's."
        ),
    ),
    shows_tensors=False,
)
