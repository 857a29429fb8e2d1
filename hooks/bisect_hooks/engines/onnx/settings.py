from __future__ import annotations

from bisect_hooks.core.settings import CHECKPOINT, EngineInfo, Setting

OPTIMIZATIONS = ("none", "basic", "extended", "all")
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}

INFO = EngineInfo(
    name="onnx",
    summary="ONNX Runtime: an .onnx encoder or decoder.",
    modules=("onnxruntime", "onnx"),
    install="pip install 'bisect-cli[onnx]'",
    settings=(
        CHECKPOINT,
        Setting("provider", str, "The execution provider, such as cuda or CoreML. Default: cpu."),
        Setting("optimization", str, "How far ONNX Runtime rewrites the graph. Default: all.", OPTIMIZATIONS),
        Setting("threads", int, "The threads that one operator may use.", minimum=1),
        # Some of either kind name a library to load, or a file to write.
        Setting("provider_options.", object, "An option of the execution provider.", runs_code=True),
        Setting("session.", object, "An entry of the session's configuration.", runs_code=True),
    ),
    suffixes=(".onnx",),
    environment=lambda settings: NO_TELEMETRY,
)
