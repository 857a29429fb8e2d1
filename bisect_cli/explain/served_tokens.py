"""Whether a server makes the model's tokens of a prompt, even where it only says how many it made."""

from __future__ import annotations

import json
from dataclasses import replace

from bisect_cli.explain.served import Measure
from bisect_cli.judge.logprobs import typical
from bisect_cli.judge.results import Cause, Finding
from bisect_cli.judge.served import Followed
from bisect_cli.judge.tokens import first_difference, token_fault
from bisect_cli.recording.served import Model
from bisect_hooks.core.replies import Reply
from bisect_hooks.core.types import Tokens
from bisect_hooks.engines.server.base import Server
from bisect_hooks.engines.server.connection import Rejected
from bisect_hooks.engines.server.formats import USUAL

CLOSER = 2.0  # other ids must bring the model this many times nearer to the server
TEXT_CLOSER = 3.0  # and the text of a chat this many times, since it also has another answer
SHOWN = 12  # tokens of each side, from where they part


def ids_fault(
    noun: str, number: int, own: Tokens, served: Tokens, model: Model | None, chat: bool, swapped: bool
) -> Finding | None:
    finding = token_fault(number, *((served, own) if swapped else (own, served)))
    if finding is None:
        return None
    evidence, start = finding.causes[0].evidence, first_difference(own, served) or 0
    if model and chat:
        ours, theirs = (_text(model, ids[start : start + SHOWN]) for ids in (own, served))
        if not ours == theirs == '""':
            evidence += f" From there the model's template gives {ours}, and {noun}'s {theirs}."
    cause = Cause(kind="tokenizer", evidence=evidence, advice=_advice(noun, chat))
    return finding.model_copy(update={"causes": [cause]})


def count_fault(noun: str, number: int, own: int, served: int, chat: bool) -> Finding:
    evidence = f"In the prompt, {noun} counts {served} tokens, not {own}. It does not tell which."
    cause = Cause(kind="tokenizer", evidence=evidence, advice=_advice(noun, chat))
    return Finding(stage="tokens", request=number, tensor="tokens", method="exact", causes=[cause])


def blame_template(model: Model, server: Server, chat: Followed, found: Measure) -> Measure:
    """A server that hides its template may be right on the text that the model's template makes of a chat."""
    unexplained = (
        not found.finding.causes if found.finding else found.explained_by not in (None, USUAL[0].name)
    )
    if not unexplained or (text := model.text_for(chat.prompt)) is None:
        return found
    try:
        reply = model.in_ids(server.complete(text, len(chat.listed), cache=False))
    except Rejected:  # it takes nothing but chats
        return found
    if not reply.choices:
        return found
    [plain] = model.follow([(chat.number, chat.prompt, reply)])
    as_chat, as_text = typical(chat.distances), typical(plain.distances)
    if not 0 < TEXT_CLOSER * as_text < as_chat or as_text > found.limits[chat.number].typical(
        len(plain.listed)
    ):
        return found
    noun = server.description.noun
    evidence = (
        f"As a chat, {noun} is {as_chat:.2g} nats from the model. Given the text that the model's template "
        f"makes of that chat, it is within {as_text:.2g}: its own template gives other tokens."
    )
    cause = Cause(kind="tokenizer", evidence=evidence, advice=_advice(noun, True))
    finding = Finding(stage="tokens", request=chat.number, tensor="tokens", method="drift", causes=[cause])
    return replace(found, finding=finding, tried=())


def likely_ids(model: Model, number: int, own: Tokens, reply: Reply, start_id: int | None) -> Tokens | None:
    """The model's ids with a start token more or less, or an end token more, if that gives the server's reply."""
    stops = model.source.description.stop_ids or ()
    more = [
        (own[0], *own),
        *([(start_id, *own)] if start_id is not None else []),
        *((*own, id) for id in stops[:2]),
    ]
    candidates = [ids for ids in dict.fromkeys([*more, own[1:]]) if ids and len(ids) == reply.prompt_length]
    if not (candidates and model.source.live and any(choice.top for choice in reply.choices)):
        return None
    short = replace(reply, choices=reply.choices[:8])
    before, *after = (
        typical(one.distances) for one in model.follow([(number, ids, short) for ids in (own, *candidates)])
    )
    return candidates[after.index(min(after))] if min(after) * CLOSER < before else None


def _advice(noun: str, chat: bool) -> str:
    what = "chat template and start token" if chat else "tokenizer and start token"
    return f"Compare {noun}'s {what} with the model's. To judge the rest alone, add --ignore tokens."


def _text(model: Model, ids: Tokens) -> str:
    return json.dumps("".join(model.pieces(ids)) if ids else "", ensure_ascii=False)
