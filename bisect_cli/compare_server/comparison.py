"""What every comparison with a server does: it asks, and ends by holding the server to its own replies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from bisect_cli.case.types import DEFAULT_STEPS, Case, Prompt
from bisect_cli.explain.served import Measure, earliest, probe_limit
from bisect_cli.explain.served_outcome import Answered, ServedOutcome
from bisect_cli.judge.probes import LEAST_ROUNDS, failures, probe_faults
from bisect_cli.judge.results import Finding
from bisect_cli.judge.served import Followed, tempted_fault
from bisect_cli.progress import Progress
from bisect_cli.recording import requests
from bisect_cli.recording.probing import Probing
from bisect_cli.recording.served import Model, Sent
from bisect_hooks.core.replies import Reply, ServerDescription
from bisect_hooks.engines.server.base import Server


class Comparison:
    """The server is `case.b` here, even if the user gave it as A."""

    def __init__(
        self, case: Case, server: Server, concurrency: int, swapped: bool, progress: Progress
    ) -> None:
        self.case, self.server, self.swapped, self.progress = case, server, swapped, progress
        self.noun = server.description.noun
        self.prompts: Sequence[Prompt] = case.prompts or (requests.DEFAULT_PROMPT,)
        self.steps = case.options.steps or DEFAULT_STEPS
        self.findings: list[Finding] = []
        self._concurrency = concurrency

    def add(self, finding: Finding | None) -> None:
        if finding:
            self.findings.append(finding)

    def has_fault_in(self, stage: str) -> bool:
        return any(finding.stage == stage for finding in self.findings)

    def has_cause(self, kind: str) -> bool:
        return any(cause.kind == kind for finding in self.findings for cause in finding.causes)

    def ask(self, sent: Sequence[Sent], scored: bool = False) -> list[Reply]:
        """The server's usual reply to each request."""
        inputs = [one.given for one in sent]
        self._probing = Probing(self.server, inputs, self.steps, self._concurrency, self.progress)
        self._probing.ask(self.case.options.repeat or 1, scored)
        return [self._probing.usual(number) for number in range(len(sent))]

    def look_for_penalty(self) -> None:
        """A penalty shows only where it tips a choice, which the user's own requests may never offer."""
        if self.has_fault_in("sampling"):
            return
        for reply in self._probing.temptations():
            if finding := tempted_fault(self.noun, reply):
                self.add(finding)
                return

    def outcome(
        self,
        trusted: Model | ServerDescription | None,
        first: Sequence[Answered],
        second: Sequence[Answered],
        followed: Sequence[Followed],
        found: Measure,
        tokens_compared: bool,
    ) -> ServedOutcome:
        options, description = self.case.options, self.server.description
        limit_of = partial(probe_limit, found=found, threshold=options.threshold)
        if failures(self._probing.probes(), limit_of):  # then: every time, or now and then?
            self._probing.ask(LEAST_ROUNDS + 1 - (options.repeat or 1))
        probes = self._probing.probes()
        faults = probe_faults(self.noun, probes, failures(probes, limit_of), description.controls_cache)
        second = list(second)
        for finding, probe in faults if found.finding is None else ():
            if probe.variant == 0 and not probe.steps:  # show the reply that went wrong
                odd = trusted.in_ids(probe.got) if isinstance(trusted, Model) else probe.got
                second[finding.request] = replace(second[finding.request], reply=odd)
        findings = [*self.findings, found.finding, *(finding for finding, _ in faults)]
        return ServedOutcome(
            case=self.case,
            swapped=self.swapped,
            prompts=self.prompts,
            steps=self.steps,
            server=self.server.description,
            trusted=trusted,
            answers=list(zip(first, second)),
            followed=followed,
            measure=found,
            probes=probes,
            findings=earliest(findings, options.ignore),
            tokens_compared=tokens_compared,
        )
