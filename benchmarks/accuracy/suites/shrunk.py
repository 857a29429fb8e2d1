"""The real bugs of `--cases`, each grown to 12 layers and then given to `shrink --random-weights`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.accuracy import tables
from benchmarks.accuracy.context import Context
from benchmarks.accuracy.local import LocalPool
from benchmarks.accuracy.suites import real_bugs
from benchmarks.accuracy.trial import Result, Trial
from bisect_cli.case.types import Case
from bisect_cli.report.model import Report
from bisect_cli.shrinking import layers
from bisect_cli.shrinking.checkpoint import Checkpoint, read_checkpoint
from bisect_cli.shrinking.course import on_folder
from bisect_cli.shrinking.live import shrink_in

GROWN_LAYERS = 12
MOST_LAYERS, MOST_BYTES = 2, 5_000_000
SCRIPT_WORKS = "the script shows it"


def trials(context: Context) -> Iterator[Trial]:
    for file in sorted(context.cases.glob("*/case.json")) if context.cases else ():
        known = json.loads(file.read_bytes())
        if known["truth"]["verdict"] == "diverge":
            made = real_bugs.trial(file.parent.resolve(), known)
            runner = partial(_grow_and_shrink, context.folder / f"shrunk-{made.name}")
            yield replace(made, runner=runner, scorer=_score, baselines=False)


def grown(checkpoint: Checkpoint) -> Checkpoint:
    """Its layers over and over. Those that the config counts from the start or the end stay there."""
    [depth] = set(layers.stacks(checkpoint).values())
    repeated = [layer % depth for layer in range(GROWN_LAYERS)]
    counted = (key for key in checkpoint.config if layers.counts_from_an_end(key) and checkpoint.config[key])
    return layers.with_layers(checkpoint, depth, sorted(repeated) if any(counted) else repeated)


def _grow_and_shrink(folder: Path, pool: LocalPool, case: Case) -> Report:
    checkpoints = (grown(read_checkpoint(Path(case.a.settings["model"]))),)
    checkpoints[0].write(folder)
    case = on_folder(case, folder, checkpoints)
    out = folder.with_name(f"{folder.name}-out")
    with patch.object(pool, "no_verdict", Exception):  # an engine may well crash on a candidate
        return shrink_in(pool, case, checkpoints, out, True, lambda number, trial: None)[1]


def _score(result: Result, report: Report) -> Result:
    """That the fault stays the same is `shrink`'s own test. Whether it is the right one is for `real_bugs`."""
    shrink = report.shrink
    if shrink is None or shrink.layers is None or shrink.bytes is None:
        why = " ".join(shrink.summary) if shrink else report.summary
        return replace(result, right=False, cause="none", outcome=why, said=why)
    notes = [note.kind for note in shrink.notes]
    small = shrink.layers <= MOST_LAYERS and shrink.bytes <= MOST_BYTES and "not_repeatable" not in notes
    weights = "random" if shrink.random_weights else "real"
    outcome = (
        f"{shrink.layers} of 12 layers, {shrink.bytes / 1000:.0f} kB of {weights} weights, {shrink.runs} runs"
    )
    outcome += f" ({', '.join(notes)})" if notes else ""
    about_script = [note.message for note in shrink.notes if note.kind == "script"]
    outcome += f"; {about_script[0] if about_script else SCRIPT_WORKS}"
    return replace(result, right=small, cause="none", outcome=outcome, said=outcome)


def table(results: Sequence[Result]) -> str:
    reached = sum(result.right for result in results)
    rows = [[result.name, result.outcome] for result in results]
    scripts = sum(SCRIPT_WORKS in result.outcome for result in results)
    headline = f"{reached} of {len(results)} reach {MOST_LAYERS} layers and {MOST_BYTES // 10**6} MB."
    headline += f" {scripts} have a script that shows the difference."
    return f"{tables.table(['case', 'result'], rows)}\n\n{headline}"
