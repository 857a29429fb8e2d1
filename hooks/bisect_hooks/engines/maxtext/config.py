"""From a side's settings to MaxText's config. What can be refused before its slow import, is."""

from __future__ import annotations

import importlib.util
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from omegaconf import OmegaConf

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import COMMON, Settings, family, nearest_key

Keys = Mapping[str, Any]

# These replace the file's values, which are meant for a training job on a cluster. The user's words still win.
_LOCAL = {
    "skip_jax_distributed_system": True,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "enable_gcp_goodput_metrics": False,
    "monitor_step_time_deviation": False,
    "enable_tensorboard": False,
    "log_config": False,
    "jax_cache_dir": "",  # the worker has one already
}
_OURS = tuple(setting.key for setting in COMMON if setting.key != "dtype")
_MAX_PARENTS = 20
_MAX_VIRTUAL_DEVICES = 256


def package() -> Path:
    spec = importlib.util.find_spec("maxtext")
    assert spec and spec.submodule_search_locations
    return Path(spec.submodule_search_locations[0])


def own_keys(settings: Settings) -> dict[str, Any]:
    """The settings that are MaxText's."""
    if "names" in settings:
        raise Refusal("The maxtext engine has no use for names. Set it for the other side only.")
    families = tuple(key for key in _OURS if key.endswith("."))
    keys = {
        key: value for key, value in settings.items() if key not in _OURS and not key.startswith(families)
    }
    return keys | family(settings, "engine_args.")


def read_file(path: Path) -> dict[str, Any]:
    """The keys of a .yml file, over those of the files that it extends."""
    keys: dict[str, Any] = {}
    for _ in range(_MAX_PARENTS):
        try:
            table = OmegaConf.to_container(OmegaConf.load(path))
            keys = {**table, **keys}
        except Exception as error:  # PyYAML's, OmegaConf's or the system's
            raise Refusal(
                f"{path} cannot be read as MaxText's settings ({reason(error)}). Correct it."
            ) from None
        if "base_config" not in table:
            return keys
        beside = path.parent / str(table["base_config"])
        path = beside if beside.is_file() else package() / "configs" / str(table["base_config"])
    raise Refusal(f"{path} extends itself through base_config. Correct it.")


def initialize(file: Path, keys: Keys) -> Any:
    """MaxText's config: `keys` over the file."""
    written = read_file(file) | dict(keys)
    _check_lengths(written)
    _make_cpu_devices(written)

    from maxtext.configs import pyconfig, types

    known = types.MaxTextConfig.model_fields
    for key in keys:
        if key.partition(".")[0] not in known:
            nearest = nearest_key(key, known)
            raise Refusal(f"MaxText has no setting {key}. Did you mean {nearest}?")
    chosen = {**_LOCAL, **keys, "decode_sampling_strategy": "greedy"}
    if "hardware" not in chosen and chosen["skip_jax_distributed_system"]:
        chosen["hardware"] = jax.default_backend()
    OmegaConf.clear_resolver("oc.env")  # or a stranger's file could put a secret in a path or an address
    nested = OmegaConf.create()
    for key, value in chosen.items():
        OmegaConf.update(nested, key, value)
    # The public function of newer releases answers a bad value by writing under /dev and ending the process.
    parse = getattr(pyconfig, "_initialize_pydantic", pyconfig.initialize_pydantic)
    try:
        return pyconfig.HyperParameters(parse(["", str(file)], **OmegaConf.to_container(nested)))
    except Exception as error:
        raise Refusal(f"MaxText refuses these settings: {reason(error)}") from None


def reason(error: BaseException) -> str:
    """A library's complaint on one line, without the long lists and links that follow it."""
    text = re.sub(r"\[type=.*|For further information.*", "", str(error))
    return " ".join(text.split())[:300] or type(error).__name__


def _check_lengths(keys: Keys) -> None:
    prefill, total = keys.get("max_prefill_predict_length"), keys.get("max_target_length")
    if isinstance(prefill, int) and isinstance(total, int) and not 0 < prefill < total:
        raise Refusal(
            f"max_target_length={total} leaves no room for new tokens after "
            f"max_prefill_predict_length={prefill}. Make it the larger of the two."
        )


def _make_cpu_devices(keys: Keys) -> None:
    """A CPU stands in for as many devices as the mesh names. This has no effect on an accelerator."""
    sizes = [size for key, size in keys.items() if re.fullmatch(r"ici_\w+_parallelism", key)]
    count = math.prod(size for size in sizes if isinstance(size, int) and size > 0)
    by_user = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.environ.get("XLA_FLAGS", "")
    if count > _MAX_VIRTUAL_DEVICES:
        raise Refusal(f"The ici_ settings ask for {count} devices, over the limit of {_MAX_VIRTUAL_DEVICES}.")
    if count > 1 and not by_user:
        jax.config.update("jax_num_cpu_devices", count)
