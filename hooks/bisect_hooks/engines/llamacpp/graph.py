"""Watches llama.cpp's graph through its evaluation callback.

Nodes' names repeat, and change from build to build. Weights' names are fixed by the file, so a node is known by
the weight that it applies, and other tensors as the inputs of such nodes. An architecture of the built-in decoder
gets our names. Any other gets its weights' names, and `match` pairs those with the referee's modules.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bisect_hooks.core.names import STATES, label, rename
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Origin, Watch
from bisect_hooks.engines.llamacpp.file import GgufFile
from bisect_hooks.engines.llamacpp.layouts import Tensor
from bisect_hooks.engines.llamacpp.library import Library
from bisect_hooks.engines.llamacpp.naming import Name
from bisect_hooks.engines.llamacpp.weights import EXPERTS, Conventions, tensor_of
from bisect_hooks.modules.places import INPUT_OF

CALLBACK = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(Tensor), ctypes.c_bool, ctypes.c_void_p)
_BY_NAME = re.compile(rf"(?:\w+_(?=block_out))?(block_out|l_out|Qcur|Kcur|{EXPERTS})\w*-(\d+)")
_NAMED = {"block_out": "out", "l_out": "out", "Qcur": "q_rope", "Kcur": "k_rope"}
_STATE = re.compile(r"cache_([rs])_l(\d+)")
_STATE_OF = {"r": "conv_state", "s": "recurrent_state"}
_BEFORE_A_WEIGHT = ("NORM", "RMS_NORM", "RESHAPE")
_DTYPES = {0: np.float32, 1: np.float16}


@dataclass(frozen=True)
class Reading:
    layer: int | None
    tensor: str
    node: Any
    format: str | None = None  # if it was made in something narrower than its node's type


# Gets a tensor's values [outermost axis, the rest], and the range of the batch's tokens that this pass runs.
Sink = Callable[[Reading, np.ndarray, range], None]


class Graph:
    def __init__(self, library: Library, file: GgufFile, spec: Spec, names: Mapping[str, str]) -> None:
        self._library, self._file, self._spec, self._names = library, file, spec, names
        self._conventions = Conventions(file, spec)
        self._has_block_outs = False  # in such a graph, `l_out` comes before the residual is added
        self.origins: dict[str, Origin] = {}
        self.callback = CALLBACK(self._on_node)
        self.listen(Watch(), lambda *_: None)

    def listen(self, watch: Watch, sink: Sink, embeddings: int = 0) -> None:
        """Before each call of llama_decode. One that has `embeddings` in place of tokens must be one pass."""
        self._watch, self._sink, self._pass = watch, sink, range(embeddings)
        self._before_layers = bool(embeddings)  # this pass has its input, and has used no layer's weight yet
        self._after_gelu = False
        self._wanted: Sequence[Reading] = ()
        self.failure: BaseException | None = None

    def _on_node(self, node: Any, ask: bool, _: object) -> bool:
        """Asked whether a node is wanted before it runs, and called again once a wanted one has."""
        try:
            if ask:
                found = self._identify(node) if self.failure is None else []
                if found and self._after_gelu:  # which the CPU looks up in a table of float16
                    found[0], self._after_gelu = replace(found[0], format="float16"), False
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
        op, name = self._op(pointer), _name(pointer)
        # Newer builds look up a second, unused list of tokens.
        if op == "GET_ROWS" and not self._before_layers and _name(node.src[0]) == "token_embd.weight":
            self._pass, self._before_layers = range(self._pass.stop, self._pass.stop + node.ne[1]), True
        if op in ("UNARY", "GLU") and self._spec.unsupported:
            self._after_gelu |= self._library.ggml_op_desc(pointer) in (b"GELU", b"GEGLU")
        found = self._by_node_name(pointer, op, name)
        if op == "CPY" and (state := _STATE.match(_name(node.src[1]))):
            found.append(Reading(int(state[2]), _STATE_OF[state[1]], pointer))
        if op in ("MUL_MAT", "MUL", "ADD"):
            found += self._by_weight(pointer, op)
        if self._names and (renamed := rename(self._names, name)):
            return [Reading(*renamed, pointer)]
        return found

    def _by_node_name(self, pointer: Any, op: str, name: str) -> list[Reading]:
        match = _BY_NAME.fullmatch(name)
        if match is None or (match[1] == "l_out" and self._has_block_outs):
            return []
        self._has_block_outs |= match[1] == "block_out"
        tensor = _NAMED.get(match[1], EXPERTS if self._spec.unsupported else "mlp_out")
        is_it = tensor == "out" or tensor.endswith("_rope") == (op == "ROPE")
        return [Reading(int(match[2]), tensor, pointer)] if is_it else []

    def _by_weight(self, pointer: Any, op: str) -> list[Reading]:
        weight, operand = pointer.contents.src[:2]
        if op in ("MUL", "ADD"):
            weight, operand = operand, weight
        own = self._file.names.get(_name(weight))
        if own is None or own.role in ("embed", "logits"):  # logits are read after any soft cap
            return []
        tensor, found = tensor_of(own, self._spec), []
        if self._before_layers and own.layer is not None:
            self._before_layers = False
            found.append(Reading(None, "embed", self._input_of_layer(operand)))
        if self._is_module(own, op, weight, operand):
            input = f"{tensor}:input" if self._spec.unsupported else INPUT_OF.get(tensor)
            if op == "MUL_MAT" and input:
                found.append(Reading(own.layer, input, operand))
            if own.bias or _name(weight).removesuffix("weight") + "bias" not in self._file.tensors:
                found.append(Reading(own.layer, tensor, pointer))
        return found

    def _is_module(self, own: Name, op: str, weight: Any, operand: Any) -> bool:
        """Whether the node is a linear, a norm, or the bias of one. Other uses of a weight have no module's border."""
        if op == "MUL_MAT":
            return bool(weight.contents.ne[2] == 1)
        if op == "MUL":
            return self._op(operand).endswith("NORM")
        sources = [_name(source) for source in operand.contents.src[:2] if source]
        is_product = self._op(operand) in ("MUL", "MUL_MAT")
        return own.bias and is_product and _name(weight).removesuffix("bias") + "weight" in sources

    def _input_of_layer(self, operand: Any) -> Any:
        while self._op(operand) in _BEFORE_A_WEIGHT:
            operand = operand.contents.src[0]
        return operand

    def _op(self, pointer: Any) -> str:
        return self._library.ggml_op_name(pointer.contents.op).decode()

    def _deliver(self, reading: Reading) -> None:
        node = reading.node.contents
        data = np.empty(self._library.ggml_nbytes(reading.node), np.uint8)
        self._library.ggml_backend_tensor_get(reading.node, data.ctypes.data, 0, data.size)
        values: Any = np.ndarray(node.ne[::-1], _DTYPES[node.type], data, 0, node.nb[::-1])
        # Tokens are the outermost axis, and heads may lie between them and the channels.
        outermost = next((length for length in node.ne[:0:-1] if length > 1), 1)
        values = values.reshape(1 if len(self._pass) == 1 or reading.tensor in STATES else outermost, -1)
        for tensor, part in self._conventions.undo(reading.tensor, values, 1):
            self.origins.setdefault(label(reading.layer, tensor), Origin(_name(reading.node)))
            self._sink(replace(reading, tensor=tensor), part, self._pass)


def _name(pointer: Any) -> str:
    """A tensor that was copied to another backend is named `BACKEND#name#0`."""
    parts = pointer.contents.name.decode(errors="replace").split("#")
    return parts[1] if len(parts) == 3 else parts[0]
