"""A graph's constants as weights: dequantised, with the 1 that Gemma adds to its norms taken out again."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bisect_hooks.core.types import Weight
from bisect_hooks.engines.litert.anatomy import Anatomy, Place
from bisect_hooks.engines.litert.architecture import embedding
from bisect_hooks.engines.litert.flatbuffer import indices
from bisect_hooks.engines.litert.graph import DTYPES, Graph, Unfamiliar

_BITS = {"INT8": 8, "INT4": 4, "INT2": 2}
_XNNPACK_INPUT = "uint8/row"  # its integer kernels put each row of a float input on a grid with a zero point


def read_weights(anatomy: Anatomy, layer: int | None, norm_offset: float, on_cpu: bool) -> dict[str, Weight]:
    """One that cannot be read is left out, and the Spec says why."""
    graph, weights = anatomy.graph, {}
    if layer is None:
        with contextlib.suppress(Unfamiliar):
            weights["embed"] = _read(*embedding(anatomy)[:2])
    for (own, name), norm in anatomy.norms.items():
        if own == layer:
            values = np.ones(graph.shape(norm.output)[-1], np.float32)
            with contextlib.suppress(Unfamiliar):
                stored = Weight(values) if norm.weight is None else _read(graph, norm.weight)
                weights[name] = replace(stored, values=values * stored.values.reshape(-1) - norm_offset)
    for (own, name), linear in anatomy.linears.items():
        if own == layer:
            _, matrix, *bias = linear.inputs
            with contextlib.suppress(Unfamiliar):
                weights[name] = _read(graph, matrix, _input_format(graph, matrix, on_cpu))
                if bias and bias[0] >= 0 and (found := _read(graph, bias[0])).values.any():
                    weights[f"{name}.bias"] = found
    return weights


def formats_of(anatomy: Anatomy, on_cpu: bool) -> dict[Place, tuple[str, str | None]]:
    """Of each matrix, without reading it: its format, and what its kernel rounds its input to."""
    graph = anatomy.graph
    found: dict[Place, tuple[str, str | None]] = {}
    with contextlib.suppress(Unfamiliar):
        found[None, "embed"] = _format(*embedding(anatomy)[:2]), None
    for place, linear in anatomy.linears.items():
        with contextlib.suppress(Unfamiliar):
            found[place] = _format(graph, linear.inputs[1]), _input_format(graph, linear.inputs[1], on_cpu)
    return found


def check_readable(anatomy: Anatomy) -> None:
    """Notes, without reading them, the weights that are stored in a way that we do not know."""
    with anatomy.noting():
        _stored(*embedding(anatomy)[:2])
    tensors = [tensor for linear in anatomy.linears.values() for tensor in linear.inputs[1:] if tensor >= 0]
    for tensor in tensors + [norm.weight for norm in anatomy.norms.values() if norm.weight is not None]:
        with anatomy.noting():
            _stored(anatomy.graph, tensor)


def unpack(data: np.ndarray, bits: int) -> np.ndarray:
    """Signed integers, from bytes that hold the first of them in their lowest bits."""
    signed = data.view(np.int8)
    return np.stack([(signed << (8 - bits - low)) >> (8 - bits) for low in range(0, 8, bits)], -1).reshape(-1)


def _stored(graph: Graph, tensor: int) -> tuple[int, np.ndarray]:
    while operator := graph.made_by(tensor, "DEQUANTIZE"):
        tensor = operator.inputs[0]
    data, kind = graph.bytes(tensor), graph.type(tensor)
    if data is None or kind not in (*_BITS, "FLOAT32", "FLOAT16") or graph.tensors[tensor].sparsity:
        raise Unfamiliar(f"weights that are {'outside the file or computed' if data is None else kind}")
    if kind in _BITS and not _has_plain_scales(graph.tensors[tensor].quantization):
        raise Unfamiliar("weights whose scales are neither by row nor by blocks of a row")
    return tensor, data


def _format(graph: Graph, tensor: int) -> str:
    tensor, _ = _stored(graph, tensor)
    if (kind := graph.type(tensor)) not in _BITS:
        return kind.lower()
    blocks = graph.tensors[tensor].quantization.details
    return f"int{_BITS[kind]}/{blocks.blockSize if blocks else 'row'}"


def _input_format(graph: Graph, matrix: int, on_cpu: bool) -> str | None:
    """Behind a DEQUANTIZE operator, the same integers go to a float kernel."""
    return _XNNPACK_INPUT if on_cpu and graph.type(matrix) in _BITS else None


def _has_plain_scales(grid: Any) -> bool:
    if grid is None or not isinstance(grid.details, schema.BlockwiseQuantizationT):
        return grid is not None and grid.details is None and grid.scale is not None
    shape = indices(getattr(grid.details, "blockShape", None))  # older releases have only a size
    return grid.details.blockSize > 0 and shape in ([], [1, grid.details.blockSize])


def _read(graph: Graph, tensor: int, input_format: str | None = None) -> Weight:
    tensor, data = _stored(graph, tensor)
    kind, shape, name = graph.type(tensor), graph.shape(tensor), f"{graph.key} tensor {tensor}"
    if kind not in _BITS:
        return Weight(data.view(DTYPES[kind]).reshape(shape), kind.lower(), name)
    values = unpack(data, _BITS[kind])[: np.prod(shape)].reshape(shape).astype(np.float32)
    grid = graph.tensors[tensor].quantization
    view: np.ndarray  # of the values, with an axis along which the scales run
    if blocks := grid.details:
        view, axes = values.reshape(-1, blocks.blockSize), (-1, 1)
        zeros, scales = graph.constant(blocks.zeroPoints), graph.constant(blocks.scales)
    else:
        view, axes = np.moveaxis(values, grid.quantizedDimension, -1), (1, -1)
        zeros, scales = grid.zeroPoint, grid.scale
    if zeros is not None and np.any(zeros):
        view -= np.reshape(zeros, axes)
    view *= np.reshape(np.asarray(scales, np.float32), axes)
    return Weight(values, _format(graph, tensor), name, input_format)
