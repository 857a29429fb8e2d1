"""The faulty operation as plain arrays: enough to test a fix without the model."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.faults import Fault, FaultContext, WeightContext
from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import CACHES, in_order
from bisect_hooks.core.wire import to_json

MOST_ROWS = 16
MOST_BYTES = 10_000_000  # an array that would go past this is left out, and the last ones matter least


def culprit_files(fault: Fault) -> tuple[dict[str, bytes], list[str]]:
    """The files by name, and the names of those that did not fit."""
    context, files, left_out = fault.context, {}, []
    if context is None:
        return {}, []
    if context.spec:
        files["culprit/spec.json"] = json.dumps(to_json(context.spec)).encode()
    for name, array in _operation(context) if isinstance(context, FaultContext) else _weight(context):
        path = f"culprit/{name}.npy"
        if array.nbytes + sum(map(len, files.values())) > MOST_BYTES:
            left_out.append(path)
            continue
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        files[path] = buffer.getvalue()
    return files, left_out


def _operation(context: FaultContext) -> Iterator[tuple[str, np.ndarray]]:
    compared = context.compared
    failing = np.flatnonzero(compared.failing)
    failing = failing[np.lexsort((compared.positions[failing], compared.steps[failing]))]
    most = int(np.clip(MOST_BYTES // 8 // compared.actual[0].nbytes, 1, MOST_ROWS))
    rows = failing[:most]
    for name in ("expected", "actual", "positions", "steps", "allowances"):
        yield name, getattr(compared, name)[rows]

    order = ["in", *in_order([*(name for name in context.tensors if name != "in"), compared.tensor])]
    for name in reversed(order[: order.index(compared.tensor)]):
        if name in context.tensors and len(context.tensors[name]) == len(compared.positions):
            yield f"inputs/{_file_name(name)}", np.asarray(context.tensors[name])[rows]
    if compared.tensor in ("attn", *CACHES) and len(rows):
        for name, history in (("keys", context.keys), ("values", context.values)):
            if history and history.width:
                held = history.at(int(compared.steps[rows].max()))
                yield f"inputs/{name}", held[: compared.positions[rows].max() + 1]
    for name, weight in context.weights.items():
        if name.partition(".")[0] == compared.tensor:
            yield f"weights/{_file_name(name)}", widen(weight.values)


def _weight(context: WeightContext) -> Iterator[tuple[str, np.ndarray]]:
    for name, weights in (("expected", context.reference), ("actual", context.actual)):
        if context.name in weights:
            values = np.atleast_1d(weights[context.name].values)
            yield name, widen(values[: max(MOST_BYTES // 16 // max(values[0].size, 1), 1)])


def _file_name(tensor: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", tensor)[:80]
