"""Scores the tool on faults whose place is known. Prints Markdown; each miss goes to stderr as it happens."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.accuracy import suites

# Work on the tool with a seed under 100. If a miss on this one leads to a change, replace it.
HELD_OUT_SEED = 425


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=HELD_OUT_SEED, help="nothing was tuned on the default, %(default)s"
    )
    parser.add_argument("--only", action="append", choices=suites.names(), help="a suite; may be repeated")
    parser.add_argument("--match", default="", help="only trials whose kind or name holds this text")
    parser.add_argument("--size", type=float, default=1.0, help="scales the number of trials (default: 1)")
    parser.add_argument("--tiny", action="store_true", help="leave out the models from the hub")
    parser.add_argument(
        "--cases", type=Path, help="a folder of real bugs, each a checkpoint with a case.json"
    )
    parser.add_argument("--lines", type=Path, help="the right lines of those cases, by name")
    parser.add_argument(
        "--device", help="qualify this device: cuda, mps or another of torch's, or jax for JAX's own (a TPU)"
    )
    parser.add_argument("--json", type=Path, help="write every trial's result here")
    options = parser.parse_args()
    if options.device and set(options.only or ()) - {"device"}:
        parser.error("--device runs the suite named device, and no other")
    if options.cases and not any(options.cases.glob("*/case.json")):
        parser.error(f"{options.cases} has no folder with a case.json")
    if not options.cases and (needy := {"real_bugs", "shrunk"} & set(options.only or ())):
        parser.error(f"{min(needy)} needs --cases")
    if options.lines and not options.lines.is_file():
        parser.error(f"there is no file {options.lines}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")
    os.environ.setdefault(
        "OMP_NUM_THREADS", "1"
    )  # before numpy and torch load: tiny products only spin on more
    if options.device:
        options.only = ["device"]
        print(f"{_machine(parser, options.device)}; seed {options.seed}, size {options.size:g}\n")
    else:
        print(f"Seed {options.seed}, size {options.size:g}\n")
    _run(options)


def _machine(parser: argparse.ArgumentParser, device: str) -> str:
    import torch

    from benchmarks.accuracy.suites.device import JAX, machine

    try:
        torch.ones(1, device="cpu" if device == JAX else device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"torch cannot use the device {device}: {str(error).splitlines()[0][:200]}")
    return machine(device)


def _run(options: argparse.Namespace) -> None:
    import jax

    from benchmarks.accuracy.context import Context
    from benchmarks.accuracy.local import LocalPool
    from benchmarks.accuracy.run import run_suite
    from benchmarks.accuracy.tables import markdown
    from bisect_cli.workers.cache import COMPILED, cache_root

    jax.config.update("jax_compilation_cache_dir", str(cache_root() / COMPILED))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    results = []
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, LocalPool() as pool:
            context = Context(
                Path(folder),
                options.seed,
                options.size,
                not options.tiny,
                options.cases,
                options.lines,
                options.device,
            )
            for name in options.only or suites.names():
                print(f"Running {name}", file=sys.stderr)
                for result in run_suite(name, context, pool, options.match):
                    results.append(result)
                    if result.cause == "wrong" or (result.counts and not result.right):
                        what = "wrong cause" if result.right else "miss"
                        print(f"  {what}: {result.kind}: {result.name}: {result.said}", file=sys.stderr)
    finally:  # an interrupted run keeps what it has
        if options.json:
            document = {"seed": options.seed, "size": options.size, "results": [asdict(r) for r in results]}
            options.json.write_text(json.dumps(document, indent=1), encoding="utf-8")
    print(markdown(results))


if __name__ == "__main__":
    main()
