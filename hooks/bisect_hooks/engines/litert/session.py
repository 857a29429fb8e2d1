"""A compiled model and its buffers: one call of a signature at a time, on a KV cache that stays on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import compiled_model as litert

from bisect_hooks.engines.litert.graph import DTYPES, Graph

# Its two default flags, for signed and unsigned integers, and the one that forces float16.
_XNNPACK_FLOAT16 = 0b111
_MASKED = {"float16": -45824.0, "float32": -1e30}  # finite even when a graph adds its own window's mask


def compile_model(data: bytes, accelerator: str, precision: str) -> Any:
    kinds = litert.HardwareAccelerator
    if accelerator == "gpu":
        gpu = litert.GpuOptions(enforce_f32=precision == "float32")
        options = litert.Options(kinds.GPU | kinds.CPU, gpu_options=gpu)
    else:
        cpu = litert.CpuOptions(xnnpack_flags=_XNNPACK_FLOAT16 if precision == "float16" else None)
        options = litert.Options(kinds.CPU, cpu_options=cpu)
    return litert.CompiledModel.from_buffer(data, options=options)


class Embedder:
    """A bundle's separate embedder. It runs on the CPU, as in LiteRT-LM, whatever runs the rest."""

    def __init__(self, data: bytes, graph: Graph) -> None:
        self._data, self._graph = data, graph
        self._model = compile_model(data, "cpu", "float32")
        self._inputs = {
            name: self._model.create_input_buffer_by_name(graph.key, name) for name in graph.inputs
        }
        self._outputs = {
            name: self._model.create_output_buffer_by_name(graph.key, name) for name in graph.outputs
        }

    def row(self, token: int) -> np.ndarray:
        graph = self._graph
        [(given, ids)], [(made, rows)] = graph.inputs.items(), graph.outputs.items()
        self._inputs[given].write(np.array([token], DTYPES[graph.type(ids)]))
        self._model.run_by_name(graph.key, self._inputs, self._outputs)
        return self._outputs[made].read(math.prod(graph.shape(rows)), DTYPES[graph.type(rows)])


class Session:
    def __init__(
        self,
        data: bytes,
        decode: Graph,
        slots: int,
        accelerator: str,
        precision: str,
        embedder: Embedder | None,
    ) -> None:
        self._embedder = embedder
        self._data = data  # the compiled model reads its weights from here
        self.model = compile_model(data, accelerator, precision)
        self.partly_on_cpu = accelerator == "gpu" and not self.model.is_fully_accelerated()
        self._decode, self._slots, self._masked = decode, slots, _MASKED[precision]
        self._buffers: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        names = [name for name in decode.inputs if name in decode.outputs]
        # A call reads one set of caches and writes the other.
        self._cache, self._spare = (
            {name: self.model.create_input_buffer_by_name(decode.key, name) for name in names}
            for _ in range(2)
        )

    def clear(self) -> None:
        for name, buffer in self._cache.items():
            index = self._decode.inputs[name]
            buffer.write(np.zeros(self._decode.shape(index), DTYPES[self._decode.type(index)]))

    def call(self, graph: Graph, tokens: Sequence[int], start: int) -> None:
        """Run `tokens` from position `start`, padded to the signature's length."""
        inputs, outputs = self._buffers_of(graph)
        length = graph.shape(graph.inputs["input_pos"])[-1]
        positions = start + np.arange(length)
        visible = np.arange(self._slots) <= positions[:, None]
        values = {
            "tokens": np.pad(tokens, (0, length - len(tokens))),
            "input_pos": positions,
            "mask": visible,
        }
        if self._embedder:
            values["embeddings"] = np.stack([self._embedder.row(token) for token in values["tokens"]])
        for name, buffer in inputs.items():
            dtype = DTYPES[graph.type(graph.inputs[name])]
            masked = max(self._masked, _MASKED.get(dtype.name, 0))
            value = np.where(visible, 0, masked) if name == "mask" and dtype.kind == "f" else values[name]
            buffer.write(value.astype(dtype))
        self.model.run_by_name(graph.key, inputs | self._cache, outputs | self._spare)
        self._cache, self._spare = self._spare, self._cache

    def read(self, graph: Graph, name: str, tensor: int) -> np.ndarray:
        """An output of that signature's last call."""
        buffer = self._cache.get(name) or self._buffers[graph.key][1][name]
        shape = graph.shape(tensor)
        return buffer.read(math.prod(shape), DTYPES[graph.type(tensor)]).reshape(shape)

    def _buffers_of(self, graph: Graph) -> tuple[dict[str, Any], dict[str, Any]]:
        if graph.key not in self._buffers:
            names: Mapping[str, list[str]] = self.model.get_signature_list()[graph.key]
            inputs = {
                name: self.model.create_input_buffer_by_name(graph.key, name)
                for name in names["inputs"]
                if name not in self._cache
            }
            outputs = {
                name: self.model.create_output_buffer_by_name(graph.key, name)
                for name in names["outputs"]
                if name not in self._cache
            }
            self._buffers[graph.key] = inputs, outputs
        return self._buffers[graph.key]
