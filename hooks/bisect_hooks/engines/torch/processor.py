"""What a transformers user's processor makes of a prompt, besides its token ids."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from bisect_hooks.core.types import Request


class Processor:
    def __init__(self, path: Path, remote_code: bool) -> None:
        self._path, self._remote_code = path, remote_code

    def inputs(self, request: Request, sequence: int) -> dict[str, np.ndarray]:
        """The model's further arguments for one sequence, each with a batch axis as the processor gives it.

        `input_ids` and the text's `attention_mask` are not among them. A sound's own mask is.
        """
        return {}
