"""Has vLLM serve a side's adapter with every request."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import vllm
from vllm.lora.request import LoRARequest

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.types import Update
from bisect_hooks.modules.adapter_files import open_adapter

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that `max_lora_rank` may be


class ServedAdapter:
    def __init__(self, settings: Settings) -> None:
        self.request, self.kind = None, Update()
        if "adapter" in settings:
            config, _ = open_adapter(Path(settings["adapter"]))
            rank, alpha = config.get("r"), config.get("lora_alpha")
            if not isinstance(rank, int) or not isinstance(alpha, int | float) or rank < 1:
                raise Refusal(
                    f"{settings['adapter']} is no LoRA, and vLLM serves no other adapter. Merge it."
                )
            self.request = LoRARequest("adapter", 1, settings["adapter"])
            self.kind = Update(rank, alpha, alpha / (rank**0.5 if config.get("use_rslora") else rank))

    def defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self.request is None:
            return {}
        if arguments.get("fully_sharded_loras"):
            raise Refusal("The vllm engine cannot follow a run with fully_sharded_loras. Leave it out.")
        rank = next((rank for rank in _RANKS if rank >= self.kind.rank), _RANKS[-1])
        return {key: arguments.get(key, own) for key, own in (("enable_lora", True), ("max_lora_rank", rank))}

    def load(self, llm: Any) -> None:
        if self.request is None:
            return
        try:
            llm.llm_engine.add_lora(self.request)
        except Exception as error:  # a worker's errors arrive as several kinds
            raise Refusal(
                f"vLLM {vllm.__version__} cannot serve {self.request.lora_path}: {first_line(error)}. "
                "Merge the adapter, or change this side's settings."
            ) from error
