"""The plan on machines with accelerators. A script stands in for nvidia-smi, and nothing is loaded on a device."""

import os
from pathlib import Path

import psutil
import pytest

from bisect_cli.case.types import Case, Options, Side
from bisect_cli.errors import CaseError
from bisect_cli.recording.gpus import CONTEXT_BYTES
from bisect_cli.recording.plan import gpu_loads, must_take_turns
from bisect_cli.recording.sources import Sources
from bisect_cli.referee.choice import reference_source
from bisect_cli.report.build.plan import dry_run
from bisect_cli.workers.pool import Pool
from bisect_hooks.core import devices

ONE_SIDE, TWO_SIDES = (int(share * CONTEXT_BYTES) >> 20 for share in (1.5, 3))
CUDA = {"engine": "torch", "device": "cuda"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "BISECT_CLI_GPU_MEMORY_GB"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("BISECT_CLI_MEMORY_GB", "100")
    monkeypatch.setenv("PATH", str(tmp_path))

    def with_gpus(*free):
        lines = "".join(f"echo '{index}, GPU-{index}abc, {room}'\n" for index, room in enumerate(free))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return with_gpus


@pytest.fixture
def pair(lab):
    return lambda a, b: Case(lab.side("a", a), lab.side("b", {"dtype": "bfloat16", **b}), (), Options())


@pytest.mark.parametrize(
    ("free", "a", "b", "turns"),
    [
        ([TWO_SIDES], CUDA, CUDA, False),
        ([ONE_SIDE], CUDA, CUDA, True),
        ([ONE_SIDE], {"engine": "torch"}, CUDA, False),
        ([ONE_SIDE], {"engine": "jax"}, CUDA, True),
        ([ONE_SIDE], {"engine": "jax", "env.JAX_PLATFORMS": "cpu"}, CUDA, False),
        ([ONE_SIDE, ONE_SIDE], CUDA, CUDA | {"device": "cuda:1"}, False),
        ([TWO_SIDES, ONE_SIDE], CUDA | {"env.CUDA_VISIBLE_DEVICES": 1}, CUDA | {"device": "cuda:1"}, True),
        ([ONE_SIDE, ONE_SIDE], CUDA | {"env.CUDA_VISIBLE_DEVICES": "GPU-1a"}, CUDA, False),
        ([ONE_SIDE], CUDA, {"engine": "torch", "engine_args.device_map.model.layers": 0}, True),
        ([TWO_SIDES], CUDA, {"engine": "torch", "engine_args.device_map": "auto"}, True),
        (["[N/A]"], CUDA, CUDA, True),
    ],
)
def test_sides_take_turns_where_one_gpu_cannot_hold_both(machine, pair, free, a, b, turns):
    machine(*free)
    assert must_take_turns(pair(a, b)) == turns


def test_on_a_gpu_of_unknown_size_sides_take_turns_until_it_is_given(machine, pair, monkeypatch):
    assert must_take_turns(pair(CUDA, CUDA)) and not gpu_loads(pair({"engine": "jax"}, {"engine": "jax"}))
    monkeypatch.setenv("BISECT_CLI_GPU_MEMORY_GB", "24")
    assert not must_take_turns(pair(CUDA, CUDA))
    monkeypatch.setenv("BISECT_CLI_GPU_MEMORY_GB", "a lot")
    with pytest.raises(CaseError, match="number of gigabytes"):
        must_take_turns(pair(CUDA, CUDA))


def test_a_dry_run_says_what_each_gpu_needs(machine, pair):
    machine(1024)
    plan = dry_run(pair(CUDA, CUDA)).plan
    assert not plan.concurrent and "GPU 0 needs 0.6 and 0.6 GB, and has 1.0 GB free." in plan.sentences


@pytest.mark.parametrize("engine", ["jax", "python"])
def test_sides_take_turns_on_a_tpu(machine, pair, monkeypatch, tmp_path, engine):
    both, on_cpu = {"engine": engine}, {"engine": engine, "env.JAX_PLATFORMS": "cpu"}
    monkeypatch.setattr(devices, "_TPUS", (str(tmp_path / "accel[0-9]*"),))
    assert not must_take_turns(pair(both, both))
    (tmp_path / "accel0").touch()
    assert must_take_turns(pair(both, both)) and not must_take_turns(pair(on_cpu, on_cpu))


def test_a_turn_also_ends_the_processes_of_an_earlier_comparison(tmp_path, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "cache"))
    (tmp_path / "entry.py").write_text(
        "import os\ndef load(settings):\n"
        "    print(os.getpid(), os.environ['BISECT_CLI_SCRATCH'], end='', file=open(settings['env.PID'], 'w'))\n"
        "    return lambda ids: None\n"
    )
    settings = {"engine": "python", "entry": f"{tmp_path / 'entry.py'}:load"}
    with Pool() as pool:
        for name in ("earlier", "later"):
            side = Side("b", settings | {"env.PID": str(tmp_path / name)})
            Sources(pool, in_turn=True).add(side).runner.describe()
        noted = [(tmp_path / name).read_text().split(" ", 1) for name in ("earlier", "later")]
        assert [psutil.pid_exists(int(pid)) for pid, _ in noted] == [False, True]
        assert [os.path.isdir(scratch) for _, scratch in noted] == [False, True]


def test_the_reference_takes_neither_the_device_nor_the_kernel_of_a_side(lab):
    sources = Sources(lab.pool)
    a = sources.add(lab.side("a", {"engine": "torch", "device": "cpu", "attention": "sdpa"}))
    b = sources.add(lab.side("b", {}))
    referee = reference_source(sources, Path(lab.model()), a.settings, a, b).side
    assert (set(referee.settings), referee.host) == ({"engine", "model"}, None)
