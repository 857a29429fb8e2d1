from __future__ import annotations

from bisect_hooks.core.settings import EngineInfo, Gpus, Setting

INFO = EngineInfo(
    name="mlx",
    summary="Any text model of mlx-lm, through its own generation loop.",
    modules=("mlx.core", "mlx_lm"),
    install='pip install "bisect-cli[mlx]"',
    settings=(
        Setting("prefill_step_size", int, "The most prompt tokens in one pass.", minimum=1),
        Setting("max_kv_size", int, "Rotate the cache, and keep this many positions.", minimum=5),
        Setting("kv_bits", int, "Quantise the cache to this many bits.", minimum=2),
        Setting("kv_group_size", int, "The group size of a quantised cache. Default: 64.", minimum=1),
        Setting(
            "quantized_kv_start", int, "Quantise the cache once it holds this many positions.", minimum=0
        ),
        Setting("q_bits", int, "Quantise the weights after loading, to this many bits.", minimum=2),
        Setting("q_group_size", int, "The group size for q_bits. Default: 64.", minimum=1),
        Setting("trust_remote_code", bool, "Run the model's own code (model_file).", runs_code=True),
        Setting(
            "patch",
            str,
            "FILE.py:FUNC, called with the loaded model before it runs.",
            runs_code=True,
            path=True,
        ),
    ),
    gpus=lambda settings: Gpus(certain=False),
    loads_again=True,
)
