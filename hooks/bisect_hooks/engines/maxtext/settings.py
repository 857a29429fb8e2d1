from __future__ import annotations

from bisect_hooks.core.devices import jax_takes_an_accelerator
from bisect_hooks.core.settings import EngineInfo, Setting, Settings


def _environment(settings: Settings) -> dict[str, str]:
    variables = {}
    if not any(str(value).startswith("gs://") for value in settings.values()):
        variables["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText's own switch: its cloud clients become stubs
    if settings.get("hardware") == "cpu":
        variables["JAX_PLATFORMS"] = "cpu"
    return variables


def _exclusive(settings: Settings) -> bool:
    """A TPU has one owner, and on a GPU JAX takes most of the memory."""
    return settings["hardware"] != "cpu" if "hardware" in settings else jax_takes_an_accelerator(settings)


INFO = EngineInfo(
    name="maxtext",
    summary="MaxText's MaxEngine, on a Hugging Face checkpoint or on your own .yml file and Orbax checkpoint.",
    modules=("maxtext", "jax", "flax", "omegaconf"),
    install=(
        "install MaxText under Python 3.12 (in a clone of bisect-cli, `python scripts/environments.py maxtext` "
        "does it for a CPU), and add -s python=ITS_ENVIRONMENT"
    ),
    settings=(
        Setting("max_prefill_predict_length", int, "Every prompt is padded to this length.", minimum=1),
        Setting("max_target_length", int, "Slots for the padded prompt and the new tokens.", minimum=2),
        Setting("scan_layers", bool, "Run the layers as one compiled loop."),
        Setting("quantize_kvcache", bool, "Quantise the KV cache, as kv_quant_dtype says."),
        Setting("load_parameters_path", str, "An Orbax checkpoint, such as FOLDER/0/items.", path=True),
        Setting("hardware", str, "cpu, gpu or tpu. Default: what JAX finds."),
    ),
    own_settings=True,
    own_files=(".yml",),
    environment=_environment,
    exclusive=_exclusive,
)
