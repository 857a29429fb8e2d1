"""What storing a matrix in a number format honestly costs it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bisect_hooks.core.distance import norms
from bisect_hooks.core.formats import integer_format, quantization_step, roundoff

# Rounding to a grid costs step/sqrt(12) on average. Three times that leaves room for short rows and for
# quantisers that clip or calibrate; swapped nibbles in int4 cost five times more again.
QUANTIZER_MARGIN = 3 / 12**0.5
FLOAT8_STEP = 2.0**-3  # of a value
FLOAT16_GRAIN = 2.0**-24  # the step between float16's subnormals
SCALE_ROUNDING = 0.01  # one scale for a whole matrix may itself be kept in bfloat16


def storage_error(values: np.ndarray, format: str) -> np.ndarray:
    """[row]: the norm of the largest error that storing `values` in `format` honestly gives."""
    integer = integer_format(format)
    if format.startswith("fp8"):
        return QUANTIZER_MARGIN * FLOAT8_STEP * norms(values)
    if integer is not None:
        return QUANTIZER_MARGIN * norms(quantization_step(values, *integer))
    subnormal = FLOAT16_GRAIN * values.shape[1] ** 0.5 if format == "float16" else 0.0
    return 2 * roundoff(format) * norms(values) + subnormal  # twice: some converters truncate


@dataclass(frozen=True)
class CommonFactor:
    """The part of a quantised matrix's error that one factor explains, as a share of the matrix.

    Rounding scatters values. A quantiser that clips also shrinks them a little, but by less than it scatters them.
    So a wrong factor shows here long before any row passes `storage_error`.
    """

    size: float
    allowed: float

    @classmethod
    def of(cls, true_lengths: np.ndarray, lengths: np.ndarray, gaps: np.ndarray) -> CommonFactor:
        """From the norms of the true rows, of the stored rows, and of their differences. One row has none."""
        true, stored, error = (float(np.square(each).sum()) for each in (true_lengths, lengths, gaps))
        if len(lengths) < 2 or not 0 < true < np.inf:
            return cls(0.0, SCALE_ROUNDING)
        size = abs(stored - true - error) / (2 * true)
        scatter = max(error / true - size**2, 0.0) ** 0.5
        return cls(size, max(scatter, SCALE_ROUNDING))

    @property
    def failing(self) -> bool:
        return self.size > self.allowed
