"""The stage `inputs`: what the sides' processors make of each image and sound, compared before the models run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bisect_cli.case.types import Options, Prompt
from bisect_cli.explain.input_causes import Maker, causes_by_settings, causes_by_trial, is_resampling
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.inputs import ANOTHER_LIBRARY, EXACT, causes_in_arrays, distance, padded_alone
from bisect_cli.judge.recorded import Line
from bisect_cli.judge.results import Cause, Finding, Note
from bisect_cli.recording.inputs import processed
from bisect_cli.recording.passes import Passes
from bisect_hooks.core.names import matches
from bisect_hooks.core.processed import Processed, same_layout

STAGE = "inputs"
RESAMPLED = "resampled"  # the kind of the warning that the models were given other pixels for that reason
PLACEHOLDERS = "placeholders"  # stands for a tensor, where only their number differs


@dataclass(frozen=True)
class Inputs:
    # Of the first request that has any. The models then get different inputs, and their layers cannot be compared.
    faults: list[Fault] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)  # warnings for the report
    lone: dict[int, set[str]] = field(default_factory=dict)  # by request: the inputs that only one side makes


def compare_inputs(passes: Passes, options: Options) -> Inputs:
    """After `passes.prepare()`. It costs nothing for prompts that are one text."""
    asked = [
        (line, prompt) for line, prompt in zip(passes.all.lines, passes.prompts) if prompt.needs_processor
    ]
    if asked:
        passes.progress("Comparing the inputs", None)
    # All of one side and then the other, since the two may have to take turns.
    of_b = [processed(passes.b, line, prompt) for line, prompt in asked]
    of_a = of_b if passes.alone else [processed(passes.a, line, prompt) for line, prompt in asked]
    notes: dict[str, str] = {}  # their kinds, by message
    faults: list[Fault] = []
    lone: dict[int, set[str]] = {}
    for (line, prompt), a, b in zip(asked, of_a, of_b):
        notes |= dict.fromkeys(_unseen(a, b, _shows_only_pixels(passes)), STAGE)
        if a is None or b is None or matches(options.ignore, None, STAGE):
            continue
        if not _shows_only_pixels(passes) and (keys := a.digests.keys() ^ b.digests.keys()):
            lone[line.number] = keys
        if found := _finding(passes, options, line, prompt, a, b, notes):
            faults.append(Fault(found))
            break
    warnings = [Note(kind=kind, message=message) for message, kind in list(notes.items())[:8]]
    return Inputs(faults, warnings, lone)


def _shows_only_pixels(passes: Passes) -> bool:
    """A side that does not show its towers has no further arrays of transformers', and perhaps another layout."""
    return bool(passes.a.description.tower_format or passes.b.description.tower_format)


def _unseen(a: Processed | None, b: Processed | None, only_pixels: bool) -> Iterator[str]:
    for name, own, other in (("A", a, b), ("B", b, a)):
        if own is None:
            yield f"{name} does not show what its processor makes, so the inputs were not compared."
            continue
        yield from own.notes
        if other and not only_pixels and (lone := sorted(own.digests.keys() - other.digests.keys())):
            yield f"Only {name}'s processor makes {', '.join(lone)}."


def _finding(
    passes: Passes,
    options: Options,
    line: Line,
    prompt: Prompt,
    a: Processed,
    b: Processed,
    notes: dict[str, str],
) -> Finding | None:
    keys = [key for key in _differing(a, b) if not matches(options.ignore, None, key)]
    counts = [sum(token in {*a.placeholders, *b.placeholders} for token in side.ids) for side in (a, b)]
    if not keys and counts[0] == counts[1]:
        return None
    makers = Maker("A", passes.a, line, prompt), Maker("B", passes.b, line, prompt)
    allowed = EXACT if a.maker and a.maker == b.maker else ANOTHER_LIBRARY
    float_sizes = {key: makers[0].own.arrays[key].size for key in keys if _is_float(makers[0], key)}
    for key in sorted(keys, key=lambda key: -float_sizes.get(key, 0)):
        first, second = (maker.own.arrays[key] for maker in makers)
        if _shows_only_pixels(passes) and not same_layout(first, second):
            notes[f"The sides lay their {key} out in different ways, so they were not compared."] = STAGE
            continue
        error = distance(first, second)
        limit = allowed if _is_float(makers[0], key) else 0.0
        if error <= min(limit, EXACT):
            continue
        if error > limit and is_resampling(*makers, key):
            message = f"The sides resize the image in different ways: their {key} differ by {error:.2g}"
            notes[f"{message}, as two filters' may. Each side was judged on its own."] = RESAMPLED
            continue
        causes = _causes(makers, key, prompt)
        if causes or error > limit:
            facts = []
            if first.shape != second.shape:
                facts.append(f"{key} is {list(first.shape)} on A and {list(second.shape)} on B")
            if counts[0] != counts[1]:
                facts.append(_counted(counts))
            facts += [f"only {name}'s is padded with one colour" for name in padded_alone(first, second)]
            return _found(line, prompt, key, causes, facts, error, limit)
        notes[f"The sides' {key} differ as two libraries' rounding may (error {error:.2g})."] = STAGE
    if counts[0] == counts[1]:
        return None
    advice = "Check how many tokens B's processor and its chat template put in for each file."
    by_count = Cause(kind=PLACEHOLDERS, evidence=f"From the same values, {_counted(counts)}.", advice=advice)
    return _found(line, prompt, PLACEHOLDERS, [by_count, *causes_by_settings(*makers, None)], [])


def _differing(a: Processed, b: Processed) -> list[str]:
    """Where the ids differ, so does all that goes along them: that is for the stage `tokens`."""
    along = () if a.ids == b.ids else (*a.by_token, *b.by_token)
    return [
        key for key, digest in a.digests.items() if b.digests.get(key, digest) != digest and key not in along
    ]


def _is_float(maker: Maker, key: str) -> bool:
    return maker.own.arrays[key].dtype.kind == "f"


def _causes(makers: tuple[Maker, Maker], key: str, prompt: Prompt) -> list[Cause]:
    a, b = (maker.own.arrays[key] for maker in makers)
    of_images = any(each.kind == "image" for each in prompt.media)
    return (
        causes_by_settings(*makers, key)
        or causes_in_arrays(key, a, b, of_images)
        or causes_by_trial(*makers, key)
    )


def _counted(counts: Sequence[int]) -> str:
    return f"A makes {counts[0]:,} placeholder tokens and B {counts[1]:,}"


def _found(
    line: Line,
    prompt: Prompt,
    key: str,
    causes: list[Cause],
    facts: Sequence[str],
    error: float = np.inf,
    limit: float | None = None,
) -> Finding:
    files = ", ".join(prompt.file_names) or "the pair of texts"
    return Finding(
        stage="inputs",
        request=line.number,
        tensor=key,
        error=error,
        threshold=limit if np.isfinite(error) else None,
        method="exact",
        causes=causes,
        shape="; ".join([f"made of {files}", *facts]),
    )
