"""The prompts that a trace was recorded on, and whether the user's are the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bisect_cli.case.chats import template_args
from bisect_cli.case.media import is_here
from bisect_cli.case.types import Prompt
from bisect_cli.errors import CaseError
from bisect_cli.recording.requests import without_media, work_of
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Tokens
from bisect_hooks.core.wire import to_json


def prompts_of(trace: Trace) -> tuple[Prompt, ...]:
    """As the user wrote them, where the trace tells: so the other side's tokenizer is compared too."""
    prompts = []
    for line in work_of(trace, None).lines:
        request = trace.request(line.request)
        prompt = _recorded_prompt(dict(enumerate(request.texts)).get(line.sequence))
        prompt = prompt or Prompt(token_ids=request.prompts[line.sequence])
        media = request.media[line.sequence] if request.media else ()
        prompts.append(replace(prompt, unapplied=request.unapplied, media=media))
    return tuple(prompts)


def prompts_beside(trace: Trace, given: Sequence[Prompt], need_files: bool = True) -> tuple[Prompt, ...]:
    """The user's prompts, else the trace's. --image and --audio alone say where the trace's files now are."""
    own = prompts_of(trace)
    only_files = len(given) == 1 and given[0].text == "" and any(prompt.media for prompt in own)
    if given and not only_files:
        return tuple(given)
    offered = {each.digest: each for prompt in given for each in prompt.media}
    if strange := offered.keys() - {each.digest for prompt in own for each in prompt.media}:
        raise CaseError(
            f"The trace {trace.path} was recorded with another file than {offered[strange.pop()].path}."
        )
    for each in (each for prompt in own for each in prompt.media):
        if each.digest not in offered:
            if need_files and not is_here(each):
                raise CaseError(
                    f"The trace {trace.path} was recorded with {each.path[:200]!r}, which is not on this machine as it "
                    f"was. Give that file with --{each.kind}."
                )
            offered[each.digest] = each
    return tuple(replace(p, media=tuple(offered[each.digest] for each in p.media)) for p in own)


def _recorded_prompt(text: object) -> Prompt | None:
    if isinstance(text, str):
        return Prompt(text=text)
    if isinstance(text, dict) and isinstance(text.get("text"), str) and isinstance(text.get("pair"), str):
        return Prompt(text=text["text"], pair=text["pair"])
    messages, args = (
        (text.get("messages"), text.get("template_args")) if isinstance(text, dict) else (text, {})
    )
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        return None
    # A trace may be a stranger's, so what it hands to a template is checked as a request's is.
    return Prompt(messages=tuple(messages), template_args=template_args({"chat_template_kwargs": args}))


def own_ids_of(trace: Trace) -> list[Tokens] | None:
    """The prompts as a recorded side tokenizes them. None if it could not, and took another's ids."""
    found = [r.own[n] if n < len(r.own) else r.prompts[n] for r, n in trace.manifest.places()]
    return found if all(found) else None


def require_same_prompts(trace: Trace, prompts: Sequence[Prompt]) -> None:
    """Only different ids for one text are a finding. Another text, or other ids, are a mistake in the command."""
    advice = "Leave the prompts out, or record with --follow, and the first trace's own are used."
    lines = work_of(trace, None).lines
    if len(prompts) != len(lines):
        raise CaseError(f"The trace {trace.path} has {len(lines)} requests, not {len(prompts)}. {advice}")
    for prompt, own, line in zip(prompts, prompts_of(trace), lines):
        given, recorded = without_media(prompt), without_media(own)
        same_text = given is None or recorded is None or to_json(given) == to_json(recorded)
        same_files = [each.digest for each in prompt.media] == [each.digest for each in own.media]
        ids = trace.request(line.request).prompts[line.sequence]
        same_ids = prompt.token_ids in (None, ids) and prompt.length in (None, len(ids))
        if not (same_ids and same_text and same_files):
            raise CaseError(f"The trace {trace.path} has another prompt as request {line.number}. {advice}")
