"""The mistakes of a quantiser or converter, made in one module of a checkpoint's file, whatever its format."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

_CODES = ("qweight", "weight_packed", "_weight_qdata", "blocks", "weight")
_SCALES = ("weight.absmax", "SCB", "weight_scale", "weight_scale_inv", "_weight_scale", "scales")
_ZEROS = ("qzeros", "weight_zero_point")


class NotInThisFormat(Exception):
    pass


class Module:
    """The tensors of one quantised weight, in a checkpoint's table of tensors."""

    def __init__(self, tensors, path, partner, random):
        self.tensors, self.path, self.partner, self.random = tensors, path, partner, random

    def key(self, parts):
        keys = (f"{self.path}{joint}{part}" for part in parts for joint in "._")
        if key := next((key for key in keys if key in self.tensors), None):
            return key
        raise NotInThisFormat

    def change(self, parts, how):
        key = self.key(parts)
        self.tensors[key] = how(self.tensors[key].clone()).contiguous()

    def change_bytes(self, parts, how):
        self.change(parts, lambda values: how(values.view(torch.uint8)).view(values.dtype))

    def require_nibbles(self):
        if self.tensors[self.key(_CODES)].dtype not in (torch.uint8, torch.int32):
            raise NotInThisFormat


def _times(scales, factor):
    if scales.dtype is torch.uint8:  # exponents
        return scales + 1 if factor > 1 else scales - 1
    return (scales.float() * factor).clamp(max=torch.finfo(scales.dtype).max).to(scales.dtype)


def _one_scale(module):
    def doubled(scales):
        flat = scales.view(-1)
        # One of the middle: the largest may not fit its format when doubled, and the smallest may hardly matter.
        middle = flat.float().argsort()[len(flat) // 4 : len(flat) // 2 + 1]
        place = int(module.random.choice(middle))
        flat[place : place + 1] = _times(flat[place : place + 1], 2)
        return scales

    if any(key.startswith(f"{module.path}.weight.nested") for key in module.tensors):
        raise NotInThisFormat
    module.change(_SCALES, doubled)


def _every_scale(module):
    if any(key.startswith(f"{module.path}.weight.nested") for key in module.tensors):
        raise NotInThisFormat
    module.change(_SCALES, lambda scales: _times(scales, 0.5))


def _zero_point(module):
    """One too many, as when a reader of GPTQ's first format meets its second."""

    def raised(packed):
        low, high = ((nibbles + 1).clamp(max=15) for nibbles in (packed & 15, packed >> 4))
        return low | high << 4

    module.change_bytes(_ZEROS, raised)


def _unsigned(module):
    dtype = module.tensors[module.key(_CODES)].dtype
    if dtype not in (torch.int8, torch.int32) or module.key(_CODES).endswith("qdata"):
        raise NotInThisFormat
    module.change_bytes(_CODES, lambda codes: codes ^ (0x80 if dtype is torch.int8 else 0x88))


def _nibbles(module):
    module.require_nibbles()
    module.change_bytes(_CODES, lambda codes: codes << 4 | codes >> 4)


def _bytes(module):
    def reversed_(codes):
        return codes.reshape(-1, 4).flip(1).reshape(codes.shape)

    module.require_nibbles()
    module.change_bytes(_CODES, reversed_)


def _group_size(module):
    """The weight was written in groups of 64, and its header says 128."""

    def doubled(text):
        state = json.loads(bytes(text.tolist()))
        return torch.tensor(list(json.dumps(state | {"blocksize": 128}).encode()), dtype=torch.uint8)

    if any(key.startswith(f"{module.path}.weight.nested") for key in module.tensors):
        raise NotInThisFormat
    module.change(("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"), doubled)
    module.change(_SCALES, lambda scales: scales[: len(scales) // 2])


def _skipped(module):
    """Its scales stay as they were allocated."""
    if module.tensors[module.key(_SCALES)].dtype is torch.uint8:
        raise NotInThisFormat
    module.change(_SCALES, torch.zeros_like)


def _swapped(module):
    for key in [key for key in module.tensors if key.startswith((f"{module.path}.", f"{module.path}_b"))]:
        if not key.endswith("bias"):
            other = key.replace(module.path, module.partner)
            module.tensors[key], module.tensors[other] = module.tensors[other], module.tensors[key]


@dataclass(frozen=True)
class Mistake:
    make: Callable[[Module], None]
    words: tuple[str, ...]  # a right cause has one of these


MISTAKES = {
    "one scale doubled": Mistake(_one_scale, ("wrong scale", "times what")),
    "every scale halved": Mistake(_every_scale, ("wrong scale", "times what")),
    "zero points one off": Mistake(_zero_point, ("zero point",)),
    "signed for unsigned": Mistake(_unsigned, ("zero point",)),
    "nibbles swapped": Mistake(_nibbles, ("nibbles", "packed in")),
    "bytes reversed": Mistake(_bytes, ("packed in",)),
    "another group size": Mistake(_group_size, ("read in groups", "wrong scale")),
    "skipped": Mistake(_skipped, ("all zeros",)),
    "swapped with another layer's": Mistake(_swapped, ("that of layer",)),
}


def rewrite(source, folder, change):
    """A copy of the checkpoint, after `change(tensors)`."""
    with safe_open(Path(source) / "model.safetensors", "pt") as file:
        tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
    change(tensors)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, Path(folder) / "model.safetensors", metadata)
    return str(folder)


def plant(source, folder, mistake, layer, module, random):
    """`module` is a path within the layer, which must not be the last. Raises NotInThisFormat."""
    path, partner = (f"model.layers.{number}.{module}" for number in (layer, layer + 1))
    return rewrite(
        source, folder, lambda tensors: MISTAKES[mistake].make(Module(tensors, path, partner, random))
    )
