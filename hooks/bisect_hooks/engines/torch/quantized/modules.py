"""Each library's quantised module: how it stores its weight, and that weight, dequantised by the library itself."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.types import CALIBRATED, NEAREST
from bisect_hooks.engines.torch.arrays import PLAIN_FLOATS, format_of
from bisect_hooks.engines.torch.quantized.storage import Storage, block_of, compressed_grid, grid

_PROBE_ROWS = 1024
_UNKNOWN = Storage("int4/row", CALIBRATED)  # about the coarsest that people ship


@dataclass(frozen=True)
class Quantized:
    storage: Storage
    dequantize: Callable[[], torch.Tensor]  # [out, in]
    probed: bool = False  # the weight is what the kernel makes of the identity, so it cannot test the kernel


def recognise(module: Any, dtype: torch.dtype, declared: Storage | None) -> Quantized | None:
    """None for a module that is not quantised. `dtype` is the model's. Parts that do not fit raise ValueError."""
    weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
    if hasattr(weight, "quant_state"):
        return _bitsandbytes_4(module, dtype)
    if hasattr(weight, "SCB"):
        return _bitsandbytes_8(module)
    if type(weight).__module__.startswith("torchao") and hasattr(weight, "dequantize"):
        return _torchao(weight)
    if getattr(getattr(module, "quantization_scheme", None), "weights", None) and _is_plain(weight):
        if hasattr(module, "in_features"):
            _require_count("values", weight.numel(), module.in_features * module.out_features)
        return Quantized(_compressed_storage(module), lambda: module.weight)
    if not isinstance(getattr(module, "in_features", None), int) or _is_plain(weight):
        return None
    if type(module).__module__.startswith("gptqmodel") and hasattr(module, "qweight"):
        return _gptqmodel(module, dtype)
    held = chain(module.parameters(recurse=False), module.buffers(recurse=False))
    if any(not _is_plain(tensor) for tensor in held):
        return _probed(module, dtype, declared or _UNKNOWN)
    return None


def _is_plain(tensor: Any) -> bool:
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    return tensor is not None and tensor.dtype in PLAIN_FLOATS and not (is_subclass and _is_packed(tensor))


def _is_packed(tensor: Any) -> bool:
    """A subclass that is made of other tensors, and is not one that is merely sharded."""
    return hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "placements")


def _bitsandbytes_4(module: Any, dtype: torch.dtype) -> Quantized:
    from bitsandbytes.functional import dequantize_4bit

    state = module.weight.quant_state
    if state is None:
        raise ValueError("it has no scales")
    size = module.in_features * module.out_features
    _require_count("scales", state.absmax.numel(), math.ceil(size / state.blocksize))
    _require_count("bytes", module.weight.numel() * module.weight.element_size(), math.ceil(size / 2))
    # Its blocks run on over the ends of the rows.
    group = "tensor" if module.in_features % state.blocksize else state.blocksize
    # On some CPUs the first pass packs the weight anew, for a kernel in bfloat16 that alone can read it.
    repacks = getattr(module, "support_avx512bf16_for_cpu", False)
    computes_in = torch.bfloat16 if repacks else module.compute_dtype or dtype
    storage = Storage(f"{state.quant_type}/{group}", NEAREST, _if_narrower(dtype, state.dtype, computes_in))

    def dequantize() -> torch.Tensor:
        if getattr(state, "packing_format_for_cpu", False):
            return _times_identity(module, dtype)
        return dequantize_4bit(module.weight.data, state).reshape(module.out_features, module.in_features)

    return Quantized(storage, dequantize)


def _bitsandbytes_8(module: Any) -> Quantized:
    from bitsandbytes.functional import int8_vectorwise_dequant

    scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB  # the first pass moves them
    _require_count("scales", 0 if scales is None else scales.numel(), module.out_features)
    storage = Storage("int8/row", NEAREST, "int8/row")
    return Quantized(storage, lambda: int8_vectorwise_dequant(module.weight.data, scales))


def _require_count(what: str, count: int, due: int) -> None:
    """A kernel would read past the end."""
    if count != due:
        raise ValueError(f"it has {count:,} {what}, not {due:,}")


def _torchao(weight: Any) -> Quantized:
    """Its classes are named for their formats: Int8Tensor, Float8Tensor, NVFP4Tensor, IntxUnpackedToInt8Tensor."""
    name = str(getattr(weight, "target_dtype", None) or type(weight).__name__).lower()
    match = re.search(r"(int|float|fp|nf)(\d)", name)
    kind, bits = (match[1].replace("float", "fp"), int(match[2])) if match else ("int", 4)
    block = getattr(weight, "block_size", None) or weight.shape[-1]
    group = block_of((1, block) if isinstance(block, int) else block, weight.shape)
    inputs = getattr(weight, "act_quant_kwargs", None) or getattr(weight, "activation_quantization", None)
    input_format = None
    if inputs:
        input_format = grid("fp", bits, None) if kind == "fp" else grid("int", 8, None)
    before = getattr(weight, "act_pre_scale", None)  # AWQ's and SmoothQuant's, which multiplies the input

    def dequantize() -> torch.Tensor:
        return weight.dequantize() if before is None else weight.dequantize() * before

    storage = Storage(grid(kind, bits, group if before is None else None), CALIBRATED, input_format)
    return Quantized(storage, dequantize)


def _compressed_storage(module: Any) -> Storage:
    scheme = module.quantization_scheme
    storage = Storage(compressed_grid(scheme.weights.model_dump(mode="json")), CALIBRATED)
    inputs = scheme.input_activations
    if inputs is None:
        return storage
    storage = replace(storage, input_format=compressed_grid(inputs.model_dump(mode="json")))
    if inputs.dynamic is True:
        return storage
    from compressed_tensors.quantization.utils import calculate_range

    low, high = map(float, calculate_range(inputs, "cpu"))
    if (overall := getattr(module, "input_global_scale", None)) is not None:
        scale, zero = torch.finfo(torch.float8_e4m3fn).max / float(overall), 0.0
    else:
        zeros = getattr(module, "input_zero_point", None)
        scale = float(module.input_scale.max())
        zero = 0.0 if zeros is None or inputs.symmetric else float(zeros.float().mean())
    return replace(storage, input_range=((low - zero) * scale, (high - zero) * scale))


def _gptqmodel(module: Any, dtype: torch.dtype) -> Quantized:
    # With act-order, a group's columns lie all over the row.
    order = getattr(module, "g_idx", None)
    scattered = order is not None and bool((order.diff() < 0).any())
    group = None if scattered or module.group_size >= module.in_features else module.group_size
    # Its kernels for a CPU work in bfloat16, whatever the model's format.
    inputs = _if_narrower(dtype, torch.bfloat16 if module.qweight.is_cpu else torch.float16)
    storage = Storage(grid("int", module.bits, group), CALIBRATED, inputs)
    if "aten" not in type(module).__name__.lower() and "TorchLinear" not in type(module).__name__:
        return _probed(module, dtype, storage)  # each other kernel has packed the weight in its own way

    def dequantize() -> torch.Tensor:
        if getattr(module, "linear_mode", None) == "inference":  # and so have these, once they have run
            return _times_identity(module, dtype)
        if hasattr(module, "dequantize_weight"):
            return module.dequantize_weight().T
        return module.awq_weight_dequantize(device=module.qweight.device, dtype=dtype).T

    return Quantized(storage, dequantize)


def _probed(module: Any, dtype: torch.dtype, storage: Storage) -> Quantized:
    if storage.format.startswith("fp8"):  # such kernels round their inputs too
        storage = replace(storage, input_format="fp8/row")
    return Quantized(storage, partial(_times_identity, module, dtype), probed=True)


def identity_in_blocks(width: int, device: torch.device) -> Iterator[torch.Tensor]:
    """The identity matrix, some rows at a time. A kernel that is given it puts out its weight."""
    for ones in torch.arange(width, device=device).split(_PROBE_ROWS):
        yield torch.nn.functional.one_hot(ones, width)


def _times_identity(module: Any, dtype: torch.dtype) -> torch.Tensor:
    width, device = module.in_features, next(chain(module.parameters(), module.buffers())).device
    forward = partial(type(module).forward, module)  # past any hook or adapter
    with _without_bias(module):
        columns = [forward(rows.to(dtype)) for rows in identity_in_blocks(width, device)]
        packed_bias = forward(torch.zeros(1, width, dtype=dtype, device=device))
    return (torch.cat(columns) - packed_bias).T


@contextmanager
def _without_bias(module: Any) -> Iterator[None]:
    """In a narrow format, adding a bias and taking it off again would round a small weight away."""
    bias = getattr(module, "bias", None)
    if not isinstance(bias, torch.Tensor):
        yield
        return
    values, bias.data = bias.data, torch.zeros_like(bias.data)
    try:
        yield
    finally:
        bias.data = values


def _if_narrower(dtype: torch.dtype, *others: torch.dtype) -> str | None:
    narrowest = coarsest(map(format_of, (dtype, *others)))
    return None if narrowest == format_of(dtype) else narrowest
