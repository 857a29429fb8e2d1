from __future__ import annotations

from bisect_hooks.core.settings import EngineInfo, Setting

INFO = EngineInfo(
    name="litert",
    summary="LiteRT on the CPU or GPU: a .tflite, or a .task or .litertlm bundle.",
    modules=("ai_edge_litert",),
    install="pip install 'bisect-cli[litert]'",
    settings=(
        Setting("accelerator", str, "What runs the graph. Default: cpu, with XNNPACK.", ("cpu", "gpu")),
        Setting(
            "precision",
            str,
            "The format of the arithmetic. Default: float32 on the CPU, float16 on the GPU.",
            ("float32", "float16"),
        ),
        Setting(
            "inline_composites",
            bool,
            "Replace fused operators, such as odml.rms_norm, by the plain ones that the file gives for them.",
        ),
    ),
    suffixes=(".tflite", ".task", ".litertlm"),
)
