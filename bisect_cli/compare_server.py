"""A comparison with a server. It cannot be forced, so it leads, and the trusted side follows its tokens."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from bisect_cli.case.addresses import is_server, shows_tensors
from bisect_cli.case.types import DEFAULT_STEPS, Case, Prompt, Side
from bisect_cli.errors import NoVerdict
from bisect_cli.explain import served_tokens
from bisect_cli.explain.imitation import Imitation
from bisect_cli.explain.served import Measure, earliest, examined, measure, probe_limit
from bisect_cli.explain.served_outcome import Answered, ServedOutcome
from bisect_cli.judge import served
from bisect_cli.judge.logprobs import shared_steps
from bisect_cli.judge.probes import LEAST_ROUNDS, failures, probe_faults
from bisect_cli.judge.results import Finding
from bisect_cli.judge.served import Followed
from bisect_cli.judge.tokens import probe_fault
from bisect_cli.progress import Progress
from bisect_cli.record import requests
from bisect_cli.record.probing import Probing
from bisect_cli.record.runtime import Runtime
from bisect_cli.record.served import Model, Sent, logits_of, sent_to
from bisect_cli.record.sources import Sources
from bisect_cli.record.texts import PROBE
from bisect_cli.report.build.served import write_served_report
from bisect_cli.report.model import Report
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.replies import Reply, ServerDescription
from bisect_hooks.core.types import Tokens
from bisect_hooks.engines.server.base import Server
from bisect_hooks.engines.server.engine import connect

CONCURRENCY_ALONE = 4  # the default for a server that has only itself to be compared with


def compare_server(pool: Pool, case: Case, progress: Progress) -> Report:
    swapped = shows_tensors(case.b)
    case = replace(case, a=case.b, b=case.a) if swapped else case
    alone, batches = (
        case.a.settings == case.b.settings,
        [prompt.batch for prompt in case.prompts if prompt.batch],
    )
    concurrency = case.options.concurrency or max(
        [CONCURRENCY_ALONE if alone else 1, *map(batches.count, batches)]
    )
    concurrency = concurrency if is_server(case.b) else 1

    def reach(side: Side, at_once: int) -> Server:
        if is_server(side):
            return stack.enter_context(connect(side.settings, case.options.timeout, at_once))
        same_weights = case.a.settings.get("model") == case.b.settings.get("model")
        return Runtime(Sources(pool).add(side), same_weights)

    try:
        with ExitStack() as stack:
            progress("Asking the server", None)
            server = reach(case.b, concurrency)
            comparison = _Comparison(case, server, concurrency, swapped, progress)
            if alone:
                return write_served_report(comparison.with_itself())
            if not shows_tensors(case.a):
                return write_served_report(comparison.with_server(reach(case.a, 1)))
            return write_served_report(comparison.with_model(Sources(pool)))
    except Refusal as refusal:
        raise NoVerdict(str(refusal), refused=True) from None


class _Comparison:
    def __init__(
        self, case: Case, server: Server, concurrency: int, swapped: bool, progress: Progress
    ) -> None:
        self._case, self._server, self._concurrency = case, server, concurrency
        self._swapped, self._progress = swapped, progress
        self._prompts: Sequence[Prompt] = case.prompts or (requests.DEFAULT_PROMPT,)
        self._steps = case.options.steps or DEFAULT_STEPS
        self._found: list[Finding | None] = []

    def with_itself(self) -> ServedOutcome:
        sent = [sent_to(self._server, prompt) for prompt in self._prompts]
        replies = self._ask(sent)
        self._found += [served.choice_fault(number, reply) for number, reply in enumerate(replies)]
        own = [Answered(one.ids, reply) for one, reply in zip(sent, replies)]
        return self._outcome(None, own, own, [], Measure(), False)

    def with_server(self, other: Server) -> ServedOutcome:
        sent = [sent_to(self._server, prompt) for prompt in self._prompts]
        first, second, followed = [], [], []
        for number, (prompt, one, reply) in enumerate(zip(self._prompts, sent, self._ask(sent))):
            theirs = sent_to(other, prompt)
            trusted = other.complete(theirs.given, self._steps, cache=False)
            first.append(Answered(theirs.ids, trusted))
            second.append(Answered(one.ids, reply))
            chat, counts = prompt.messages is not None, (trusted.prompt_length, reply.prompt_length)
            if theirs.ids and one.ids and theirs.ids != one.ids:
                self._found.append(served_tokens.ids_fault(number, theirs.ids, one.ids, None, chat, False))
            elif counts[0] and counts[1] and counts[0] != counts[1]:
                self._found.append(served_tokens.count_fault(number, counts[0], counts[1], chat))
            else:
                rows = shared_steps(trusted.choices, reply.choices)
                followed.append(Followed(number, one.ids or (), reply.choices[:rows], trusted.choices[:rows]))
                if not served.choice_fault(number, trusted):
                    self._found.append(served.choice_fault(number, reply))
        said = [rounding for side in (other, self._server) if (rounding := side.description.rounding)]
        coarser = max(said, key=lambda rounding: roundoff(rounding.weights)) if len(said) == 2 else None
        found = measure(examined(followed), None, coarser, self._case.options)
        return self._outcome(
            other.description, first, second, followed, found, all(one.ids for one in first + second)
        )

    def with_model(self, sources: Sources) -> ServedOutcome:
        model = Model(sources.add(self._case.a))
        own = self._tokenize(model)
        written = [requests.text_of(prompt) is not None for prompt in self._prompts]
        sent = [
            sent_to(
                self._server,
                prompt,
                ids,
                None if text or self._server.description.takes_ids else model.text_for(ids),
            )
            for prompt, ids, text in zip(self._prompts, own, written)
        ]
        replies = [model.in_ids(reply) for reply in self._ask(sent, scored=model.source.live)]
        ran = [
            self._ids_run(model, number, *request) for number, request in enumerate(zip(own, sent, replies))
        ]
        self._progress("Running the model on the server's tokens", None)
        if isinstance(self._server, Runtime):
            replies = [
                self._server.with_rivals(model, number, ids, reply) if ids else reply
                for number, (ids, reply) in enumerate(zip(ran, replies))
            ]
        followed = model.follow(
            [(n, ids, reply) for n, (ids, reply) in enumerate(zip(ran, replies)) if ids and reply.choices]
        )
        chosen = examined(followed)
        imitation = Imitation(sources, model.source, chosen, self._progress)
        found = measure(chosen, imitation, self._server.description.rounding, self._case.options)
        for one in chosen:
            if self._prompts[one.number].messages is not None and sent[one.number].ids is None:
                found = served_tokens.blame_template(model, self._server, one, found)
        by_number, penalty = {one.number: one for one in followed}, model.default("repetition_penalty", 1.0)
        for number, reply in enumerate(replies):
            self._found.append(served.choice_fault(number, reply, by_number.get(number), penalty))
            self._found.append(served.stop_fault(number, reply, model.source.description.stop_ids))
        if any(written) and not any(finding and finding.stage == "tokens" for finding in self._found):
            self._found.append(self._probe_tokenizer(model))
        first = self._own_answers(model, own, replies, by_number)
        second = [Answered(one.ids or ids, reply) for one, ids, reply in zip(sent, ran, replies)]
        compared = all(one.ids for one, text in zip(sent, written) if text)
        return self._outcome(model, first, second, followed, found, compared)

    def _tokenize(self, model: Model) -> list[Tokens]:
        if trace := model.source.recording:
            self._prompts = self._case.prompts or requests.prompts_of(trace)
            requests.require_same_prompts(trace, self._prompts)
            work = requests.work_of(trace, self._case.options.steps)
            self._steps = work.requests[0].steps
            self._prompts = [
                p.as_ids(line.prompt) if p.length else p for p, line in zip(self._prompts, work.lines)
            ]
            return [line.prompt for line in work.lines]
        self._progress("Loading the model", None)
        ids = requests.tokenize(model.source, self._prompts)
        return [line.prompt for line in requests.work_for(self._prompts, ids, self._steps).lines]

    def _ask(self, sent: Sequence[Sent], scored: bool = False) -> list[Reply]:
        inputs = [one.given for one in sent]
        self._probing = Probing(self._server, inputs, self._steps, self._concurrency, self._progress)
        self._probing.ask(self._case.options.repeat or 1, scored)
        return [self._probing.usual(number) for number in range(len(sent))]

    def _ids_run(self, model: Model, number: int, own: Tokens, sent: Sent, reply: Reply) -> Tokens | None:
        """The ids that the server ran on, if they can be known, and the model has them."""
        chat, ids = self._prompts[number].messages is not None, sent.ids
        if ids is None and reply.prompt_length not in (None, len(own)):
            ids = served_tokens.likely_ids(model, number, own, reply, model.default("bos_token_id", None))
            if ids is None:
                self._found.append(
                    served_tokens.count_fault(number, len(own), reply.prompt_length or 0, chat)
                )
                return None
        if ids is None:
            return own
        spec = model.source.description.spec
        known = min(ids) >= 0 and (spec is None or max(ids) < spec.vocab)
        self._found.append(
            served_tokens.ids_fault(number, own, ids, model if known else None, chat, self._swapped)
        )
        return ids if known else None

    def _probe_tokenizer(self, model: Model) -> Finding | None:
        if not model.source.live or (theirs := self._server.tokenize(PROBE)) is None:
            return None
        sides = [model.source.runner.encode([PROBE])[0], theirs][:: -1 if self._swapped else 1]
        return probe_fault(sides[0], sides[1], model.pieces(sides[0]), model.pieces(sides[1]))

    def _own_answers(
        self, model: Model, own: Sequence[Tokens], replies: Sequence[Reply], followed: dict[int, Followed]
    ) -> list[Answered]:
        """The model runs again only where, left to itself, it would not have said what the server said."""
        if trace := model.source.recording:
            lines = requests.work_of(trace, None).lines
            return [Answered(line.prompt, trace.output(line.request, line.sequence)) for line in lines]
        answers = {}
        for number, one in followed.items():
            choices = one.expected[one.scored :]
            if (
                one.prompt == own[number]
                and tuple(choice.token for choice in choices) == replies[number].tokens
            ):
                answers[number] = Answered(one.prompt, Reply(choices))
        if parted := [number for number in range(len(own)) if number not in answers]:
            self._progress("Running the model on its own", None)
            outputs, trace = model.generate([own[number] for number in parted], self._steps)
            for index, (number, output) in enumerate(zip(parted, outputs)):
                answers[number] = Answered(own[number], output)
                reply, stops = replies[number], model.source.description.stop_ids or ()
                if not reply.choices and reply.prompt_length in (None, len(own[number])) and model.vocabulary:
                    logits = logits_of(trace, index, 0)
                    self._found.append(
                        served.text_fault(
                            number,
                            len(own[number]),
                            reply.text,
                            output.tokens,
                            logits,
                            model.vocabulary,
                            stops,
                        )
                    )
        return [answers[number] for number in range(len(own))]

    def _outcome(
        self,
        trusted: Model | ServerDescription | None,
        first: Sequence[Answered],
        second: Sequence[Answered],
        followed: Sequence[Followed],
        found: Measure,
        tokens_compared: bool,
    ) -> ServedOutcome:
        limit_of = partial(probe_limit, found=found, threshold=self._case.options.threshold)
        if failures(self._probing.probes(), limit_of):  # then: every time, or now and then?
            self._probing.ask(LEAST_ROUNDS + 1 - (self._case.options.repeat or 1))
        probes = self._probing.probes()
        faults = probe_faults(probes, failures(probes, limit_of), self._server.description.controls_cache)
        second = list(second)
        for finding, probe in faults if found.finding is None else ():
            if probe.variant == 0 and not probe.steps:  # show the reply that went wrong
                odd = trusted.in_ids(probe.got) if isinstance(trusted, Model) else probe.got
                second[finding.request] = replace(second[finding.request], reply=odd)
        findings = [*self._found, found.finding, *(finding for finding, _ in faults)]
        return ServedOutcome(
            self._case,
            self._swapped,
            self._prompts,
            self._steps,
            self._server.description,
            trusted,
            list(zip(first, second)),
            followed,
            found,
            probes,
            earliest(findings, self._case.options.ignore),
            tokens_compared,
        )
