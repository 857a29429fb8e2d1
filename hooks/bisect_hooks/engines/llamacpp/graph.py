"""Watches llama.cpp's graph through its evaluation callback.

Nodes' names repeat, and change from build to build. Weights' names are fixed by the file, so a node is known by
the weight that it applies, and `embed`, `attn` and `act` as the inputs of such nodes.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_hooks.core.names import label, rename
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Origin, Watch
from bisect_hooks.engines.llamacpp.file import GgufFile
from bisect_hooks.engines.llamacpp.layouts import Tensor
from bisect_hooks.engines.llamacpp.library import Library
from bisect_hooks.engines.llamacpp.weights import Conventions, parse

CALLBACK = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(Tensor), ctypes.c_bool, ctypes.c_void_p)
_BY_NAME = re.compile(r"(l_out|Qcur|Kcur|ffn_moe_out)\w*-(\d+)")
_NAMED = {"l_out": "out", "Qcur": "q_rope", "Kcur": "k_rope", "ffn_moe_out": "mlp_out"}
_INPUTS = {"attn_out": "attn", "mlp_out": "act"}
_DTYPES = {0: np.float32, 1: np.float16}


@dataclass(frozen=True)
class Reading:
    layer: int | None
    tensor: str
    node: Any


# Gets a tensor's rows [row, channel], and the range of the batch's tokens that this pass of the graph runs.
Sink = Callable[[int | None, str, np.ndarray, range], None]


class Graph:
    def __init__(self, library: Library, file: GgufFile, spec: Spec, names: Mapping[str, str]) -> None:
        self._library, self._file, self._names = library, file, names
        self._conventions, self._known = Conventions(file, spec), not spec.unsupported
        self.origins: dict[str, Origin] = {}
        self.callback = CALLBACK(self._on_node)
        self.listen(Watch(), lambda *_: None)

    def listen(self, watch: Watch, sink: Sink) -> None:
        """Before each call of llama_decode."""
        self._watch, self._sink, self._pass = watch, sink, range(0)
        self._wanted: Sequence[Reading] = ()
        self.failure: BaseException | None = None

    def _on_node(self, node: Any, ask: bool, _: object) -> bool:
        """Asked whether a node is wanted before it runs, and called again once a wanted one has."""
        try:
            if ask:
                found = self._identify(node) if self.failure is None else ()
                self._wanted = [reading for reading in found if self._wants(reading)]
                return bool(self._wanted)
            for reading in self._wanted:
                self._deliver(reading)
        except BaseException as error:  # it cannot cross the C frames above us
            self.failure = error
        return not ask

    def _wants(self, reading: Reading) -> bool:
        wanted = any(self._watch.wants(reading.layer, n) for n in self._conventions.parts(reading.tensor))
        return wanted and all(reading.node.contents.ne) and reading.node.contents.type in _DTYPES

    def _identify(self, pointer: Any) -> list[Reading]:
        node = pointer.contents
        op, name = self._library.ggml_op_name(node.op).decode(), _name(pointer)
        if op == "GET_ROWS" and _name(node.src[0]) == "token_embd.weight":
            self._pass = range(self._pass.stop, self._pass.stop + node.ne[1])
        if self._names and (renamed := rename(self._names, name)):
            return [Reading(*renamed, pointer)]
        found = []
        if match := _BY_NAME.fullmatch(name):
            tensor = _NAMED[match[1]]
            if tensor == "out" or (self._known and tensor.endswith("_rope") == (op == "ROPE")):
                found.append(Reading(int(match[2]), tensor, pointer))
        if op in ("MUL_MAT", "MUL", "ADD"):
            found += self._by_weight(pointer, _name(node.src[0 if op == "MUL_MAT" else 1]))
        return found

    def _by_weight(self, pointer: Any, weight: str) -> list[Reading]:
        parsed = parse(weight)
        if parsed is None or parsed[1] in ("embed", "logits"):  # logits are read after any soft cap
            return []
        (layer, tensor, bias), sources, found = parsed, pointer.contents.src, []
        if not self._known and tensor != "final_norm":
            return []
        if not bias and tensor in _INPUTS:
            found.append(Reading(layer, _INPUTS[tensor], sources[1]))
        if not bias and (layer, tensor) == (0, "attn_norm"):
            found.append(Reading(None, "embed", sources[0].contents.src[0]))
        if bias or weight.removesuffix("weight") + "bias" not in self._file.tensors:
            found.append(Reading(layer, tensor, pointer))
        return found

    def _deliver(self, reading: Reading) -> None:
        node = reading.node.contents
        data = np.empty(self._library.ggml_nbytes(reading.node), np.uint8)
        self._library.ggml_backend_tensor_get(reading.node, data.ctypes.data, 0, data.size)
        values: Any = np.ndarray(node.ne[::-1], _DTYPES[node.type], data, 0, node.nb[::-1])
        by_head = reading.tensor in ("q_norm", "k_norm", "q_rope", "k_rope")
        values = values.reshape(-1, node.ne[0] * (node.ne[1] if by_head else 1))
        for tensor, part in self._conventions.undo(reading.tensor, values, 1):
            self.origins.setdefault(label(reading.layer, tensor), Origin(_name(reading.node)))
            self._sink(reading.layer, tensor, part, self._pass)


def _name(pointer: Any) -> str:
    """A tensor that was copied to another backend is named `BACKEND#name#0`."""
    parts = pointer.contents.name.decode(errors="replace").split("#")
    return parts[1] if len(parts) == 3 else parts[0]
