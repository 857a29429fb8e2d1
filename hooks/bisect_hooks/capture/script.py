"""`record`: a trace from inside the user's own script or server."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.capture.destination import new_trace
from bisect_hooks.capture.modules import watching
from bisect_hooks.capture.pieces import whole_numbers
from bisect_hooks.capture.reader import Reader, Tensors, newest_logits, offer, spec_of
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import widen
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.recording import logprob_of
from bisect_hooks.core.tap import Recorder
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Output, Request, Tokens, Watch

MAX_STEPS = 1 << 16  # a recorder is told the steps in advance, and a script does not know them


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    module: Any = None,
    names: Mapping[str, str] | None = None,
    dtype: str | None = None,
    engine: str = "python",
) -> Iterator[Recording]:
    """Write a trace of the steps inside the block. If the block raises, `path` stays as it was.

    `model` is the checkpoint that the weights came from, for the referee. `module` is a torch, NNX or Linen
    module to hook whole, and `names` maps its names to ours. `engine` is what reports call this side.
    """
    settings = {"engine": engine} | ({"dtype": dtype} if dtype else {})
    if model is not None:
        settings["model"] = os.path.abspath(model) if os.path.exists(model) else os.fspath(model)
    reader = Reader(Description(engine, spec_of(settings.get("model"), {})), names or {}, dtype)
    with new_trace(Path(path).resolve()) as folder:
        recording = Recording(TraceWriter(folder), reader, module)
        try:
            yield recording
        finally:
            recording._close()
        recording._finish(settings)


@dataclass
class Step:
    tokens: np.ndarray | None = None
    logprobs: list[float] | None = None
    sampled: bool = False

    def chose(self, token: Any, logprob: Any = None, sampled: bool = False) -> None:
        """The token that comes next; for a batch, one for each sequence.

        `logprob` is needed only without logits. `sampled` says that the token was drawn or forced, and so
        need not be the likeliest.
        """
        self.tokens, self.sampled = whole_numbers(token).reshape(-1), sampled
        if logprob is not None:
            self.logprobs = np.ravel(logprob.tolist() if hasattr(logprob, "tolist") else logprob).tolist()


@dataclass
class _Log:
    request: Request
    steps: list[list[tuple[int, int, float | None]]] = field(default_factory=list)  # own, fed, its logprob


class Recording:
    def __init__(self, writer: TraceWriter, reader: Reader, module: Any) -> None:
        self._writer, self._reader, self._module = writer, reader, module
        spec = reader.describe().spec
        self._watch = Watch(whole=("k" if spec and spec.learned_positions else "k_rope", "v"))
        self._logs: list[_Log] = []
        self._lock = threading.Lock()
        self._open = True

    def request(self, prompt: Any, series: str | None = None) -> Generation:
        """`prompt` is token ids, or a batch of them. Requests that share the model's state name one `series`."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        try:
            batch = [whole_numbers(row) for row in (prompt if np.ndim(prompt[0]) else [prompt])]
        except (ValueError, TypeError, IndexError):
            batch = []
        if not batch or any(row.ndim != 1 or not row.size or row.min() < 0 for row in batch):
            raise Refusal("A request needs the prompt's token ids, such as [1, 415, 5565].")
        sequences: tuple[Tokens, ...] = tuple(tuple(row.tolist()) for row in batch)
        with self._lock:
            log = _Log(Request(len(self._logs), sequences, MAX_STEPS, None, series))
            self._logs.append(log)
        return Generation(self, log, Recorder(self._writer, [log.request], self._watch))

    def _close(self) -> None:
        with self._lock:
            self._open = False

    def _finish(self, settings: dict[str, str]) -> None:
        requests, outputs = [], []
        for log in [log for log in self._logs if log.steps]:
            own, fed, logprobs = zip(*(zip(*sequence) for sequence in zip(*log.steps)))
            requests.append(replace(log.request, steps=len(log.steps), forced=None if fed == own else fed))
            outputs.append(tuple(map(Output, own, logprobs)))
        if not requests:
            raise Refusal("No step was recorded. Run the model inside `with recording.request(ids).step():`.")
        description = self._reader.describe()
        self._writer.finish(Manifest(description, tuple(requests), tuple(outputs), (), settings, self._watch))


class Generation:
    """One request, step by step."""

    def __init__(self, recording: Recording, log: _Log, recorder: Recorder) -> None:
        self._recording, self._log, self._recorder = recording, log, recorder

    @contextlib.contextmanager
    def step(self, positions: Any = None) -> Iterator[Step]:
        """The prefill, or one decode step. A step that raises, or ends after the recording, leaves nothing.

        `positions` [row] or [batch, row] says where the rows are if they are padded, with -1 for padding.
        """
        recording, log, step = self._recording, self._log, Step()
        with watching(recording._module, recording._reader.names) as catch:
            yield step
        lengths = [len(prompt) + len(log.steps) for prompt in log.request.sequences]
        with recording._lock:
            if recording._open and len(log.steps) < MAX_STEPS:
                places = None if positions is None else whole_numbers(positions)
                tensors = recording._reader.read(catch, lengths, places)
                choices = _choices(step, tensors, lengths)
                offer(tensors, self._recorder, log.request.index, len(log.steps))
                self._recorder.logits.clear()
                log.steps.append(choices)


def _choices(step: Step, tensors: Tensors, lengths: list[int]) -> list[tuple[int, int, float | None]]:
    if step.tokens is None or len(step.tokens) != len(lengths) or step.tokens.min() < 0:
        raise Refusal("Before a step ends, call step.chose(token), with one token id for each sequence.")
    if step.logprobs is not None and len(step.logprobs) != len(lengths):
        raise Refusal("step.chose needs one logprob for each sequence: that of the chosen token.")
    choices = []
    for sequence, token in enumerate(step.tokens.tolist()):
        logits = newest_logits(tensors, sequence, lengths[sequence])
        own = int(widen(logits).argmax()) if step.sampled and logits is not None else token
        choices.append((own, token, step.logprobs[sequence] if step.logprobs else logprob_of(logits, token)))
    return choices
