"""The machine's GPUs, and what the sides would put on each."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bisect_cli.case.types import Side
from bisect_cli.case.variables import gigabytes
from bisect_hooks.core.devices import variable
from bisect_hooks.core.settings import Gpus
from bisect_hooks.engines import engine_info

CONTEXT_BYTES = 600 << 20  # what a process keeps on a GPU for its kernels and their workspace
_USABLE = 0.9  # of the free memory: an allocator wastes some
_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits")


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str = ""
    free: float | None = None  # bytes


@dataclass(frozen=True)
class Load:
    gpu: Gpu
    needs: tuple[int, ...]  # bytes, of each side that uses it

    @property
    def must_take_turns(self) -> bool:
        """Where the room is not known, it is not risked."""
        return len(self.needs) > 1 and sum(self.needs) > _USABLE * (self.gpu.free or 0)


def loads(sides: Sequence[tuple[Side, int]]) -> list[Load]:
    """Each side comes with the bytes of its model, its cache and its working memory."""
    asked = [(side, size, gpus) for side, size in sides if (gpus := _asked_by(side))]
    listed = _listed() if asked else []
    needs: dict[Gpu, list[int]] = {}
    for side, size, gpus in asked:
        if not (listed or gpus.certain):
            continue
        visible = _visible(listed or [Gpu(str(n)) for n in range(max(gpus.numbers or (0,)) + 1)], side)
        taken = [gpu for number, gpu in enumerate(visible) if gpus.numbers is None or number in gpus.numbers]
        for gpu in taken:
            needs.setdefault(gpu, []).append(CONTEXT_BYTES + size // len(taken))
    return [Load(_with_given_room(gpu), tuple(sizes)) for gpu, sizes in needs.items()]


def _asked_by(side: Side) -> Gpus | None:
    gpus = engine_info(side.settings["engine"]).gpus
    return gpus(side.settings) if gpus else None


def _listed() -> list[Gpu]:
    """Only NVIDIA's are listed. One that shares the host's memory gives no figure."""
    try:
        lines = subprocess.run(
            _QUERY, capture_output=True, text=True, timeout=20, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in lines if line.count(",") == 2]
    return [Gpu(index, uuid, int(free) << 20 if free.isdigit() else None) for index, uuid, free in rows]


def _visible(gpus: list[Gpu], side: Side) -> list[Gpu]:
    names = variable(side.settings, "CUDA_VISIBLE_DEVICES")
    if names is None:
        return gpus

    def named(name: str) -> Gpu:
        found = (
            gpu
            for gpu in gpus
            if name == gpu.index or (name.startswith("GPU-") and gpu.uuid.startswith(name))
        )
        return next(found, Gpu(name))

    return [named(name.strip()) for name in names.split(",") if name.strip() not in ("", "-1")]


def _with_given_room(gpu: Gpu) -> Gpu:
    given = gigabytes("BISECT_CLI_GPU_MEMORY_GB")
    return gpu if given is None else replace(gpu, free=given * 2**30)
