"""A .tflite as objects, and edited copies of it. The user's file is mapped read-only."""

from __future__ import annotations

import copy
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from bisect_hooks.core.errors import Refusal

_ALIGNMENT = 64
_INLINE_BYTES = 1024  # larger constants follow the flatbuffer, which cannot pass 2 GB
_DEEPEST_COMPOSITE = 8
DAMAGE = (struct.error, ValueError, TypeError, IndexError, KeyError, AttributeError, OverflowError)


def damaged(name: str) -> Refusal:
    return Refusal(f"{name} is cut short or damaged. Download or convert it again.")


def parse(data: memoryview) -> Any:
    """The model, whose buffers are views of `data`. Raises one of `DAMAGE` if a part of it is missing."""
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    return model


def is_weight_store(model: Any) -> bool:
    """Whether it is MediaPipe's .bin, which uses the same schema for named weights alone."""
    return not model.signatureDefs and any(e.name == b"odml.infra.LlmModelType" for e in model.metadata or ())


def indices(values: Any) -> list[int]:
    return [] if values is None else [int(value) for value in values]


def composite_name(operator: Any) -> str | None:
    options = operator.builtinOptions2
    is_composite = isinstance(options, schema.StableHLOCompositeOptionsT)
    return options.name.decode(errors="replace") if is_composite else None


def inlined(model: Any, subgraph: Any, depth: int = 0) -> Any:
    """A copy with each composite replaced by its fallback. The tensors that were there keep their numbers."""
    if depth > _DEEPEST_COMPOSITE:
        raise ValueError("a composite contains itself")
    flat = copy.copy(subgraph)
    flat.tensors, flat.operators = list(subgraph.tensors), []
    for operator in subgraph.operators:
        if composite_name(operator) is None:
            flat.operators.append(operator)
            continue
        inner = inlined(
            model, model.subgraphs[operator.builtinOptions2.decompositionSubgraphIndex], depth + 1
        )
        moved = {-1: -1, **dict(zip(indices(inner.inputs), indices(operator.inputs)))}
        moved |= zip(indices(inner.outputs), indices(operator.outputs))
        for index, tensor in enumerate(inner.tensors):
            if index not in moved:
                moved[index] = len(flat.tensors)
                flat.tensors.append(copy.copy(tensor))
                flat.tensors[-1].name = b"inlined_%d" % moved[index]
        for step in map(copy.copy, inner.operators):
            step.inputs = [moved[index] for index in indices(step.inputs)]
            step.outputs = [moved[index] for index in indices(step.outputs)]
            flat.operators.append(step)
    return flat


def edited(model: Any, inline: bool, negated: Mapping[str, Mapping[str, int]]) -> bytes:
    """The model with more outputs, by signature and then by name: each is minus that tensor.

    The tensor itself will not do: as an output, a norm that only one linear uses comes back from the GPU
    accelerator as zeros. A second user, whose arithmetic is exact, prevents that.
    """
    model = copy.copy(model)
    model.subgraphs, model.signatureDefs = list(model.subgraphs), list(map(copy.copy, model.signatureDefs))
    negation = schema.OperatorCodeT()
    negation.builtinCode = negation.deprecatedBuiltinCode = schema.BuiltinOperator.NEG
    model.operatorCodes = [*model.operatorCodes, negation]
    for signature in model.signatureDefs:
        own = model.subgraphs[signature.subgraphIndex]
        subgraph = model.subgraphs[signature.subgraphIndex] = (
            inlined(model, own) if inline else copy.copy(own)
        )
        subgraph.tensors, subgraph.operators = list(subgraph.tensors), list(subgraph.operators)
        subgraph.outputs, signature.outputs = indices(subgraph.outputs), list(signature.outputs)
        for name, source in negated.get(signature.signatureKey.decode(), {}).items():
            tensor = copy.copy(subgraph.tensors[source])
            operator, entry = schema.OperatorT(), schema.TensorMapT()
            tensor.name = entry.name = name.encode()
            entry.tensorIndex = len(subgraph.tensors)
            operator.opcodeIndex = len(model.operatorCodes) - 1
            operator.inputs, operator.outputs = [source], [entry.tensorIndex]
            subgraph.tensors.append(tensor)
            subgraph.operators.append(operator)
            subgraph.outputs.append(entry.tensorIndex)
            signature.outputs.append(entry)
    return _serialized(model)


def _serialized(model: Any) -> bytes:
    large = {
        n: b.data for n, b in enumerate(model.buffers) if b.data is not None and len(b.data) > _INLINE_BYTES
    }
    placeholder = schema.BufferT()
    placeholder.offset = placeholder.size = 1
    model.buffers = [placeholder if n in large else buffer for n, buffer in enumerate(model.buffers)]
    head = flatbuffer_utils.convert_object_to_bytearray(model)
    packed, parts, end = schema.Model.GetRootAs(head, 0), [head], len(head)
    for number, data in large.items():
        start = end + -end % _ALIGNMENT
        flatbuffer_utils.update_packed_buffer(packed.Buffers(number), start, len(data))
        parts += [bytes(start - end), data]
        end = start + len(data)
    return b"".join([*parts, bytes(_ALIGNMENT)])  # XNNPACK reads a little past a buffer's end
