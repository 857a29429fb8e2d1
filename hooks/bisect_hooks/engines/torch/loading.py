"""From a checkpoint folder to a model, refusing what transformers would load unsafely or wrongly."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.files import require_no_bom, shard_names
from bisect_hooks.core.settings import Settings, family, nested
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.engines.torch import hub_kernels
from bisect_hooks.engines.torch.config import RELEASE, load_config
from bisect_hooks.engines.torch.layout import is_other_modality
from bisect_hooks.engines.torch.model_class import class_for, runs_towers
from bisect_hooks.engines.torch.offloaded import own_offload_folder
from bisect_hooks.engines.torch.quantized.checkpoint import failure_to_load, require_unrotated
from bisect_hooks.engines.torch.ranks import check_sharded, loading_arguments
from bisect_hooks.modules import adapter_files

# What transformers and torch raise over a config, a setting or a file that they cannot use.
_BAD_INPUT = (OSError, ValueError, KeyError, TypeError, ImportError, RuntimeError, AssertionError)
_SHARED_WITH_DRAFT = ("dtype", "device", "attention", "engine_args.trust_remote_code")


class Loaded(NamedTuple):
    model: Any
    unloaded: list[str]  # the weights that transformers did not find, and filled by itself
    unused: list[str]  # the checkpoint's tensors that it passed over


def load_model(settings: Settings, ranks: int = 1) -> Loaded:
    hub_kernels.guard(_engine_args(settings))
    return _load(settings, ranks)


def load_draft(settings: Settings) -> Any:
    """After the side's own model. It is part of that side, so the same code from the hub may run, and no other."""
    shared = {key: settings[key] for key in _SHARED_WITH_DRAFT if key in settings}
    return _load({"model": settings["draft"], **shared}, ranks=1).model


def _load(settings: Settings, ranks: int) -> Loaded:
    folder = Path(settings["model"])
    _check_files(folder)
    transformers.utils.logging.disable_progress_bar()
    device = _device(settings["device"]) if "device" in settings else None
    arguments = {"use_safetensors": True, "trust_remote_code": False, **_engine_args(settings)}
    if device is not None and "device_map" in arguments:
        raise Refusal("device and engine_args.device_map both say where the model goes. Leave one out.")
    if ranks > 1 and not arguments.keys() & {"tp_plan", "distributed_config"}:
        arguments |= loading_arguments(ranks)
    if "dtype" in settings:
        arguments["dtype" if RELEASE >= (4, 56) else "torch_dtype"] = getattr(torch, settings["dtype"])
    try:
        config = load_config(folder, family(settings, "config."), bool(arguments["trust_remote_code"]))
    except Refusal:
        raise
    except Exception as error:  # configs are validated by several libraries, each with errors of its own
        raise _cannot(f"read the config of {folder}", error, "config.json and any config.KEY") from error
    require_unrotated(folder)
    if "attn_implementation" not in arguments:
        _choose_attention(settings.get("attention", "default"), config, arguments)
    if "device_map" in arguments:
        arguments["offload_folder"] = own_offload_folder()
    try:
        model, report = class_for(settings, config).from_pretrained(
            folder, config=config, output_loading_info=True, **arguments
        )
    except (*_BAD_INPUT, AttributeError, IndexError) as error:
        refusal = _cannot(f"load {folder}", error, "the settings, and that config and weights match")
        raise failure_to_load(folder, error) or refusal from error
    missing = sorted(
        key for key in report["missing_keys"] if runs_towers(model, settings) or not is_other_modality(key)
    )
    if ranks > 1:
        check_sharded(model)
    if device is not None:
        model = model.to(device)
    return Loaded(model.eval(), missing, sorted(report["unexpected_keys"]))


def _engine_args(settings: Settings) -> dict[str, Any]:
    """A dot reaches inside a table, but the keys of a `device_map` are modules, with dots of their own."""
    given = family(settings, "engine_args.")
    devices = family(given, "device_map.")
    arguments = nested({key: value for key, value in given.items() if not key.startswith("device_map.")})
    return arguments | ({"device_map": devices} if devices else {})


def _cannot(what: str, error: Exception, check: str) -> Refusal:
    if kernels := hub_kernels.refused():
        return Refusal(f"transformers needs {kernels} here, which is code from the hub. {hub_kernels.ALLOW}")
    if "trust_remote_code" in str(error):
        return Refusal(
            "The model comes with custom code. If you trust it, add -s engine_args.trust_remote_code=true."
        )
    return Refusal(
        f"transformers {transformers.__version__} cannot {what}: {first_line(error)}. Check {check}."
    )


def _choose_attention(attention: str, config: Any, arguments: dict[str, Any]) -> None:
    if attention != "default":
        arguments["attn_implementation"] = attention
        if RELEASE < (4, 46):  # given a config, early releases overlook a request for eager
            config._attn_implementation = attention
    # A name with a slash is a repository on the hub, whose code transformers would fetch and run.
    chosen = arguments.get("attn_implementation", getattr(config, "_attn_implementation", None))
    if "/" in str(chosen):
        raise Refusal(
            f"The attention {chosen} is code from the hub. "
            "To run it, name it as engine_args.attn_implementation."
        )


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except _BAD_INPUT as error:
        raise Refusal(f"torch cannot use the device {name}: {first_line(error)}. Try device=cpu.") from None


def _check_files(folder: Path) -> None:
    if not (folder / "config.json").is_file():
        raise Refusal(f"{folder} has no config.json. Give the folder of a transformers checkpoint.")
    require_no_bom(folder)
    if (folder / adapter_files.CONFIG).is_file():  # transformers loads it by itself
        adapter_files.open_adapter(folder)
    index = folder / "model.safetensors.index.json"
    if index.is_file() and not (folder / "model.safetensors").is_file():
        files = [folder / name for name in shard_names(index)]
    else:
        files = list(folder.glob("model*.safetensors"))
    if not files:
        raise Refusal(
            f"{folder} has no model.safetensors. Pickled weights (.bin, .pt) can run code and are never "
            "opened: convert them to safetensors."
        )
    for file in sorted(files):
        if file.suffix != ".safetensors":
            raise Refusal(f"{index} names {file.name}, which is not safetensors. Convert the checkpoint.")
        TensorFile(file)
