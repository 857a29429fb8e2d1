"""Which quantised weights cost the most KL. A large error in a layer's output may matter little to the logits."""

from __future__ import annotations

import json
from collections.abc import Sequence

from bisect_cli.errors import NoVerdict
from bisect_cli.explain.line import runs_torch
from bisect_cli.judge.evidence import Evidence
from bisect_cli.judge.recorded import Pair
from bisect_cli.judge.results import Cost
from bisect_cli.recording.passes import Passes
from bisect_cli.workers.tensors import save_tensors
from bisect_hooks.core.names import label
from bisect_hooks.core.operators import MOST_WEIGHED_TOKENS, WEIGHED, Probe, Weighing
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import UNWATCHED, Request


def with_kl(passes: Passes, pairs: Sequence[Pair], evidence: Evidence) -> list[Cost]:
    """The costs, each with its KL in the first request, where B runs on torch and that request is short."""
    side = pairs[0].b if pairs else None
    if side is None or not evidence.added_errors or not runs_torch(passes.b):
        return evidence.costs
    tokens = tuple(map(int, side.tokens[: len(side.line.prompt) + side.steps - 1]))
    if len(tokens) > MOST_WEIGHED_TOKENS:
        return evidence.costs
    passes.progress("Weighing the quantised weights", None)
    added = evidence.added_errors
    positions = {name: json.dumps(error.positions.tolist()) for name, error in added.items()}
    least = Request(0, (tokens[:1],), 1)  # a probe goes with a run
    with passes.b.temporary_folder() as folder:
        file = folder / "errors.safetensors"
        save_tensors(file, {name: error.values for name, error in added.items()}, positions)
        probe = Probe(weigh=Weighing(str(file), tokens, side.steps))
        try:
            trace = passes.b.record(Job((least,), UNWATCHED, probe=probe), fresh=True)
        except NoVerdict:
            return evidence.costs  # such as a model with no backward pass
    kls = json.loads((trace.path / WEIGHED).read_bytes())
    return [
        cost.model_copy(update={"kl": kls.get(label(cost.layer, cost.tensor))}) for cost in evidence.costs
    ]
