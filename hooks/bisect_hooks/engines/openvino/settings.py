from __future__ import annotations

from bisect_hooks.core.settings import CHECKPOINT, EngineInfo, Setting

# Importing OpenVINO reports to Intel, and this is the one variable that stops it.
NO_TELEMETRY = {"CI": "true"}

INFO = EngineInfo(
    name="openvino",
    summary="OpenVINO: an encoder or decoder as .xml, or as .onnx.",
    modules=("openvino", "onnx"),
    install="pip install 'bisect-cli[openvino]'",
    settings=(
        CHECKPOINT,
        Setting("device", str, "CPU, GPU or NPU. Default: CPU."),
        Setting("execution_mode", str, "Whether it may round more, for speed.", ("performance", "accuracy")),
        Setting(
            "cache_dtype",
            str,
            "The format of a stateful model's cache. Default: the device's own, which may be uint8.",
            ("float32", "bfloat16", "float16", "uint8"),
        ),
        Setting("threads", int, "The threads that it may use.", minimum=1),
        # Some name a folder to write to, or one with compiled models to load.
        Setting("properties.", object, "A property of the device, by its own name.", runs_code=True),
    ),
    suffixes=(".xml",),
    environment=lambda settings: NO_TELEMETRY,
)
