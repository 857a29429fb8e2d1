from __future__ import annotations

from bisect_hooks.core.devices import gpus_of_jax, jax_environment, jax_takes_a_tpu
from bisect_hooks.core.settings import DTYPES, EngineInfo, Setting, Settings


def _environment(settings: Settings) -> dict[str, str]:
    variables = jax_environment(settings)
    if settings.get("tensor_parallel", 1) > 1:
        variables["JAX_NUM_CPU_DEVICES"] = str(settings["tensor_parallel"])
    return variables


INFO = EngineInfo(
    name="jax",
    summary="The built-in decoder: Llama, Mistral, Mixtral, Qwen 2 and 3, Gemma 1 to 3, Phi-3 and GPT-2.",
    modules=("jax",),
    install="pip install jax",
    settings=(
        Setting("norm_dtype", str, "The format in which norms square and sum. Default: float32.", DTYPES),
        Setting("cache_dtype", str, "The format of the KV cache. Default: dtype.", (*DTYPES, "int8")),
        Setting("cache_length", int, "Slots in the KV cache. Default: enough for the run.", minimum=1),
        Setting("prefill_length", int, "Pad every prompt to this many tokens.", minimum=1),
        Setting("prefill_chunk", int, "Prefill this many tokens at a time. Default: 512.", minimum=1),
        Setting(
            "attention",
            str,
            "default keeps scores in float32, eager rounds them to dtype, sdpa is JAX's own function.",
            ("default", "eager", "sdpa"),
        ),
        Setting("quantize", str, "Quantise the weights of the layers' linears.", ("none", "int8", "int4")),
        Setting("quantize_group", int, "Weights that share one scale. Default: 32.", minimum=2),
        Setting("tensor_parallel", int, "Shard heads and MLPs over this many devices.", minimum=1),
        # It opens a port and calls a host, which a stranger's file must not do unasked.
        Setting("coordinator", str, "HOST:PORT of rank 0, or auto: join jax.distributed.", runs_code=True),
        Setting("processes", int, "How many join the coordinator. Default: the launcher's.", minimum=1),
        Setting("rank", int, "Which of them this is, from 0. Default: the launcher's.", minimum=0),
        Setting("keep_float32", str, "Operations to do in float32 whatever dtype is: 3.attn_norm,*.out"),
        Setting(
            "patch", str, "FILE.py:FUNC, given the loaded model; returns a tap.", runs_code=True, path=True
        ),
    ),
    environment=_environment,
    exclusive=jax_takes_a_tpu,
    gpus=gpus_of_jax,
    loads_again=True,
)
