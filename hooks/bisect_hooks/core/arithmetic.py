"""What engines share when they declare how a device computes. The fields are those of `types.Description`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypedDict

import numpy as np

from bisect_hooks.core.formats import roundoff

MOST_SPLIT_SUMS = 64
MOST_APPROXIMATION = 1e-3
JAX_DEFAULT_MATMUL = {"gpu": "tf32", "tpu": "bfloat16"}  # by platform: what it rounds float32 matrices to
_TPU_APPROXIMATION = 1e-4  # the tolerance of JAX's own tests of tanh there
_APPROXIMATING_TPUS = re.compile(r"TPU v([2-4]|5 ?(e|lite))")
_TRIED_SIZE = 256  # large enough for the kernel of a prefill


class Declared(TypedDict, total=False):
    """Only what departs from exact float32 is given."""

    matmul: str
    accumulate: str
    norm_accumulate: str
    attention_inputs: str
    convolution: str
    split_sums: int
    approximation: float


def split_roundings(split_sums: int) -> float:
    """In u, what a product loses by adding its parts in its own format. Each addition rounds a growing sum."""
    return split_sums**0.5 / 2 if split_sums > 1 else 0.0


def approximation_on(device_kind: str) -> float:
    """By JAX's name for the device."""
    return _TPU_APPROXIMATION if _APPROXIMATING_TPUS.match(device_kind) else 0.0


def measured_matmul(multiply: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> str:
    """What a device rounds float32 matrices to, where that goes by its model, its driver and a switch."""
    left, right = np.random.default_rng(0).standard_normal((2, _TRIED_SIZE, _TRIED_SIZE), np.float32)
    exact = left.astype(np.float64) @ right
    error = np.linalg.norm(multiply(left, right) - exact) / np.linalg.norm(exact)
    # Rounding both operands costs 0.6 u, and cutting them off 1.6 u.
    return next((name for name in ("bfloat16", "tf32") if error > 0.3 * roundoff(name)), "float32")
