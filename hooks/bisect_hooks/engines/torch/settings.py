from __future__ import annotations

from bisect_hooks.core.settings import EngineInfo, Setting
from bisect_hooks.engines.torch.placement import fills_the_gpus, gpus_of

INFO = EngineInfo(
    name="torch",
    summary="Any model of transformers 4.38 or later: language, vision, speech, embeddings.",
    modules=("torch", "transformers"),
    install="pip install torch transformers",
    settings=(
        Setting("attention", str, "eager, sdpa, flash_attention_2, ... Default: transformers' choice."),
        Setting("cache", str, "default, none, static, or any other cache_implementation."),
        Setting("adapter", str, "A PEFT adapter to run unmerged: a hub id or a folder.", path=True),
        Setting("prefill_chunk", int, "Prefill in passes of this many tokens.", minimum=1),
        Setting("prompt_lookup", int, "Speculate: draft this many tokens from the text so far.", minimum=1),
        Setting("draft", str, "Speculate with this smaller model: a hub id or a folder.", path=True),
        Setting(
            "device", str, "cpu, cuda, cuda:1, mps, ... Default: cpu. For several: engine_args.device_map."
        ),
        Setting(
            "tensor_parallel",
            int,
            "Shard over this many ranks. Default: all that torchrun started.",
            minimum=1,
        ),
        Setting("autocast", str, "Run under torch.autocast with this format.", ("bfloat16", "float16")),
        Setting("compile", object, "torch.compile the model: true, or a backend's name."),
        Setting(
            "model_class",
            str,
            "A class of transformers, or `architectures` for the config's. Default: by the model and the prompts.",
        ),
        Setting("keep_float32", str, "Modules to run in float32 whatever dtype is: lm_head,*.self_attn"),
        Setting(
            "patch",
            str,
            "FILE.py:FUNC, called with the loaded model before it runs.",
            runs_code=True,
            path=True,
        ),
    ),
    exclusive=fills_the_gpus,
    gpus=gpus_of,
    loads_again=True,
)
