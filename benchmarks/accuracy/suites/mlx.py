"""Silent faults of published mlx-lm releases, on tiny checkpoints, with the healthy runs beside them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks.accuracy.context import Context, case, trusted
from benchmarks.accuracy.trial import HEALTHY, Place, Trial, Truth, fault_at
from tests.checkpoints import make_checkpoint
from tests.environments import environment, interpreter

WINDOW = 8  # of the tiny checkpoints
STEPS = 6


def _rope(layer: int) -> Truth:
    """Position 0 is not rotated, so no fault of the frequencies shows there."""
    return fault_at(Place(("prefill",), layer, ("q_rope", "k_rope"), (1,), ("rope",)))


def trials(context: Context) -> Iterator[Trial]:
    python = str(interpreter(environment("mlx")))

    def trial(name: str, model: str, truth: Truth = HEALTHY, length: int = 20, **settings: Any) -> Trial:
        b = {"engine": "mlx", "model": model, "python": python, "dtype": "float32", **settings}
        both = case(trusted(model), b, [context.tokens(length)], STEPS)
        # No other engine quantises as MLX does, so the ratio rule would have no twin.
        return Trial(name, name, both, truth, b["dtype"], baselines="q_bits" not in b)

    def tiny(name: str, family: str, **config: Any) -> str:
        return str(make_checkpoint(context.folder / f"mlx-{name}", family, context.seed, **config))

    llama, gemma3 = context.tiny("llama"), context.tiny("gemma3")
    window = fault_at(Place(("prefill",), 0, ("attn",), (WINDOW,), ("mask",)))
    yield trial("0.32.2: Mistral's window is not applied", context.tiny("mistral"), window)
    yield trial("0.32.2: Mixtral's window is not applied", context.tiny("mixtral"), window)
    newer = tiny("newer", "llama", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    yield trial("0.32.2: Llama ignores rope_parameters", newer, _rope(0))
    exact = fault_at(Place(("prefill",), 0, ("act",), (0,), ("activation",)))
    yield trial("0.32.2: Gemma's GELU is the exact one", context.tiny("gemma"), exact)
    yield trial("0.28.4: Gemma 3 ignores rope_scaling", gemma3, _rope(1), requires="mlx-lm==0.28.4")
    unscaled = tiny("unscaled", "gemma3", rope_scaling=None)
    yield trial("0.26.3: Gemma 3's window mask in prefill", unscaled, window, requires="mlx-lm==0.26.3")

    yield trial("healthy: Gemma 3 in 0.29.1", gemma3, requires="mlx-lm==0.29.1")
    yield trial("healthy: Gemma 3 in chunks", gemma3, prefill_step_size=6)
    yield trial("healthy: Llama in bfloat16", llama, dtype="bfloat16")
    yield trial("healthy: Llama with 8-bit weights", llama, q_bits=8, q_group_size=32)
