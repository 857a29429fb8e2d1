"""A server against itself, or against another server. Neither can be made to follow the other's tokens."""

from __future__ import annotations

from bisect_cli.compare_server.comparison import Comparison
from bisect_cli.explain.served import Measure, examined, measure
from bisect_cli.explain.served_outcome import Answered, ServedOutcome
from bisect_cli.explain.served_tokens import count_fault, ids_fault
from bisect_cli.judge.logprobs import shared_steps
from bisect_cli.judge.served import Followed, choice_fault
from bisect_cli.recording.served import sent_to
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.replies import Rounding
from bisect_hooks.engines.server.base import Server


def with_itself(comparison: Comparison) -> ServedOutcome:
    sent = [sent_to(comparison.server, prompt) for prompt in comparison.prompts]
    replies = comparison.ask(sent)
    for number, reply in enumerate(replies):
        comparison.add(choice_fault(comparison.noun, number, reply))
    comparison.look_for_penalty()
    own = [Answered(one.ids, reply) for one, reply in zip(sent, replies)]
    return comparison.outcome(None, own, own, [], Measure(), tokens_compared=False)


def with_server(comparison: Comparison, other: Server) -> ServedOutcome:
    noun, prompts = comparison.noun, comparison.prompts
    sent = [sent_to(comparison.server, prompt) for prompt in prompts]
    first, second, followed = [], [], []
    for number, (prompt, one, reply) in enumerate(zip(prompts, sent, comparison.ask(sent))):
        theirs = sent_to(other, prompt)
        trusted = other.complete(theirs.given, comparison.steps, cache=False)
        first.append(Answered(theirs.ids, trusted))
        second.append(Answered(one.ids, reply))
        chat = prompt.messages is not None
        if theirs.ids and one.ids and theirs.ids != one.ids:
            comparison.add(ids_fault(noun, number, theirs.ids, one.ids, None, chat, swapped=False))
        elif trusted.prompt_length and reply.prompt_length and trusted.prompt_length != reply.prompt_length:
            comparison.add(count_fault(noun, number, trusted.prompt_length, reply.prompt_length, chat))
        else:
            rows = shared_steps(trusted.choices, reply.choices)
            followed.append(Followed(number, one.ids or (), reply.choices[:rows], trusted.choices[:rows]))
            if not choice_fault(noun, number, trusted):
                comparison.add(choice_fault(noun, number, reply))
    found = measure(examined(followed), None, _coarser(other, comparison.server), comparison.case.options)
    tokens_compared = all(one.ids for one in first + second)
    return comparison.outcome(other.description, first, second, followed, found, tokens_compared)


def _coarser(one: Server, other: Server) -> Rounding | None:
    """None unless both say their format."""
    first, second = one.description.rounding, other.description.rounding
    if first is None or second is None:
        return None
    return max(first, second, key=lambda rounding: roundoff(rounding.weights))
