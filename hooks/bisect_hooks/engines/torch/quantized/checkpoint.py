"""What a quantised checkpoint's own files say, which transformers may have forgotten by the time it has loaded."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.files import read_json
from bisect_hooks.core.model_files import tensor_sizes, weight_files
from bisect_hooks.engines.torch.layout import is_other_modality

# By `quant_method`: the packages with which transformers loads it.
_PACKAGES = {
    "bitsandbytes": ("bitsandbytes", "accelerate"),
    "torchao": ("torchao", "accelerate"),
    "compressed-tensors": ("compressed-tensors", "accelerate"),
    "gptq": ("gptqmodel", "optimum", "accelerate"),
    "awq": ("gptqmodel", "accelerate"),
    "fp8": ("accelerate",),
    "mxfp4": ("accelerate",),
}
_SCALES = re.compile(r"\.weight_scale(_inv)?$|_scale_inv$|_scales$")
_IN_A_LAYER = re.compile(r"\.(\d+)\.(.+)")


def quantization_config(folder: Path) -> Mapping[str, Any]:
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    text = config.get("text_config")
    found = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if found and not isinstance(found, dict):
        raise Refusal(f"The quantization_config of {folder / 'config.json'} is no table. Download it again.")
    return found or {}


def require_unrotated(folder: Path) -> None:
    if quantization_config(folder).get("transform_config"):
        raise Refusal(
            f"{folder} was rotated before it was quantised, so no tensor of it is like the original's. "
            "Give a checkpoint without a transform_config."
        )


def failure_to_load(folder: Path, error: Exception) -> Refusal | None:
    """What to say when transformers could not load the folder, if it is quantised."""
    method = str(quantization_config(folder).get("quant_method"))
    packages = _PACKAGES.get(method, ())
    if lacking := [name for name in packages if not importlib.util.find_spec(name.replace("-", "_"))]:
        return Refusal(f"{folder} is quantised by {method}, which needs: pip install {' '.join(lacking)}")
    if not quantization_config(folder) or isinstance(error, ImportError) or "trust_remote_code" in str(error):
        return None
    return damaged(folder, first_line(error).partition(". ")[0])


def damaged(folder: Path, reason: str) -> Refusal:
    files = weight_files(folder)
    weights = files[0] if len(files) == 1 else folder / "model.safetensors.index.json"
    return Refusal(
        f"The quantised weights of {weights} do not load as its config.json describes them ({reason}); "
        "if the settings are right, download or quantise the model again."
    )


@dataclass(frozen=True)
class Scaled:
    """The weights that have scales beside them in the files, for those that transformers dequantises as it loads."""

    places: frozenset[tuple[str, str]]

    @classmethod
    def read(cls, folder: Path) -> Scaled:
        owners = (_SCALES.sub("", key) for key in tensor_sizes(folder) if _SCALES.search(key))
        return cls(frozenset(_place(owner) for owner in owners if not is_other_modality(owner)))

    def __contains__(self, path: str) -> bool:
        return not path.endswith("bias") and _place(path.removesuffix(".weight")) in self.places


def _place(path: str) -> tuple[str, str]:
    """The layer, and the module in it. transformers renames the trunk, and stacks the experts."""
    match = _IN_A_LAYER.search(path)
    if match is None:
        return "", path.rpartition(".")[2]
    return match[1], "experts" if ".experts." in path else match[2]
