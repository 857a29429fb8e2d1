"""Healthy pairs and planted faults with B on the device, and A in float32 on the CPU.

A row that says "imitated" ran on the CPU, as all do without `--device`.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import torch

from benchmarks.accuracy import faults, subjects, tables
from benchmarks.accuracy.context import TEXTS, Context, case, trusted
from benchmarks.accuracy.imitations import IMITATIONS, Imitated
from benchmarks.accuracy.suites import modules
from benchmarks.accuracy.suites.architectures import NO_FINDING
from benchmarks.accuracy.trial import Result, Trial
from bisect_cli.case.types import Prompt, Side
from bisect_cli.version import __version__
from bisect_hooks.core.engine import Engine
from bisect_hooks.core.settings import DTYPES
from tests.checkpoints import FAMILIES

JAX = "jax"  # in the place of a torch device: the jax engine, on JAX's own first choice
EACH_REFEREE = 8  # healthy pairs for each way to compute, and as many faults
DENSE = ("gpt_neox", "smollm3", "cohere2", "olmo2", "opt")


@dataclass(frozen=True)
class Way:
    """How B computes."""

    name: str
    settings: dict[str, Any]
    wrap: Callable[[Engine], Any] | None = None
    architectures: Sequence[str] = modules.ARCHITECTURES  # for the reference to referee
    families: Sequence[str] = tuple(FAMILIES)  # for the built-in decoder


def trials(context: Context) -> Iterator[Trial]:
    for way in ways(context.device):
        yield from (_computed(way, trial) for trial in (*_healthy(context, way), *_faulty(context, way)))


def ways(device: str | None) -> Iterator[Way]:
    if device is None:
        for name, imitation in IMITATIONS.items():
            settings = {"dtype": imitation.dtype, "attention": "eager", "device": "cpu"}
            way = Way(f"{name}, imitated", settings, partial(Imitated, imitation))
            dense = [family for family in FAMILIES if family != "mixtral"]
            yield replace(way, architectures=DENSE, families=dense) if imitation.dense_only else way
    elif device == JAX:
        yield from (Way(dtype, {"engine": "jax", "dtype": dtype}, architectures=()) for dtype in DTYPES)
    else:
        # transformers' sdpa leaves Gemma 2's soft cap out, which is a real fault.
        uncapped = [family for family in FAMILIES if family != "gemma2"]
        for dtype in DTYPES:
            yield Way(f"{dtype}, eager", {"dtype": dtype, "attention": "eager", "device": device})
            yield Way(f"{dtype}, default attention", {"dtype": dtype, "device": device}, families=uncapped)
        if device.startswith("cuda"):
            tf32 = {"dtype": "float32", "attention": "eager", "env.TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
            yield Way("float32 with TF32", tf32 | {"device": device})


def _healthy(context: Context, way: Way) -> Iterator[Trial]:
    random, count = context.random("device", way.name), context.count(EACH_REFEREE)
    models = {name: context.tiny(name) for name in random.sample(way.families, min(count, len(way.families)))}
    for name in random.sample(way.architectures, min(count, len(way.architectures))):
        models[name] = context.architecture(name)
    for name, model in models.items():
        prompt = context.tokens(random.choice((1, 20, 20, 200)))
        both = case(trusted(model), {"engine": "torch", "model": model}, [prompt], 4)
        yield Trial(f"{name}, {len(prompt.token_ids or ())} tokens", way.name, both, NO_FINDING)
    for name, model in context.hub_models().items():
        both = case(trusted(model), {"engine": "torch", "model": model}, [Prompt(text=TEXTS["prose"])], 2)
        yield Trial(name, way.name, both, NO_FINDING)


def _faulty(context: Context, way: Way) -> Iterator[Trial]:
    random, dtype = context.random("device faults", way.name), way.settings["dtype"]
    in_process = not any(key.startswith("env.") for key in way.settings)  # an injection needs that
    for _ in range(context.count(EACH_REFEREE) if in_process else 0):
        injection = None
        while injection is None:
            subject, kind = (
                subjects.tiny(context, random.choice(way.families)),
                random.choice(list(faults.KINDS)),
            )
            injection = faults.draw(kind, random, subject.spec, subject.length)
        yield subject.trial(kind, [injection], dtype, way.settings.get("engine", "torch"))
    for name in random.sample(way.architectures, min(context.count(EACH_REFEREE), len(way.architectures))):
        fault = random.choice(list(modules.possible_faults(context.architecture(name), "bfloat16", random)))
        yield modules.trial(context, name, dtype, fault)


def _computed(way: Way, trial: Trial) -> Trial:
    def tamper(engine: Engine) -> Engine:
        engine = way.wrap(engine) if way.wrap else engine
        return trial.tamper(engine) if trial.tamper else engine

    both, healthy = (
        each and replace(each, b=Side("b", {**each.b.settings, **way.settings}))
        for each in (trial.case, trial.healthy)
    )
    assert both is not None
    changes = {"kind": way.name, "format": way.settings["dtype"], "baselines": False}
    return replace(trial, case=both, healthy=healthy, tamper=tamper, **changes)


def machine(device: str) -> str:
    """What an issue about this device should say first."""
    if device == JAX:
        name = jax.devices()[0].device_kind
    elif device.startswith("cuda"):
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        name = f"{torch.cuda.get_device_name(device)}, {toolkit}"
    else:
        name = platform.processor() or platform.machine()
    releases = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "jax"))
    return f"bisect-cli {__version__} on `{device}` ({name}); {platform.platform()}; {releases}"


def table(results: Sequence[Result]) -> str:
    rows = []
    for name, group in (tables.grouped(results, lambda result: result.kind) | {"**all**": results}).items():
        healthy = [result for result in group if not result.faulty]
        counted = [result for result in group if result.faulty and result.counts]
        rows.append(
            [
                name,
                len(healthy),
                sum(not result.right for result in healthy),
                len(counted),
                sum(result.right for result in counted),
                sum(result.cause == "wrong" for result in group),
                len(group) - len(healthy) - len(counted),
            ]
        )
    header = [
        "B",
        "healthy pairs",
        "false alarms",
        "faults",
        "placed",
        "wrong cause",
        "faults too small to count",
    ]
    missed = [result for result in results if result.cause == "wrong" or (result.counts and not result.right)]
    lines = "".join(f"\n- {result.kind}: `{result.name}`: {result.said}" for result in missed)
    return tables.table(header, rows) + (f"\n{lines}" if lines else "")
