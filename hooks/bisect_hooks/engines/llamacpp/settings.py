from __future__ import annotations

from bisect_hooks.core.settings import EngineInfo, Gpus, Setting

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")

INFO = EngineInfo(
    name="llamacpp",
    summary="A GGUF file on your own build of llama.cpp.",
    modules=("gguf",),
    install="pip install gguf, and a shared build of llama.cpp (conda install -c conda-forge llama.cpp)",
    settings=(
        Setting(
            "library",
            str,
            "A libllama, or a build folder that holds one. Default: the one on this system.",
            runs_code=True,
            path=True,
        ),
        Setting("mmproj", str, "The projector file, for prompts with images.", path=True),
        Setting("flash_attn", bool, "Flash attention, on or off. Default: the build's choice."),
        Setting("cache_type_k", str, "The type of the cached keys. Default: f16.", CACHE_TYPES),
        Setting("cache_type_v", str, "The type of the cached values. Default: f16.", CACHE_TYPES),
        Setting("n_ctx", int, "Cells in the KV cache. Default: enough for the run.", minimum=1),
        Setting("n_batch", int, "Tokens in one call of llama_decode. Default: 2048.", minimum=1),
        Setting("n_ubatch", int, "Tokens in one pass of the graph. Default: 512.", minimum=1),
        Setting("n_gpu_layers", int, "Layers on the GPU; -1 is all. Default: the build's.", minimum=-1),
        Setting("n_threads", int, "CPU threads. Default: half the cores, at most 8.", minimum=1),
        Setting("swa_full", bool, "Keep a full-size cache for sliding-window layers. Default: true."),
        Setting(
            "keep_template_bos",
            bool,
            "Tokenize the chat template's text as it is, though llama.cpp adds a start token too.",
        ),
    ),
    suffixes=(".gguf",),
    gpus=lambda settings: None if settings.get("n_gpu_layers") == 0 else Gpus(None, certain=False),
)
