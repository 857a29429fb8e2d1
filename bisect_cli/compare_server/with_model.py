"""A server against a model or its trace: the prompt's tokens, then the log-probabilities, then the tokens chosen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bisect_cli.case.types import Prompt
from bisect_cli.compare_server.comparison import Comparison
from bisect_cli.explain.imitation import Imitation
from bisect_cli.explain.served import examined, measure
from bisect_cli.explain.served_outcome import Answered, ServedOutcome
from bisect_cli.explain.served_tokens import blame_template, count_fault, ids_fault, likely_ids
from bisect_cli.judge.results import Finding
from bisect_cli.judge.served import Followed, choice_fault, stop_fault, text_fault, unsteady_fault
from bisect_cli.judge.tokens import probe_fault
from bisect_cli.recording import requests, trace_prompts
from bisect_cli.recording.runtime import Runtime
from bisect_cli.recording.served import Model, Sent, logits_of, sent_to
from bisect_cli.recording.sources import Sources
from bisect_cli.recording.texts import PROBE
from bisect_hooks.core.replies import Reply
from bisect_hooks.core.types import Tokens
from bisect_hooks.engines.server.base import Server


def with_model(comparison: Comparison, sources: Sources) -> ServedOutcome:
    server, noun = comparison.server, comparison.noun
    model = Model(sources.add(comparison.case.a))
    own = _tokenize(comparison, model)
    sent = [_send(server, model, prompt, ids) for prompt, ids in zip(comparison.prompts, own)]
    replies = [model.in_ids(reply) for reply in comparison.ask(sent, scored=model.source.live)]
    ran = [_ids_run(comparison, model, number, *one) for number, one in enumerate(zip(own, sent, replies))]

    comparison.progress(f"Running the model on {noun}'s tokens", None)
    asked = []
    for number, ids in enumerate(ran):
        if ids and isinstance(server, Runtime):
            replies[number] = server.with_rivals(model, number, ids, replies[number])
            comparison.add(unsteady_fault(noun, number, len(ids), server.odd_steps.get(ids, ())))
        if ids and replies[number].choices:
            asked.append((number, ids, replies[number]))
    followed = model.follow(asked)
    chosen = examined(followed)
    imitation = Imitation(noun, sources, model.source, chosen, comparison.progress)
    found = measure(chosen, imitation, server.description.rounding, comparison.case.options)
    for one in chosen:
        if comparison.prompts[one.number].messages is not None and sent[one.number].ids is None:
            found = blame_template(model, server, one, found)

    by_number = {one.number: one for one in followed}
    if not comparison.has_cause("flaky"):  # else a choice that was passed over says nothing of the sampler
        _judge_sampling(comparison, model, replies, by_number)
    written = [one for one, prompt in zip(sent, comparison.prompts) if requests.text_of(prompt) is not None]
    if written and not comparison.has_fault_in("tokens"):
        comparison.add(_probe_tokenizer(comparison, model))
    first = _own_answers(comparison, model, own, replies, by_number)
    second = [Answered(one.ids or ids, reply) for one, ids, reply in zip(sent, ran, replies)]
    return comparison.outcome(model, first, second, followed, found, all(one.ids for one in written))


def _tokenize(comparison: Comparison, model: Model) -> list[Tokens]:
    """The model's ids of each prompt. A trace also settles the prompts and the steps."""
    if trace := model.source.recording:
        prompts = comparison.case.prompts or trace_prompts.prompts_of(trace)
        trace_prompts.require_same_prompts(trace, prompts)
        work = requests.work_of(trace, comparison.case.options.steps)
        comparison.steps = work.requests[0].steps
        comparison.prompts = [
            prompt.as_ids(line.prompt) if prompt.length else prompt
            for prompt, line in zip(prompts, work.lines)
        ]
    else:
        comparison.progress("Loading the model", None)
        ids = requests.tokenize(model.source, comparison.prompts)
        work = requests.work_for(comparison.prompts, ids, comparison.steps)
    return [line.prompt for line in work.lines]


def _send(server: Server, model: Model, prompt: Prompt, ids: Tokens) -> Sent:
    needs_text = requests.text_of(prompt) is None and not server.description.takes_ids
    return sent_to(server, prompt, ids, model.text_for(ids) if needs_text else None)


def _ids_run(
    comparison: Comparison, model: Model, number: int, own: Tokens, sent: Sent, reply: Reply
) -> Tokens | None:
    """The ids that the server ran on, if they can be known, and the model has them."""
    noun, chat, ids = comparison.noun, comparison.prompts[number].messages is not None, sent.ids
    if ids is None:
        if reply.prompt_length is None or reply.prompt_length == len(own):
            return own
        ids = likely_ids(model, number, own, reply, model.default("bos_token_id", None))
        if ids is None:
            comparison.add(count_fault(noun, number, len(own), reply.prompt_length, chat))
            return None
    spec = model.source.description.spec
    known = min(ids) >= 0 and (spec is None or max(ids) < spec.vocab)
    comparison.add(ids_fault(noun, number, own, ids, model if known else None, chat, comparison.swapped))
    return ids if known else None


def _judge_sampling(
    comparison: Comparison, model: Model, replies: Sequence[Reply], followed: Mapping[int, Followed]
) -> None:
    penalty = model.default("repetition_penalty", 1.0)
    for number, reply in enumerate(replies):
        comparison.add(choice_fault(comparison.noun, number, reply, followed.get(number), penalty))
        comparison.add(stop_fault(comparison.noun, number, reply, model.source.description.stop_ids))
    if penalty == 1:
        comparison.look_for_penalty()


def _probe_tokenizer(comparison: Comparison, model: Model) -> Finding | None:
    if not model.source.live or (theirs := comparison.server.tokenize(PROBE)) is None:
        return None
    own = model.source.runner.encode([PROBE])[0]
    a, b = (theirs, own) if comparison.swapped else (own, theirs)
    return probe_fault(a, b, model.pieces(a), model.pieces(b))


def _own_answers(
    comparison: Comparison,
    model: Model,
    own: Sequence[Tokens],
    replies: Sequence[Reply],
    followed: Mapping[int, Followed],
) -> list[Answered]:
    """The model runs again only where, left to itself, it would not have said what the server said."""
    if trace := model.source.recording:
        lines = requests.work_of(trace, None).lines
        return [Answered(line.prompt, trace.output(line.request, line.sequence)) for line in lines]
    answers = {}
    for number, one in followed.items():
        reply = Reply(one.expected[one.scored :])
        if one.prompt == own[number] and reply.tokens == replies[number].tokens:
            answers[number] = Answered(one.prompt, reply)
    if parted := [number for number in range(len(own)) if number not in answers]:
        comparison.progress("Running the model on its own", None)
        outputs, trace = model.generate([own[number] for number in parted], comparison.steps)
        stops = model.source.description.stop_ids or ()
        for index, (number, output) in enumerate(zip(parted, outputs)):
            answers[number] = Answered(own[number], output)
            reply, length = replies[number], len(own[number])
            if not reply.choices and reply.prompt_length in (None, length) and model.vocabulary:
                logits = logits_of(trace, index, 0)
                comparison.add(
                    text_fault(number, length, reply.text, output.tokens, logits, model.vocabulary, stops)
                )
    return [answers[number] for number in range(len(own))]
