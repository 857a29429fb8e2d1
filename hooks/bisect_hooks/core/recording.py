"""One pass of an engine over some requests, written as a trace."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.core.engine import Engine, Replaying, composite_of, not_taken, require_in_vocabulary
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import widen
from bisect_hooks.core.journal import Journal, keeping
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.names import TOWER, label
from bisect_hooks.core.operators import Probe
from bisect_hooks.core.renaming import Renaming
from bisect_hooks.core.sketch import extremes, fingerprint
from bisect_hooks.core.tap import HOST, Arrays, Recorder, Swap, Tap
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Fingerprint, Output, Request, Rows, Shard, Site, Tokens, Watch

# Of the engine that was last recorded. It is held weakly, so that its memory is free before the next model loads.
_FINGERPRINTS: weakref.WeakKeyDictionary[Engine, dict[str, Fingerprint]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Job:
    requests: tuple[Request, ...]
    watch: Watch = Watch()
    swap: str | None = None  # a trace whose rows take the place of the engine's own
    swap_labels: tuple[str, ...] | None = None  # at these tensors only
    swap_names: Renaming = field(default_factory=Renaming)  # under which that trace is read
    own_names: Renaming = field(default_factory=Renaming)  # the same for the engine's own tensors
    replay: Replaying | None = None  # measure that trace at every point, in place of recording
    cache_free: tuple[int, ...] | None = None  # run these steps of forced requests, each as a new prefill
    settings: dict[str, Any] = field(default_factory=dict)  # for the manifest, free of secrets
    redacted: dict[str, Any] = field(default_factory=dict)  # in place of these of `Description.settings`
    launch: str = ""  # for the manifest
    probe: Probe | None = None
    temporary: bool = False  # only this release will read the trace
    journal: Journal | None = None  # of the reference, where it is side A


def record(engine: Engine, job: Job, folder: Path) -> None:
    _check_fit(engine, job.requests)
    with keeping(job.journal) if job.journal else nullcontext():
        if job.replay and job.swap:
            engine.replay(Trace(Path(job.swap)).rename(job.swap_names), job.requests, job.replay, folder)
            return
        _check_taken(engine, job.requests)
        with engine.probing(job.probe, folder) if job.probe else nullcontext():
            _record_run(engine, job, folder)


def _record_run(engine: Engine, job: Job, folder: Path) -> None:
    writer = TraceWriter(folder, engine.rank, engine.ranks, job.launch, job.temporary)
    recorder = Recorder(writer, job.requests, job.watch)
    tap: Tap = (
        recorder
        if job.swap is None
        else Swap(recorder, Trace(Path(job.swap)).rename(job.swap_names), job.swap_labels, job.own_names)
    )
    outputs: dict[int, tuple[Output, ...]] = {}
    for series in _series(job.requests):
        if job.cache_free is None:
            chosen = engine.run(series, job.watch, tap)
        else:
            chosen = [_run_cache_free(engine, request, job, tap) for request in series]
        for request, tokens in zip(series, chosen, strict=True):
            outputs[request.index] = tuple(
                _output(engine, recorder, request, sequence, own) for sequence, own in enumerate(tokens)
            )
        recorder.logits.clear()
    ordered = tuple(outputs[request.index] for request in job.requests)
    weights = {} if job.watch.blind else _fingerprints(engine)
    description = engine.describe()
    description = replace(description, settings={**description.settings, **job.redacted})
    writer.finish(Manifest(description, job.requests, ordered, (), job.settings, job.watch, weights))


def _fingerprints(engine: Engine) -> dict[str, Fingerprint]:
    if engine not in _FINGERPRINTS:
        _FINGERPRINTS.clear()
        _FINGERPRINTS[engine] = _take_fingerprints(engine)
    return _FINGERPRINTS[engine]


def _take_fingerprints(engine: Engine) -> dict[str, Fingerprint]:
    spec, operations = engine.spec(), engine.describe().operations
    layers = dict.fromkeys([None, *range(len(spec.layers) if spec else 0), *(op.layer for op in operations)])
    is_matched = bool(operations) and engine.describe().engine != "reference"  # others are matched with it
    return {
        label(layer, name): replace(
            fingerprint(weight), extremes=extremes(weight.values) if is_matched else ()
        )
        for layer in layers
        for name, weight in engine.weights(layer).items()
    }


def _check_fit(engine: Engine, requests: Sequence[Request]) -> None:
    description = engine.describe()
    vocab = description.spec.vocab if description.spec else None
    for request in requests:
        require_in_vocabulary((*request.sequences, *request.encoder_ids, *(request.forced or ())), vocab)
        longest = max(map(len, request.sequences))
        if description.max_length and longest + request.steps - 1 > description.max_length:
            raise Refusal(
                f"A prompt of {longest} tokens and {request.steps} steps do not fit the {description.max_length} "
                "positions that the cache or the model has. "
                "Shorten the prompt, lower --steps, or raise the setting for the cache's length."
            )


def _check_taken(engine: Engine, requests: Sequence[Request]) -> None:
    for request in requests:
        for sequence in range(len(request.sequences)):
            prompt = composite_of(request, sequence)
            if prompt and (refusal := not_taken(engine, prompt)):
                raise refusal


def _series(requests: Sequence[Request]) -> list[list[Request]]:
    groups: dict[object, list[Request]] = {}
    for request in requests:
        groups.setdefault(request.index if request.series is None else request.series, []).append(request)
    return list(groups.values())


def _output(
    engine: Engine, recorder: Recorder, request: Request, sequence: int, own: Sequence[int]
) -> Output:
    tokens = tuple(int(token) for token in own)[: request.steps]
    if len(tokens) < request.steps:
        raise Refusal(f"The engine stopped after {len(tokens)} of {request.steps} steps. Lower --steps.")
    fed = request.forced[sequence] if request.forced else tokens
    logprobs = tuple(
        logprob_of(recorder.logits.get((request.index, sequence, step)), token)
        for step, token in enumerate(fed)
    )
    tokenizer = engine.tokenizer()
    if tokenizer is None:
        return Output(tokens, logprobs)
    prompt = tuple(tokenizer.pieces(request.sequences[sequence]))
    fed_text = None if fed == tokens else tokenizer.decode(fed)
    return Output(
        tokens, logprobs, tokenizer.decode(tokens), tuple(tokenizer.pieces(tokens)), prompt, fed_text
    )


def logprob_of(logits: np.ndarray | None, token: int) -> float | None:
    if logits is None or token >= len(logits):
        return None
    with np.errstate(all="ignore"):
        shifted = widen(logits) - widen(logits).max()
        return float(shifted[token] - np.log(np.exp(shifted).sum(dtype=np.float64)))


def _run_cache_free(engine: Engine, request: Request, job: Job, tap: Tap) -> list[Tokens]:
    """Any engine's cache-free pass: each step is the prefill of a new request, alone in its batch."""
    assert request.forced is not None and job.cache_free is not None
    chosen = [list(tokens) for tokens in request.forced]
    for sequence, prompt in enumerate(request.sequences):
        for step in job.cache_free:
            so_far = prompt + request.forced[sequence][:step]
            alone = replace(request.alone(sequence), sequences=(so_far,), steps=1, forced=None)
            try:
                chosen[sequence][step] = engine.run([alone], job.watch, _AsStep(tap, sequence, step))[0][0][0]
            except Refusal:
                if step == 0:
                    raise
                break  # longer than the engine can prefill: the referee alone judges the later steps
    return [tuple(tokens) for tokens in chosen]


class _AsStep:
    """The tap that records a lone prefill as a later step of one sequence."""

    replaces = False

    def __init__(self, tap: Tap, sequence: int, step: int) -> None:
        self._tap, self._sequence, self._step = tap, sequence, step

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> Rows | None:
        if site.step == 0 and not (self._step and site.tensor.startswith(TOWER)):
            moved = site._replace(sequence=self._sequence, step=self._step)
            self._tap(moved, positions, values, format, arrays, shard)
        return None
