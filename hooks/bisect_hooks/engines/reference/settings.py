from __future__ import annotations

from bisect_hooks.core.settings import EngineInfo, Setting

INFO = EngineInfo(
    name="reference",
    summary="Stock transformers in float32 on the CPU, with eager attention, and weights that stay on disk.",
    modules=("torch", "transformers"),
    install="pip install torch transformers",
    settings=(Setting("model_class", str, "As on the torch engine."),),
    loads_again=True,
)
