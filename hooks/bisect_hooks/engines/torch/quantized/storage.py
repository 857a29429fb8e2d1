"""How a quantised weight is stored, in our words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.types import CALIBRATED, NEAREST, Note, Weight

PROBED = Note(
    "weights",
    "Quantised weights were read through their kernels, so one that unpacks wrongly shows as a wrong weight.",
)


@dataclass(frozen=True)
class Storage:
    """Its fields are those of a `Weight`."""

    format: str
    quantizer: str
    input_format: str | None = None
    input_range: tuple[float, float] | None = None

    def of(self, weight: Weight) -> Weight:
        inputs = self.input_format or weight.input_format
        return replace(
            weight,
            format=self.format,
            quantizer=self.quantizer,
            input_format=inputs,
            input_range=self.input_range,
        )


def grid(kind: str, bits: int, group: int | str | None) -> str:
    whole_row = group is None or (isinstance(group, int) and group <= 0)
    return f"{kind}{bits}/{'row' if whole_row else group}"


def block_of(block: Sequence[int], shape: Sequence[int]) -> int | str:
    """The group of a format's name, for a scale that covers `block` of a matrix of that `shape`."""
    rows, columns = block[-2:]
    if rows == 1:
        return "row" if columns >= shape[-1] else columns
    return "tensor" if rows >= shape[-2] and columns >= shape[-1] else f"{rows}x{columns}"


def compressed_grid(arguments: Mapping[str, Any]) -> str:
    """From the arguments of compressed-tensors, for a weight or for activations."""
    kind, strategy = "fp" if arguments.get("type") == "float" else "int", arguments.get("strategy")
    if strategy == "block":
        return grid(kind, arguments["num_bits"], "{}x{}".format(*arguments["block_structure"]))
    return grid(
        kind, arguments["num_bits"], "tensor" if strategy == "tensor" else arguments.get("group_size")
    )


def declared(config: Mapping[str, Any]) -> Storage | None:
    """By a checkpoint's `quantization_config`, for a weight whose own module does not tell."""
    method = config.get("quant_method")
    if method == "fp8":
        block = config.get("weight_block_size")
        return Storage(grid("fp", 8, "{}x{}".format(*block) if block else "tensor"), NEAREST)
    if method == "mxfp4":
        return Storage("fp4/32x1", NEAREST)  # gpt-oss keeps its experts [expert, in, out]
    if method == "compressed-tensors":
        schemes = [
            each["weights"] for each in config.get("config_groups", {}).values() if each.get("weights")
        ]
        if schemes:  # the config does not say how the weights were chosen
            return Storage(compressed_grid(min(schemes, key=lambda each: each["num_bits"])), CALIBRATED)
    bits = config.get("bits") or config.get("w_bit")
    # With act-order, a group's columns lie all over the row.
    group = None if config.get("desc_act") else config.get("group_size")
    return Storage(grid("int", bits, group), CALIBRATED) if type(bits) is int else None


def declared_inputs(config: Mapping[str, Any]) -> str | None:
    """What the kernels of such a checkpoint round their inputs to."""
    if config.get("quant_method") == "fp8":
        return "fp8/row"
    schemes = (each.get("input_activations") for each in config.get("config_groups", {}).values())
    formats = [compressed_grid(scheme) for scheme in schemes if scheme]
    return coarsest(formats) if formats else None
