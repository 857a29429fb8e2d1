"""Puts a checkpoint's weights on the devices, in the side's format, quantised and sharded as asked."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import bfloat16_bits, round_to, widen
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tap import HOST
from bisect_hooks.core.types import Weight
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.decoder.quantize import QUANTIZED, Quantized, dequantize, quantize
from bisect_hooks.engines.jax.ranks import slab_of, whole

# Megatron's split: the first linears of a block by output, the last by input, so that one sum ends the block.
_SHARDED_AXIS = {"q": -2, "k": -2, "v": -2, "gate": -2, "up": -2, "attn_out": -1, "mlp_out": -1}


class Parameters:
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._dtype = settings.get("dtype", "float32")
        self._bits = {"int8": 8, "int4": 4}.get(settings.get("quantize", "none"))
        self._group = settings.get("quantize_group", 32)
        if self._bits == 4 and self._group % 2:
            raise Refusal("int4 packs two values to a byte, so quantize_group must be even.")
        devices = jax.device_count() if jax.process_count() > 1 else 1
        self.mesh = _mesh(
            settings.get("tensor_parallel", devices), checkpoint.spec.heads * checkpoint.spec.head_dim
        )
        self.arrays: dict[int | None, dict[str, Any]] = {}
        self._names: dict[int | None, dict[str, str]] = {}
        for layer in (None, *range(len(checkpoint.spec.layers))):
            stored, placed = checkpoint.weights(layer), {}
            for name, weight in stored.items():
                if id(weight) not in placed:  # a tied head is placed once
                    placed[id(weight)] = self._place(name, weight.values)
            self.arrays[layer] = {name: placed[id(weight)] for name, weight in stored.items()}
            self._names[layer] = {name: weight.name for name, weight in stored.items()}
            jax.block_until_ready(self.arrays[layer])
            checkpoint.release()

    def weights(self, layer: int | None) -> dict[str, Weight]:
        weights = {}
        for name, array in self.arrays[layer].items():
            own = self._names[layer].get(name, name)
            if isinstance(array, Quantized):
                values = round_to(dequantize(np, jax.tree.map(whole, array)), self._dtype)
                weights[name] = Weight(values, f"int{array.bits}/{self._group}", own)
            else:
                weights[name] = Weight(HOST.take(whole(array), None), self._dtype, own, slab=slab_of(array))
        return weights

    def _place(self, name: str, values: np.ndarray) -> Any:
        axis = _SHARDED_AXIS.get(name)
        if self._bits and name in QUANTIZED:
            packed = quantize(widen(values), self._bits, self._group)
            return jax.tree.map(lambda part: self._put(part, axis and axis - 1), packed)
        if self._dtype == "bfloat16":
            bits = values if values.dtype == np.uint16 else bfloat16_bits(values)
            return self._put(bits.view(jnp.bfloat16), axis)
        with np.errstate(over="ignore"):
            return self._put(widen(values).astype(self._dtype, copy=False), axis)

    def _put(self, values: np.ndarray, axis: int | None) -> Any:
        if self.mesh is None:
            return jax.device_put(values)
        axes: list[str | None] = [None] * values.ndim
        if axis is not None and values.shape[axis] % self.mesh.size == 0:
            axes[axis] = "model"
        # `device_put` would send the whole weight between processes, to check that each has the same.
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def _mesh(size: int, width: int) -> Any:
    processes = jax.process_count()
    if size % processes:
        raise Refusal(f"tensor_parallel={size} cannot be shared by {processes} processes. Use a multiple.")
    if size == 1:
        return None
    if width % size:
        raise Refusal(f"tensor_parallel={size} does not divide the heads' {width} channels. Use a divisor.")
    devices = jax.devices() if len(jax.devices()) >= size else jax.devices("cpu")
    own = [[device for device in devices if device.process_index == rank] for rank in range(processes)]
    devices = [device for of_rank in own for device in of_rank[: size // processes]]
    if len(devices) < size:
        raise Refusal(f"tensor_parallel={size} needs that many devices. Set env.JAX_NUM_CPU_DEVICES={size}.")
    return Mesh(np.array(devices), ("model",))
