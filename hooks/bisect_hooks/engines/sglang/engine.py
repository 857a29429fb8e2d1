"""The sglang engine: SGLang's own scheduler processes, each with a listener of ours beside it."""

from __future__ import annotations

import asyncio
import multiprocessing
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import sglang
import torch

from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.types import Description, Request, Tokens
from bisect_hooks.engines.batched.arguments import read_config
from bisect_hooks.engines.batched.engine import BatchedEngine, Take, default_sampling, penalties, stop_ids
from bisect_hooks.engines.sglang import loading
from bisect_hooks.engines.torch.arrays import format_of
from bisect_hooks.text.auto import Auto

_POLL_SECONDS = 0.005
_FLUSH_SECONDS = 30.0  # for the scheduler to finish a pass that it has run ahead


def load(settings: Settings) -> Engine:
    return SglangEngine(settings)


class SglangEngine(BatchedEngine):
    library, newest_tested = "SGLang", "1.0.1"
    files_used = ("hf_quant_config.json",)

    def __init__(self, settings: Settings) -> None:
        spec, changed_config = read_config(settings)
        arguments = loading.read_arguments(settings)
        defaults = loading.cpu_defaults(arguments, spec)
        self._scratch = tempfile.TemporaryDirectory(prefix="bisect-sglang-")
        self._lines, theirs = zip(*(multiprocessing.Pipe() for _ in range(arguments.get("tp_size", 1))))
        self._failure: Refusal | None = None
        scratch = Path(self._scratch.name)
        try:
            self._engine = loading.start(arguments | defaults, settings, changed_config, theirs, scratch)
        except (RuntimeError, EOFError):  # a rank has ended, and may have said why
            if self._lines[0].poll():
                self._receive(self._lines[0])
            raise
        for line in theirs:
            line.close()
        self._manager = self._engine.tokenizer_manager
        self._sampling = self._manager.model_config.get_default_sampling_params()
        super().__init__(settings, spec, self._describe(settings, defaults))

    def close(self) -> None:
        self._scratch.cleanup()
        self._engine.shutdown()

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """Rows that come meanwhile are of a pass past the last step, or of a run that has failed."""
        self._require_running()
        for line in self._lines:
            line.send((method, arguments))
        replies: dict[Connection, tuple[str, Any]] = {}
        while waiting := [line for line in self._lines if line not in replies]:
            for line in cast(list[Connection], wait(waiting)):
                if (reply := self._receive(line))[0] != "rows":
                    replies[line] = reply
        for kind, value in replies.values():
            if kind == "error":
                raise value
        return [replies[line][1] for line in self._lines]

    def _receive(self, line: Connection) -> tuple[str, Any]:
        kind, value = line.recv()
        if kind == "failure":
            self._failure = Refusal(
                f"SGLang {sglang.__version__} fails with {value}. Check this side's model and settings."
            )
        self._require_running()
        return kind, value

    def _require_running(self) -> None:
        if self._failure:
            raise self._failure

    def _drive(self, request: Request, names: Sequence[str], take: Take) -> None:
        greedy = {
            "temperature": 0,
            "max_new_tokens": request.steps,
            "ignore_eos": True,
            **penalties(self._sampling),
        }

        async def generate() -> None:
            ids = [list(prompt) for prompt in request.sequences]
            answer = asyncio.ensure_future(
                self._engine.async_generate(input_ids=ids, sampling_params=greedy, rid=list(names))
            )
            # A rank sends a pass's rows before its tokens, and waits until they are read.
            while not answer.done():
                await asyncio.wait([answer], timeout=_POLL_SECONDS)
                while ready := cast(list[Connection], wait(self._lines, 0)):
                    take(self._receive(ready[0])[1])
            try:
                answer.result()
            except ValueError as error:
                raise Refusal(f"SGLang refuses the request: {first_line(error)}.") from error

        self._engine.loop.run_until_complete(generate())

    def _empty_prefix_cache(self) -> None:
        self._require_running()
        if not self._engine.loop.run_until_complete(self._manager.flush_cache(_FLUSH_SECONDS)).success:
            raise Refusal("SGLang would not empty its radix cache. Set disable_radix_cache=true.")

    def _own_tokenizer(self) -> Tokenizer:
        return Auto(self._manager.tokenizer)

    def _describe(self, settings: Settings, defaults: dict[str, Any]) -> Description:
        model, info = self._manager.model_config, self._engine.get_server_info()
        chosen = defaults | {"dtype": format_of(model.dtype)}
        for key in ("attention_backend", "page_size", "chunked_prefill_size", "disable_radix_cache"):
            chosen[key] = info[key]
        longest = info["max_req_len"] - 1  # its limit counts the last new token too
        borders = {"page": info["page_size"], "chunk": info["chunked_prefill_size"]}
        return Description(
            engine="sglang",
            dtype=chosen["dtype"],
            device=torch.cuda.get_device_name() if info["device"] == "cuda" else info["device"],
            versions={"sglang": sglang.__version__, "torch": str(torch.__version__)},
            settings={key: value for key, value in chosen.items() if key not in settings},
            stop_ids=self._stop_ids(),
            generation=default_sampling(settings, self._sampling),
            max_length=longest,
            borders={kind: length for kind, length in borders.items() if 1 < (length or 0) < longest},
        )

    def _stop_ids(self) -> Tokens | None:
        """SGLang stops at its tokenizer's end token, and at those of both configs."""
        own = getattr(self._manager.tokenizer, "eos_token_id", None)
        return stop_ids(own, *(self._manager.model_config.hf_eos_token_id or ()))
