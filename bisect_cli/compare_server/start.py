"""Reaches the server, and chooses what it is compared with: a model, another server, or itself."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

from bisect_cli.case.addresses import is_server, shows_tensors
from bisect_cli.case.types import Case, Side
from bisect_cli.compare_server.comparison import Comparison
from bisect_cli.compare_server.with_model import with_model
from bisect_cli.compare_server.without_model import with_itself, with_server
from bisect_cli.errors import refusal_as_no_verdict
from bisect_cli.progress import Progress
from bisect_cli.recording.runtime import Runtime
from bisect_cli.recording.sources import Sources
from bisect_cli.report.build.served import write_served_report
from bisect_cli.report.model import Report
from bisect_cli.workers.pool import Pool
from bisect_hooks.engines.server.base import Server
from bisect_hooks.engines.server.engine import connect

CONCURRENCY_ALONE = 4  # the default for a server that has only itself to be compared with


def compare_server(pool: Pool, case: Case, progress: Progress) -> Report:
    swapped = shows_tensors(case.b)
    case = replace(case, a=case.b, b=case.a) if swapped else case
    alone = case.a.settings == case.b.settings
    concurrency = _concurrency(case, alone)

    def reach(side: Side, at_once: int) -> Server:
        if is_server(side):
            return stack.enter_context(connect(side.settings, case.options.timeout, at_once))
        same_weights = case.a.settings.get("model") == case.b.settings.get("model")
        return Runtime(Sources(pool).add(side), same_weights)

    with refusal_as_no_verdict(), ExitStack() as stack:
        progress("Asking the server" if is_server(case.b) else "Loading the model", None)
        comparison = Comparison(case, reach(case.b, concurrency), concurrency, swapped, progress)
        if alone:
            outcome = with_itself(comparison)
        elif shows_tensors(case.a):
            outcome = with_model(comparison, Sources(pool))
        else:
            outcome = with_server(comparison, reach(case.a, 1))
        return write_served_report(outcome)


def _concurrency(case: Case, alone: bool) -> int:
    """Unless the user says otherwise, the requests of the largest batch are sent together."""
    if not is_server(case.b):
        return 1
    sizes = Counter(prompt.batch for prompt in case.prompts if prompt.batch)
    largest_batch = max(sizes.values(), default=1)
    return case.options.concurrency or max(largest_batch, CONCURRENCY_ALONE if alone else 1)
