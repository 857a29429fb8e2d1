"""The line of source at which a fault enters: the wrong side and a witness run again, and log their operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path

from bisect_cli.judge.entry import entry_lines
from bisect_cli.judge.faults import Fault
from bisect_cli.judge.results import CulpritLine, Excerpt, Finding, Letter, SourceLine
from bisect_cli.recording.passes import Passes, Traces
from bisect_cli.recording.sources import Source, Sources
from bisect_cli.referee.choice import reference_source
from bisect_cli.referee.interface import Referee
from bisect_hooks.core.names import label
from bisect_hooks.core.operators import Frame, Log, Probe, Scope
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import UNWATCHED

MOST_SOUGHT = 3  # findings; each costs two short runs
STEPS_BEFORE = 2  # are logged too, since they wrote the cache that the faulty step reads
ALIKE = 0.7  # of two versions of one line, as difflib measures it
CONTEXT = 4  # lines before and after, in an excerpt


def with_lines(
    sources: Sources, passes: Passes, traces: Traces, referee: Referee, faults: Sequence[Fault]
) -> list[Fault]:
    found = list(faults)
    for index, fault in enumerate(faults[:MOST_SOUGHT]):
        try:
            line = _line(sources, passes, traces, referee, fault.finding)
        except Exception:  # the verdict stands without the line, whatever went wrong
            break
        found[index] = replace(fault, finding=fault.finding.model_copy(update={"line": line}))
    return found


def runs_torch(source: Source) -> bool:
    return source.live and source.description.engine == "torch" and source.description.patchable


def _line(
    sources: Sources, passes: Passes, traces: Traces, referee: Referee, found: Finding
) -> CulpritLine | None:
    if any(cause.kind == "compile" for cause in found.causes):
        return found.line  # operators are logged uncompiled, where it is right
    bad: Letter = "a" if found.side == "a" else "b"
    good: Letter = "b" if bad == "a" else "a"
    wrong, other = passes.source(bad), passes.source(good)
    is_steady = all(cause.kind != "flaky" for cause in found.causes)
    if found.stage not in ("prefill", "decode") or not (found.module and is_steady and runs_torch(wrong)):
        return None
    if any(cause.kind == "config" for cause in found.causes) and _run_the_same_code(wrong, other):
        return None  # a setting is at fault, and no line
    witness = other if _can_witness(other, passes, found) else _reference(sources, referee, wrong, other)
    if witness is None:
        return None

    passes.progress("Looking for the line", None)
    line = next(line for line in passes.work.lines if line.number == found.request)
    # A wrong state shows a step later.
    steps = tuple(range(max(found.step - STEPS_BEFORE, 0), found.step + 2))
    asked = passes.work.around([line]).cut(line.request, steps[-1] + 1).following(traces.of(bad))
    chunk = wrong.description.borders.get("chunk")
    job = Job(
        asked,
        UNWATCHED,
        probe=Probe(Scope(line.request, steps, found.layer, found.tensor, found.module, chunk)),
    )
    own = Log.read(wrong.record(job, fresh=True).path)
    # The witness goes on from the wrong side's input to the layer, so that it inherits the same rounding.
    last = max(traces.of(bad).layers(), default=0) if found.layer is None else found.layer - 1
    given = () if found.tensor == "embed" else (label(last, "out") if last >= 0 else "embed",)
    theirs = Log.read(witness.record(replace(job, swap=str(traces.of(bad).path), swap_labels=given)).path)

    descriptions = wrong.description, witness.description
    formats = [format for description in descriptions for format in (description.dtype, description.matmul)]
    frames = entry_lines(own, theirs, formats, any(cause.kind == "precision" for cause in found.causes))
    if not frames:
        return None
    first, *others = frames
    releases: dict[str, Excerpt] = {}
    packages = own.contents.package, theirs.contents.package
    two_releases = len({each.versions.get("transformers") for each in descriptions}) > 1
    if witness is other and two_releases and Path(first.file).is_relative_to(packages[0]):
        # Where the code was rewritten, the witness's own first different value marks the place.
        same = counterpart(first, *packages) or next(iter(entry_lines(theirs, own, formats, False)), None)
        releases = {bad: _excerpt(first), good: _excerpt(same)} if same else {}
    candidates = [SourceLine(**vars(frame)) for frame in others]
    return CulpritLine(**vars(first), candidates=candidates, releases=releases)


def _run_the_same_code(wrong: Source, other: Source) -> bool:
    is_patched = any(key in side.settings for side in (wrong, other) for key in ("patch", "env.PYTHONPATH"))
    return not is_patched and wrong.description.versions == other.description.versions


def _can_witness(other: Source, passes: Passes, found: Finding) -> bool:
    """The other side is loaded already. Without a cache, its decode steps have other shapes."""
    is_loaded = runs_torch(other) or (other.live and other.description.engine == "reference")
    has_like_steps = found.step == 0 or other.settings.get("cache") != "none"
    adapted_alike = passes.a.description.updates.keys() == passes.b.description.updates.keys()
    return is_loaded and has_like_steps and adapted_alike and not passes.alone and found.side != "both"


def _reference(sources: Sources, referee: Referee, wrong: Source, other: Source) -> Source | None:
    if wrong.description.updates or other.description.updates:
        return None  # stock transformers would part from the side at the adapter's first line
    if referee.owner and referee.owner.side.settings.get("engine") == "reference":
        return referee.owner
    owner = next((side for side in (other, wrong) if side.checkpoint), None)
    if owner is None or owner.folder is None:
        return None
    lender = other if runs_torch(other) or "requires" in wrong.side.settings else wrong
    return reference_source(sources, owner.folder, owner.settings, lender, wrong)


def counterpart(frame: Frame, package: str, other_package: str) -> Frame | None:
    """The same line in the other release, unless it was rewritten past recognition."""
    file = Path(frame.file)
    other = Path(other_package) / file.relative_to(package)
    if not other.is_file():
        return None
    own, theirs = ([text.strip() for text in _lines_of(path)] for path in (file, other))
    changes = SequenceMatcher(None, own, theirs).get_opcodes()
    kind, start, _, first, end = next(change for change in changes if change[1] < frame.number <= change[2])
    places = [first + frame.number - 1 - start] if kind == "equal" else range(first, end)
    likeness = {place: SequenceMatcher(None, frame.code, theirs[place]).ratio() for place in places}
    best = max(likeness, key=likeness.__getitem__, default=None)
    return None if best is None or likeness[best] < ALIKE else Frame(str(other), best + 1, theirs[best])


def _excerpt(frame: Frame) -> Excerpt:
    start = max(frame.number - 1 - CONTEXT, 0)
    lines = _lines_of(Path(frame.file))[start : frame.number + CONTEXT]
    return Excerpt(file=frame.file, first=start + 1, lines=lines)


def _lines_of(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8").split("\n")
