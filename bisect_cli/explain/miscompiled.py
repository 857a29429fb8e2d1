"""Where a compiled run goes wrong: first by looking inside its graphs, then by compiling its parts alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bisect_cli.errors import NoVerdict
from bisect_cli.explain.disturbance import in_cache, moved, narrowest_format
from bisect_cli.judge.faults import Fault, finding
from bisect_cli.judge.recorded import Recorded
from bisect_cli.judge.results import Cause, CulpritLine, Finding, Letter, Names, Note
from bisect_cli.recording.passes import Passes
from bisect_hooks.core.compiled import Compiled, Compiling, Miscompiled, Part, in_any_layer
from bisect_hooks.core.formats import roundoff
from bisect_hooks.core.names import CACHES, is_within
from bisect_hooks.core.operators import Probe
from bisect_hooks.core.recording import Job
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Watch

KIND = "compile"


@dataclass(frozen=True)
class Inspected:
    trace: Trace
    found: Compiled


class CompiledSide:
    def __init__(self, letter: Letter, passes: Passes, lines: Sequence[Recorded]) -> None:
        """`lines` are of its watched run, which was not compiled."""
        self.letter, self.lines, self._passes = letter, lines, passes
        self.watched, self.format, self._who = lines[0].trace, narrowest_format(lines[0]), letter.upper()

    def run(self, asked: Compiling) -> Trace:
        """On the watched run's tokens. Caches and logits can be read from outside the compiled code."""
        watch = Watch(tensors=CACHES, positions=self.watched.manifest.watch.positions)
        probe = Probe(compiling=replace(asked, format=self.format))
        job = Job(self._passes.work.following(self.watched), watch, probe=probe)
        return self._passes.source(self.letter).record(job, fresh=True)

    def same_line(self, line: Recorded, trace: Trace) -> Recorded:
        return Recorded(trace, line.line, line.steps, line.vocab)

    def inspect(self, within: str | None = None) -> Inspected | None:
        self._passes.progress(f"Looking inside {within or f'the compiled code of {self._who}'}", None)
        trace = self._trial(Compiling("inspected", within=within))
        return Inspected(trace, Compiled.read(trace.path)) if trace else None

    def miscompiled(self, inspected: Inspected | None, closely: bool) -> list[Fault]:
        """One fault for each module, however many layers it is wrong in."""
        alike: dict[str, list[Miscompiled]] = {}
        for wrong in inspected.found.wrong if inspected else ():
            alike.setdefault(in_any_layer(wrong.module), []).append(wrong)
        faults: list[Fault] = []
        for first, *others in alike.values():
            if closely and not faults and first.operator is None and (closer := self.inspect(first.maker)):
                inside = next((wrong for wrong in closer.found.wrong if wrong.maker == first.maker), first)
                first = replace(first, operator=inside.operator, tensor=inside.tensor)
            layers = sorted({wrong.layer for wrong in (first, *others) if wrong.layer is not None})
            faults.append(Fault(self._finding(first, layers)))
        return faults

    def elusive(self, compiled: Trace, inspected: Inspected | None) -> tuple[list[Fault], list[Note]]:
        """The compiled logits are wrong, yet no module was seen to be miscompiled."""
        who, apart = self._who, moved(self.lines, self.watched, compiled)
        assert apart is not None
        in_tracing = self._moves_logits(Compiling("traced")) is not None
        shows = inspected is not None and moved(self.lines, self.watched, inspected.trace) is not None
        if inspected and not in_tracing and self._may_be_rounding(compiled, shows):
            message = (
                f"Compiled, {who}'s logits at step {finding(apart[1], 0, 'drift', None, None).step} are far from the "
                f"uncompiled ones, though each compiled module is as exact as {self.format} allows. "
                "Compare in float32 to rule out a fault that looking inside hides."
            )
            return [], [Note(kind=KIND, message=message)]

        bracket = in_cache(self.letter, self.lines, compiled)
        found = bracket.finding if bracket else finding(apart[1], apart[0], "drift", self.letter, None)
        said = [f"{who} is right uncompiled, and wrong each time that it runs compiled."]
        notes = []
        if in_tracing:
            said.append(
                "Its graphs are wrong before any backend sees them: the code runs otherwise when traced."
            )
        elif inspected is None:
            said.append("Its graphs could not be looked into.")
        elif not shows:
            said.append("The fault vanishes once it is watched, even from inside the graphs.")
            message = (
                f"Watching changes {who}: the fault vanishes when its compiled code returns what each module makes. "
                "Suspect a fusion of several modules, or memory that is used twice."
            )
            notes.append(Note(kind="watching", message=message))

        def alone(path: str) -> Finding | None:
            return self._moves_logits(Compiling("traced" if in_tracing else "deployed", only=path))

        parts = self._bracketed(inspected.found.parts if inspected else (), compiled, bracket)
        if narrowed := _innermost(parts, alone):
            part, found = narrowed
            said.append(f"With only {part.path} compiled, the logits are wrong too.")
            place = {"layer": part.layer, "tensor": part.tensor, "module": part.path, "detail": None}
            found = found.model_copy(update={**place, "names": Names(**{self.letter: part.path})})
        else:
            said.append("No part shows it when compiled alone." if parts else "")
            said.append("It lies before this cache entry, the first that differs." if bracket else "")
        advice = _leave_out(found.module) if narrowed else "Try another backend, or another release of torch."
        cause = Cause(kind=KIND, evidence=" ".join(filter(None, said)), advice=advice)
        return [Fault(found.model_copy(update={"causes": [cause]}))], notes

    def _may_be_rounding(self, compiled: Trace, shows: bool) -> bool:
        """In a narrow format, an honest fusion can tip a router's choice, and all that follows it moves."""
        if roundoff(self.format) <= roundoff("float32"):
            return False
        routes = any(tensor == "router" for _, tensor in self.watched.names())
        return shows or (routes and self._has_a_right_step(compiled))

    def _has_a_right_step(self, compiled: Trace) -> bool:
        apart = moved(self.lines, self.watched, compiled)
        return apart is not None and not apart[1].failing.all()

    def _bracketed(self, parts: Sequence[Part], compiled: Trace, bracket: Fault | None) -> list[Part]:
        """A part that is compiled alone is another graph, and may go wrong where the whole does not."""
        cached = compiled.layers()
        if not cached:
            return list(parts)
        last = bracket.finding.layer if bracket else None
        first = max((layer for layer in cached if last is None or layer < last), default=-1)
        return [
            part
            for part in parts
            if (part.layer is None and (first < 0 or last is None))
            or (part.layer is not None and first <= part.layer and (last is None or part.layer <= last))
        ]

    def _moves_logits(self, asked: Compiling) -> Finding | None:
        self._passes.progress(
            f"Compiling {asked.only or self._who} {'alone' if asked.only else 'again'}", None
        )
        trace = self._trial(asked)
        apart = moved(self.lines, self.watched, trace) if trace else None
        return finding(apart[1], apart[0], "drift", self.letter, None) if apart else None

    def _trial(self, asked: Compiling) -> Trace | None:
        try:
            return self.run(asked)
        except NoVerdict:
            return None  # the deployed run has given the verdict

    def _finding(self, wrong: Miscompiled, layers: list[int]) -> Finding:
        line = next(
            line
            for line in self._passes.work.lines
            if (line.request, line.sequence) == (wrong.request, wrong.sequence)
        )
        operator = wrong.operator
        what = wrong.maker or "the model's own code"
        result = (
            "a value that is not finite"
            if wrong.error is None
            else f"a result that is {wrong.error:.2g} away"
        )
        evidence = f"Compiled, {what} gives {result}; uncompiled, on the same input, it is right."
        evidence += f" The first wrong operator is {operator.name}." if operator else ""
        output = self.watched.output(wrong.request, wrong.sequence)
        return Finding(
            stage="decode" if wrong.step else "prefill",
            request=line.number,
            step=wrong.step,
            layer=wrong.layer,
            tensor=wrong.tensor,
            position=wrong.position,
            side=self.letter,
            error=wrong.error,
            threshold=wrong.allowance,
            method="replay",
            module=wrong.module or None,
            line=CulpritLine(file=operator.file, number=operator.number, code=operator.code)
            if operator and operator.file
            else None,
            names=Names(**{self.letter: wrong.module or None}),
            token=None
            if wrong.position is None
            else next(iter(output.prompt_pieces[wrong.position :]), None),
            causes=[Cause(kind=KIND, evidence=evidence, advice=_leave_out(wrong.maker))],
            layers=layers,
            rows=wrong.rows,
        )


def _innermost(parts: Sequence[Part], alone: Callable[[str], Finding | None]) -> tuple[Part, Finding] | None:
    """The first of the outermost parts that is wrong alone, and so on within it."""
    for part in parts:
        if any(other is not part and is_within(part.path, other.path) for other in parts):
            continue
        if found := alone(part.path):
            inner = [other for other in parts if other is not part and is_within(other.path, part.path)]
            return _innermost(inner, alone) or (part, found)
    return None


def _leave_out(module: str | None) -> str:
    return (
        f"Keep {module or 'that code'} out of the graph with torch.compiler.disable, or try another backend."
    )
