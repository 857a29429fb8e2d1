"""What vLLM mixes into each rank's worker."""

from __future__ import annotations

from typing import Any

from bisect_hooks.engines.batched.rank import Rank
from bisect_hooks.engines.vllm.runners import FirstRunner, SecondRunner


class Extension:
    model_runner: Any

    def bisect_call(self, method: str, *arguments: Any) -> Any:
        if method == "open":
            kind = SecondRunner if hasattr(self.model_runner, "req_states") else FirstRunner
            self._bisect_rank = Rank(kind(self.model_runner))
        return getattr(self._bisect_rank, method)(*arguments)
