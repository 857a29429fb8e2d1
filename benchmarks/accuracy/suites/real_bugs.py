"""Silent faults of published transformers releases, and healthy pairs of releases, each side through `requires`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.accuracy.context import Context, case
from benchmarks.accuracy.tables import grouped, scores
from benchmarks.accuracy.trial import HEALTHY, Place, Result, Trial, Truth, fault_at
from bisect_cli.case.arguments import Arguments
from bisect_cli.case.build import build_case
from bisect_cli.case.types import Prompt
from bisect_cli.report.model import Report
from bisect_hooks.core.names import CACHES
from tests.environments import environment

# Where a case names no kind of cause, what the report says has to be read beside its `why`.
ANY_CAUSE = (
    "config",
    "scale",
    "state",
    "routing",
    "skipped",
    "rope",
    "mask",
    "cache",
    "layout",
    "activation",
    "norm",
)


def trials(context: Context) -> Iterator[Trial]:
    lines = json.loads(context.lines.read_bytes()) if context.lines else {}
    for file in sorted(context.cases.glob("*/case.json")) if context.cases else ():
        known = json.loads(file.read_bytes())
        made = trial(file.parent.resolve(), known)
        right = known["truth"].get("line") or lines.get(file.parent.name)
        yield replace(made, confirming=True, scorer=partial(score_line, right)) if right else made


def score_line(right: Mapping[str, Any], result: Result, report: Report) -> Result:
    """`right` has the end of a `file`'s path, and its `number`, or a list of those that are right."""
    numbers = right["number"] if isinstance(right["number"], list) else [right["number"]]
    line = report.first.line if report.first else None
    hits = [
        Path(each.file).as_posix().endswith(right["file"]) and each.number in numbers
        for each in ((line, *line.candidates) if line else ())
    ]
    outcome = "no line" if not hits else "right" if hits[0] else "a candidate" if any(hits) else "wrong"
    return replace(result, outcome=outcome)


def table(results: Sequence[Result]) -> str:
    lines = grouped([result for result in results if result.outcome], lambda result: result.outcome)
    counts = "; ".join(
        f"{name}: {len(own)} ({', '.join(r.name for r in own)})" for name, own in lines.items()
    )
    return scores(results) + (f"\n\nThe line. {counts}." if lines else "")


def trial(model: Path, known: Mapping[str, Any]) -> Trial:
    """`known` is a `case.json`: sides `a` and `b`, `token_ids`, `steps`, `truth`, and maybe `warmup_token_ids`.

    `args` are further words of the command. The truth has `tensor` and `causes`, or `module`, innermost first.
    """
    requests = [known[key] for key in ("warmup_token_ids", "token_ids") if known.get(key)]
    prompts = [Prompt(token_ids=tuple(ids), series="one" if len(requests) > 1 else None) for ids in requests]
    a, b = (_side(model, known[side]) for side in "ab")
    words = known.get("args", [])
    for flag, value in zip(words[::2], words[1::2]):
        if flag == "--prompts":
            prompts = list(build_case(Arguments(str(model), prompts_files=[model / value])).prompts)
        for side in {"-a": [a], "-b": [b], "-s": [a, b]}.get(flag, []):
            key, _, setting = value.partition("=")
            side[key] = str(model / setting) if key == "patch" else setting
    both = case(a, b, prompts, known["steps"])
    return Trial(
        model.name,
        model.name,
        both,
        _truth(known["truth"]),
        b.get("dtype", "float32"),
        baselines="args" not in known,
    )


def _side(model: Path, known: Mapping[str, str]) -> dict[str, Any]:
    settings = {"engine": "torch", "model": str(model), **known}
    if release := settings.pop("mlx-lm", None):
        settings |= {"python": str(environment("mlx")), "requires": f"mlx-lm=={release}"}
    elif (release := settings.pop("transformers")) != version("transformers"):
        settings["requires"] = f"transformers=={release}"
    return settings


def _truth(known: Mapping[str, Any]) -> Truth:
    if known["verdict"] == "agree":
        return HEALTHY
    if "module" in known:  # the last is the layer itself, which is too coarse
        causes = known.get("causes", ANY_CAUSE)
        return fault_at(
            Place((known["stage"],), known["layer"], None, None, causes, modules=known["module"][:-1])
        )
    stages, places = (known["stage"], known.get("also_stage")), []
    for tensor in known["tensor"]:
        position = known.get("cache_position", known["position"]) if tensor in CACHES else known["position"]
        positions = None if position is None else (position,)
        places.append(Place(stages, known["layer"], (tensor,), positions, known["causes"]))
    return fault_at(*places)
