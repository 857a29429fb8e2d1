"""Every `model_type` that both mlx-lm and transformers have, tiny, in float32 and bfloat16."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.accuracy.architectures import CannotBuild, model_types
from benchmarks.accuracy.context import Context, case, trusted
from benchmarks.accuracy.mlx_configs import respelt
from benchmarks.accuracy.tables import scores
from benchmarks.accuracy.trial import HEALTHY, Place, Result, Trial, fault_at
from tests.environments import environment, interpreter

WINDOW = 8  # of the tiny checkpoints
_UNDER_ANOTHER_NAME = ("mistral", "falcon_mamba", "minimax_m2")
_UNRUN = ("cannot load", "only supports float32")
_EXACT_GELU = Place(("prefill",), 0, ("act",), (0,), ("activation",))
_NO_WINDOW = Place(("prefill",), 0, ("attn",), (WINDOW,), ("mask",))
# The faults of mlx-lm 0.32.2, each read in its source. docs/engines/mlx.md says what they are.
_FAULTS = {
    "ernie4_5_moe": Place(("prefill",), 1, ("mlp_out",), None, ("routing",)),
    "gemma": _EXACT_GELU,
    "gemma2": _NO_WINDOW,
    "glm": Place(("prefill",), 0, ("q_rope",), (1,), ("rope",)),
    "granitemoehybrid": Place(("prefill",), 0, ("mamba.norm",), (0,)),
    "jamba": Place(("prefill",), 1, ("mlp_out",), (0,), ("routing",)),
    "mamba2": Place(("prefill",), 0, ("mixer.norm",), (0,)),
    "mistral": _NO_WINDOW,
    "starcoder2": _EXACT_GELU,
}


def trials(context: Context) -> Iterator[Trial]:
    folder = environment("mlx")
    theirs = {path.stem for path in folder.glob("**/site-packages/mlx_lm/models/*.py")}
    # A worker for each model costs more than its trials do.
    where = {} if importlib.util.find_spec("mlx_lm") else {"python": str(interpreter(folder))}
    types = [name for name in model_types() if name in (*theirs, *_UNDER_ANOTHER_NAME)]
    for name in sorted(context.random("types").sample(types, min(context.count(len(types)), len(types)))):
        try:
            model = context.architecture(name)
        except CannotBuild as error:
            print(f"  not built: {name}: {error}", file=sys.stderr)
            continue
        ported = str(respelt(Path(model), context.folder / f"{name}-for-mlx"))
        truth = fault_at(_FAULTS[name]) if name in _FAULTS else HEALTHY
        for format in ("float32",) if name in _FAULTS else ("float32", "bfloat16"):
            b = {"engine": "mlx", "model": ported, "dtype": format, **where}
            kind = "faulty" if name in _FAULTS else f"healthy, {format}"
            yield Trial(
                name, kind, case(trusted(model), b, [context.tokens(12)], 3), truth, format, baselines=False
            )


def table(results: Sequence[Result]) -> str:
    """What mlx-lm does not load, and what MLX cannot run on a CPU, is listed and is not scored."""
    unrun = [result for result in results if any(words in result.said for words in _UNRUN)]
    refused = {result.name: result.said for result in unrun}
    judged = [result for result in results if result not in unrun]
    lines = [f"- {result.name}, {result.format}: {result.said}" for result in judged if not result.right]
    return "\n".join([scores(judged), "", *lines, *(f"- {name}: {said}" for name, said in refused.items())])
