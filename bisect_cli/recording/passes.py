"""Runs both sides on the same tokens. A trace leads, else A unless it is the reference; the other must follow."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bisect_cli.case.types import Case
from bisect_cli.errors import CaseError
from bisect_cli.judge.recorded import Line, Pair, Recorded
from bisect_cli.judge.results import Letter
from bisect_cli.judge.tokens import first_difference
from bisect_cli.judge.vocabulary import shared_vocabulary
from bisect_cli.progress import Progress, silent
from bisect_cli.recording import requests, trace_prompts, watch
from bisect_cli.recording.related import require_same_size
from bisect_cli.recording.requests import Work
from bisect_cli.recording.sources import Source
from bisect_hooks.core.recording import Job
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import UNWATCHED, Request, Tokens, Watch

CACHE_FREE_TOKENS = 16_384  # a cache-free side prefills once a step, up to about this many tokens


@dataclass(frozen=True)
class Traces:
    a: Trace
    b: Trace

    def of(self, side: Letter) -> Trace:
        return self.a if side == "a" else self.b


class Passes:
    def __init__(self, a: Source, b: Source, case: Case, progress: Progress) -> None:
        self.a, self.b, self.progress, self._options = a, b, progress, case.options
        self.alone = a.live and b.live and a.side.settings == b.side.settings
        b_leads = self.alone or a.side.is_reference or (a.live and not b.live)
        self.leader: Letter = "b" if b_leads else "a"
        self.follower: Letter = "a" if self.leader == "b" else "b"
        recording = self.source(self.leader).recording
        self.prompts = case.prompts or (requests.DEFAULT_PROMPT,)
        if recording:
            self.prompts = trace_prompts.prompts_beside(recording, case.prompts, need_files=a.live or b.live)
        self.all = Work((), ())
        self.work = self.all  # the part of it whose layers are examined
        self._own_ids: dict[Letter, Sequence[Tokens] | None] = {}
        self._last: Traces | None = None
        self.tiles: set[int] = set()  # of a large image, to record besides the usual ones

    def prepare(self) -> None:
        """Tokenize the prompts."""
        self.all = self.work = self._work()

    def part(self, work: Work) -> Passes:
        """The same sides on some of the requests, in silence."""
        part = copy.copy(self)
        part.work, part.progress, part._last = work, silent, None
        return part

    def discard(self, *both: Traces) -> None:
        """Delete traces that these passes made, or a long run fills the disk."""
        for traces in both:
            for side in (self.leader, self.follower):
                if self.source(side).live:
                    shutil.rmtree(traces.of(side).path, ignore_errors=True)

    def source(self, side: Letter) -> Source:
        return self.a if side == "a" else self.b

    def own_ids(self, side: Letter) -> Sequence[Tokens] | None:
        """The prompts as this side tokenizes them. None if it does not."""
        if side not in self._own_ids:
            self._own_ids[side] = self._tokenize(side)
        return self._own_ids[side]

    def _tokenize(self, side: Letter) -> Sequence[Tokens] | None:
        source = self.source(side)
        if source.recording:
            return trace_prompts.own_ids_of(source.recording)
        if not requests.has_text(self.prompts):
            return None
        ids = requests.try_tokenize(source, self.prompts)
        # A made-up prompt of a given length is the leader's ids, whatever text they came from.
        return ids and [
            self.all.prompt_of(line) if p.length else own
            for p, own, line in zip(self.prompts, ids, self.all.lines)
        ]

    def record(self, also: Collection[int] = (), both: bool = True) -> Traces:
        """`also` are more rows to record in full: on B, and with `both` on A too."""
        found: dict[Letter, Trace] = {}
        for side in (self.leader, self.follower):
            if side == "a" and not both and self._last:
                found[side] = self._last.a
                continue
            if side == self.follower:
                require_same_size(self.a.description.spec, self.b.description.spec)
            source = self.source(side)
            self.progress(f"Running {side.upper()}", None)
            chosen = watch.choose(source.description, self.work.requests, self._options.rows, also)
            chosen = chosen if chosen.tiles is None else replace(chosen, tiles=tuple(sorted(self.tiles)))
            found[side] = source.record(self.job(side, chosen, found.get(self.leader)))
            replayable = self.a.description.spec or source.description.spec
            if source.live and replayable and watch.lacks_context(found[side]):
                whole = watch.choose(source.description, self.work.requests, "all")
                found[side] = source.record(self.job(side, whole, found.get(self.leader)))
        self._last = Traces(found["a"], found["b"])
        return self._last

    def record_logits(self) -> Traces:
        found = {self.leader: self.source(self.leader).record(self.job(self.leader, UNWATCHED, None))}
        require_same_size(self.a.description.spec, self.b.description.spec)
        job = self.job(self.follower, UNWATCHED, found[self.leader])
        found[self.follower] = self.source(self.follower).record(job)
        return Traces(found["a"], found["b"])

    def job(self, side: Letter, chosen: Watch, leader: Trace | None) -> Job:
        asked = self.work.requests if leader is None else self.work.following(leader)
        cache_free = _cache_free_steps(asked) if self.alone and side == "a" else None
        return Job(asked, chosen, cache_free=cache_free, temporary=True)

    def pairs(self, traces: Traces, lines: Sequence[Line] = ()) -> list[Pair]:
        found, vocab = [], shared_vocabulary(traces.a, traces.b)
        for line in lines or self.work.lines:
            if steps := self._common_steps(traces, line):
                found.append(
                    Pair(Recorded(traces.a, line, steps, vocab), Recorded(traces.b, line, steps, vocab))
                )
        return found

    def _work(self) -> Work:
        leader, steps = self.source(self.leader), self._options.steps
        if leader.recording is None:
            self.progress("Loading the model", None)
            ids = requests.try_tokenize(leader, self.prompts)
            ids = ids or requests.try_tokenize(self.source(self.follower), self.prompts)
            work = requests.work_for(self.prompts, ids or requests.tokenize(leader, self.prompts), steps)
            return work.fitted_to(leader.description)
        trace_prompts.require_same_prompts(leader.recording, self.prompts)
        steps = steps if leader.description.gives == "text" else None
        work, other = requests.work_of(leader.recording, steps), self.source(self.follower).recording
        if other:
            trace_prompts.require_same_prompts(other, trace_prompts.prompts_of(leader.recording))
            places = [
                [(line.request, line.sequence) for line in w.lines]
                for w in (work, requests.work_of(other, steps))
            ]
            if places[0] != places[1]:
                raise CaseError(
                    "The two traces hold different requests. Record the second with --follow FIRST."
                )
        return work.with_files(self.prompts)

    def _common_steps(self, traces: Traces, line: Line) -> int:
        """Two recordings may have been fed different tokens, and all after the first of those is noise."""
        asked = [trace.request(line.request).alone(line.sequence) for trace in (traces.a, traces.b)]
        if any(one.sequences != (line.prompt,) or one.prompts != asked[0].prompts for one in asked):
            return 0
        fed = [trace.fed(line.request, line.sequence) for trace in (traces.a, traces.b)]
        parted = first_difference(*fed)
        steps = min(*map(len, fed), self._options.steps or len(fed[0]))
        return steps if parted is None else min(steps, parted + 1)


def _cache_free_steps(asked: Sequence[Request]) -> tuple[int, ...]:
    steps = min(request.steps for request in asked)
    longest = max(len(prompt) for request in asked for prompt in request.sequences) + steps
    count = min(max(CACHE_FREE_TOKENS // longest, 3), steps)
    decode_steps = np.linspace(min(1, steps - 1), steps - 1, max(count - 1, 1), dtype=int)
    return tuple(sorted({0, *decode_steps.tolist()}))


def unforced(work: Work, ids: Sequence[Tokens] | None) -> tuple[Request, ...]:
    """The requests as a side would get them if left to itself: on its own ids, choosing its own tokens."""
    if not ids:
        return work.requests
    own = {(line.request, line.sequence): ids[line.number] for line in work.lines}
    return tuple(
        r.with_prompts(tuple(own[r.index, sequence] for sequence in range(len(r.sequences))))
        for r in work.requests
    )
