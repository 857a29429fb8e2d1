"""The report of a dry run."""

from __future__ import annotations

from bisect_cli.case.addresses import is_server
from bisect_cli.case.secrets import redact
from bisect_cli.case.types import Case
from bisect_cli.recording.gpus import Load
from bisect_cli.recording.plan import RUNTIME_BYTES, gpu_loads, must_take_turns, need_of
from bisect_cli.report.build.parts import unused_fields
from bisect_cli.report.model import Plan, Report, SideReport, Sides


def dry_run(case: Case) -> Report:
    needs = [need_of(side, case) for side in (case.a, case.b) if side.trace is None and not is_server(side)]
    together = not must_take_turns(case)
    sentences = [
        "Each side that is not a trace runs once. If their texts part or a fault is found, B runs once more, "
        "unwatched; a fault adds up to two passes to confirm it, and on a long prompt up to six to zoom in."
    ]
    if is_server(case.a) or is_server(case.b):
        sentences = [
            "The server is not contacted in a dry run. It would get about 25 requests, and 2 for each further prompt."
        ]
    known = all(need.known for need in needs)
    if not all(need.found for need in needs):
        sentences.append("A model is not on this machine yet, so its needs are unknown.")
    elif not known:
        sentences.append("Memory and disk are not estimated: a model has no config with a decoder's sizes.")
    sentences += map(_on_gpu, gpu_loads(case) if known else ())
    of_each = [need.memory for need in needs]
    memory = RUNTIME_BYTES + (sum(of_each) if together else max(of_each, default=0))
    plan = Plan(
        passes=len(needs),
        memory_bytes=memory if known else None,
        disk_bytes=sum(need.disk for need in needs) if known else None,
        concurrent=together,
        sentences=sentences,
    )
    a, b = (
        SideReport(settings=redact(s.settings), trace=str(s.trace) if s.trace else None)
        for s in (case.a, case.b)
    )
    unused = unused_fields(case.prompts)
    return Report(
        verdict="inconclusive",
        summary="DRY RUN: nothing was loaded.",
        plan=plan,
        not_checked=unused,
        sides=Sides(a=a, b=b),
    )


def _on_gpu(load: Load) -> str:
    needs = " and ".join(f"{need / 2**30:.1f}" for need in load.needs)
    if load.gpu.free is None:
        return f"GPU {load.gpu.index} needs {needs} GB. Its room is not known: set BISECT_CLI_GPU_MEMORY_GB."
    return f"GPU {load.gpu.index} needs {needs} GB, and has {load.gpu.free / 2**30:.1f} GB free."
