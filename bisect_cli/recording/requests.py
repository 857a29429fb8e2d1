"""From the user's prompts to the engines' requests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bisect_cli.case.types import DEFAULT_STEPS, Prompt
from bisect_cli.errors import CaseError, NoVerdict, refused
from bisect_cli.judge.recorded import Line
from bisect_cli.recording.sources import Source
from bisect_cli.recording.texts import arbitrary_ids, natural_text
from bisect_hooks.core.engine import Chat, Composite, Written, composite
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Request, Tokens
from bisect_hooks.core.wire import to_json

DEFAULT_PROMPT = Prompt(length=32)


@dataclass(frozen=True)
class Work:
    requests: tuple[Request, ...]
    lines: tuple[Line, ...]

    def following(self, leader: Trace) -> tuple[Request, ...]:
        """The requests, with the leader's tokens forced."""
        requests = []
        for r in self.requests:
            fed = tuple(leader.fed(r.index, sequence)[: r.steps] for sequence in range(len(r.sequences)))
            requests.append(replace(r, forced=fed))
        return tuple(requests)

    def fitted_to(self, model: Description) -> Work:
        """A model with no decoder has one step. An encoder-decoder's text goes to its encoder."""
        if model.gives != "text":
            return Work(tuple(replace(r, steps=1) for r in self.requests), self.lines)
        if not (start := model.decoder_start):
            return self
        requests = (
            replace(r, encoder_ids=r.sequences, sequences=(start,) * len(r.sequences)) for r in self.requests
        )
        return Work(tuple(requests), tuple(replace(line, prompt=start) for line in self.lines))

    def prompt_of(self, line: Line) -> Tokens:
        """The ids that the user's text became, which are the encoder's where it reads them."""
        return next(r for r in self.requests if r.index == line.request).prompts[line.sequence]

    def with_files(self, prompts: Sequence[Prompt]) -> Work:
        """A trace's requests, with their images and sounds where `prompts` have them on this machine."""
        media = {(line.request, line.sequence): prompts[line.number].media for line in self.lines}
        requests = (
            replace(r, media=tuple(media[r.index, n] for n in range(len(r.sequences)))) if r.media else r
            for r in self.requests
        )
        return Work(tuple(requests), self.lines)

    def around(self, lines: Sequence[Line]) -> Work:
        """Those lines, with the batches and series that they belong to."""
        indices, series = {line.request for line in lines}, {line.series for line in lines} - {None}
        requests = tuple(r for r in self.requests if r.index in indices or r.series in series)
        kept = {request.index for request in requests}
        return Work(requests, tuple(line for line in self.lines if line.request in kept))

    def cut(self, request: int, steps: int) -> Work:
        """With at most `steps` in one request."""
        shorter = (replace(r, steps=min(r.steps, steps)) if r.index == request else r for r in self.requests)
        return Work(tuple(shorter), self.lines)

    def split(self, most_lines: int, most_rows: float) -> Iterator[Work]:
        """Into parts that keep each batch and series whole, and so may be larger."""
        groups: dict[object, list[Line]] = {}
        for line in self.lines:
            groups.setdefault(line.request if line.series is None else line.series, []).append(line)
        steps = max(request.steps for request in self.requests)
        places = {request.index: place for place, request in enumerate(self.requests)}

        def work(lines: Sequence[Line]) -> Work:
            requests = tuple(
                self.requests[place] for place in sorted({places[line.request] for line in lines})
            )
            return Work(requests, tuple(sorted(lines, key=lambda line: line.number)))

        part: list[Line] = []
        for group in groups.values():
            rows = sum(len(line.prompt) + steps for line in part + group)
            if part and (len(part) + len(group) > most_lines or rows > most_rows):
                yield work(part)
                part = []
            part += group
        yield work(part)


def work_for(prompts: Sequence[Prompt], ids: Sequence[Tokens], steps: int | None) -> Work:
    batches: dict[object, list[int]] = {}
    for number, prompt in enumerate(prompts):
        if not ids[number]:
            raise refused(f"Request {number} has no tokens. Give a prompt that is not empty.")
        batches.setdefault(number if prompt.batch is None else prompt.batch, []).append(number)
    requests, lines = [], []
    for index, numbers in enumerate(batches.values()):
        first = prompts[numbers[0]]
        media = tuple(prompts[n].media for n in numbers)
        request = Request(
            index=index,
            sequences=tuple(ids[n] for n in numbers),
            steps=steps or DEFAULT_STEPS,
            series=first.series,
            numbers=tuple(numbers),
            texts=tuple(to_json(without_media(prompts[n])) for n in numbers),
            unapplied=tuple(dict.fromkeys(name for n in numbers for name in prompts[n].unapplied)),
            media=media if any(media) else (),
        )
        requests.append(request)
        lines += [
            Line(n, index, sequence, ids[n], first.batch, first.series) for sequence, n in enumerate(numbers)
        ]
    return Work(tuple(requests), tuple(sorted(lines, key=lambda line: line.number)))


def work_of(trace: Trace, steps: int | None) -> Work:
    recorded = trace.manifest.requests
    if steps is not None and steps > min(request.steps for request in recorded):
        raise CaseError(
            f"The trace {trace.path} has fewer than {steps} steps. Leave --steps out, or record it again."
        )
    lines = []
    for number, (request, sequence) in enumerate(trace.manifest.places()):
        batch = str(request.index) if len(request.sequences) > 1 else None
        lines.append(
            Line(number, request.index, sequence, request.sequences[sequence], batch, request.series)
        )
    requests = tuple(replace(r, forced=None, own=(), steps=steps or r.steps) for r in recorded)
    return Work(requests, tuple(lines))


def text_of(prompt: Prompt) -> Written | None:
    """What an engine is asked to encode."""
    written = without_media(prompt)
    return composite(written, prompt.media) if prompt.media and written is not None else written


def composite_for(prompt: Prompt) -> Composite:
    return composite(without_media(prompt), prompt.media)


def without_media(prompt: Prompt) -> Written | None:
    if prompt.pair is not None:
        return composite({"text": prompt.text, "pair": prompt.pair}, ())
    if prompt.messages and prompt.template_args:
        return Chat(messages=prompt.messages, template_args=prompt.template_args)
    return prompt.text if prompt.messages is None else prompt.messages


def has_text(prompts: Sequence[Prompt]) -> bool:
    return any(text_of(prompt) is not None for prompt in prompts)


def tokenize(source: Source, prompts: Sequence[Prompt]) -> list[Tokens]:
    texts = [text_of(prompt) for prompt in prompts]
    encoded = iter(source.runner.encode([text for text in texts if text is not None]))
    return [
        prompt.token_ids or (_natural(source, prompt.length) if prompt.length else next(encoded))
        for prompt in prompts
    ]


def try_tokenize(source: Source, prompts: Sequence[Prompt]) -> list[Tokens] | None:
    """None for a side that has no tokenizer or no chat template, and so must take the other's ids."""
    if not source.live:
        return None
    source.description  # noqa: B018  (a side that cannot load must fail here, and not pass for one with no tokenizer)
    try:
        return tokenize(source, prompts)
    except NoVerdict as error:
        if error.refused:
            return None
        raise


def _natural(source: Source, length: int) -> Tokens:
    if source.runner.pieces([0]) is not None:
        return source.runner.encode([natural_text(length)])[0][:length]
    if source.description.spec is None:
        raise refused("The model has no tokenizer and no known vocabulary. Give --token-ids.")
    return arbitrary_ids(length, source.description.spec.vocab)
