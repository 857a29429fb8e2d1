"""Which accelerators a side will take, told from its settings and the machine before anything loads."""

from __future__ import annotations

import glob
import os
import shutil

from bisect_hooks.core.settings import Gpus, Settings

_TPUS = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
_GPUS = ("/dev/nvidia[0-9]*",)


def variable(settings: Settings, name: str) -> str | None:
    """As the side's process will have it."""
    value = settings.get(f"env.{name}", os.environ.get(name))
    return None if value is None else str(value)


def claims_a_gpu(settings: Settings) -> bool:
    """For an engine that claims nearly all of a GPU's memory: whether this machine has one."""
    return any(map(shutil.which, ("nvidia-smi", "rocm-smi")))


def jax_takes_a_tpu(settings: Settings) -> bool:
    """A TPU has one owner. JAX takes it at its first operation, unless it is told of other platforms."""
    chosen = variable(settings, "JAX_PLATFORMS")
    return "tpu" in chosen.split(",") if chosen else _has(_TPUS)


def jax_takes_an_accelerator(settings: Settings) -> bool:
    chosen = variable(settings, "JAX_PLATFORMS")
    return chosen != "cpu" if chosen else _has((*_TPUS, *_GPUS))


def jax_environment(settings: Settings) -> dict[str, str]:
    """JAX would take three quarters of a GPU at once, and leave the other side none."""
    return {"XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")}


def gpus_of_jax(settings: Settings) -> Gpus | None:
    if variable(settings, "JAX_PLATFORMS") == "cpu":
        return None
    return Gpus(tuple(range(settings.get("tensor_parallel", 1))), certain=False)


def _has(patterns: tuple[str, ...]) -> bool:
    return any(glob.glob(pattern) for pattern in patterns)
