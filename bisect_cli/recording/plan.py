"""What a run will need, worked out before anything loads."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from bisect_cli.case.types import DEFAULT_STEPS, Case, Prompt, Side
from bisect_cli.case.variables import gigabytes
from bisect_cli.errors import NoVerdict
from bisect_cli.recording.gpus import Load, loads
from bisect_cli.recording.requests import DEFAULT_PROMPT
from bisect_cli.recording.sources import Source, Sources, for_prompts
from bisect_cli.recording.watch import default_rows, values_per_row
from bisect_cli.workers.models import resolve
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json
from bisect_hooks.core.settings import family
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.types import Description
from bisect_hooks.decoder.config import override, read_spec
from bisect_hooks.engines import engine_info

RUNTIME_BYTES = 700 << 20  # an engine's libraries, imported
CHARACTERS_PER_TOKEN = 3


@dataclass(frozen=True)
class Need:
    memory: int = 0
    disk: int = 0
    known: bool = True
    found: bool = True  # the model is on this machine


def planned_sources(pool: Pool, case: Case, rerun_b: bool = False) -> tuple[Sources, Source, Source]:
    """The comparison's sources, and those of A and B among them. No engine has started yet."""
    sources = Sources(pool)
    recorded = {side.name: sources.add(side) for side in (case.a, case.b) if side.trace}
    traces = [source.recording for source in recorded.values() if source.recording]
    side_a, side_b = (for_prompts(side, case.prompts, traces) for side in (case.a, case.b))
    case = replace(case, a=side_a, b=side_b)
    if gpu_loads(case):  # the plan counts these two sides, and not what an earlier trial left there
        pool.keep_only([side_a, side_b])
    sources.in_turn = must_take_turns(case)
    a = recorded.get(side_a.name) or sources.add(side_a)
    b = recorded.get(side_b.name) or sources.add(side_b, fresh=rerun_b)
    return sources, a, b


def must_take_turns(case: Case) -> bool:
    live = _live(case)
    for side in live:
        exclusive = engine_info(side.settings["engine"]).exclusive
        if exclusive and exclusive(side.settings):
            return True
    if any(load.must_take_turns for load in gpu_loads(case)):
        return True
    if case.a.is_reference:
        return False  # it holds next to nothing, and B may take long to load
    return sum(need_of(side, case).memory for side in live) + RUNTIME_BYTES > _room()


def gpu_loads(case: Case) -> list[Load]:
    """The referee is not among them: it stays on the CPU. Sides with equal settings share one model."""
    sides = _live(case)[: 1 if case.a.settings == case.b.settings else 2]
    return loads([(side, need_of(side, case).memory - RUNTIME_BYTES) for side in sides])


def _live(case: Case) -> list[Side]:
    return [side for side in (case.a, case.b) if side.trace is None]


def _room() -> float:
    """The system reports the host's memory, so under a container's or a scheduler's limit the user has to say."""
    given = gigabytes("BISECT_CLI_MEMORY_GB")
    return 0.8 * psutil.virtual_memory().available if given is None else given * 2**30


def need_of(side: Side, case: Case) -> Need:
    try:
        model = resolve(side.settings["model"], download=False)
    except (NoVerdict, KeyError):
        return Need(RUNTIME_BYTES, known=False, found=False)
    stored = sum(path.stat().st_size for path in (model.glob("*.safetensors") if model.is_dir() else [model]))
    spec, narrow = None, True
    with suppress(Refusal):
        config = read_json(model / "config.json")
        narrow = config.get("dtype", config.get("torch_dtype")) in ("bfloat16", "float16")
        spec = read_spec(override(config, family(side.settings, "config.")))
    if side.is_reference:
        stored = 0  # its weights stay on disk
    if spec is None:
        return Need(RUNTIME_BYTES + 2 * stored, known=False)
    default = "float32" if side.settings["engine"] == "jax" or not narrow else "bfloat16"
    width = 4 if side.settings.get("dtype", default) == "float32" else 2
    lengths = [_length(prompt) for prompt in case.prompts or (DEFAULT_PROMPT,)]
    steps = case.options.steps or DEFAULT_STEPS
    cache = 2 * len(spec.layers) * spec.kv_heads * spec.head_dim * width
    working = 8 * max(lengths) * max(spec.mlp_width, spec.hidden) * width
    memory = RUNTIME_BYTES + stored * width // (2 if narrow else 4) + cache * (max(lengths) + steps) + working
    rows = sum(_rows(spec, length, case) + steps for length in lengths)
    return Need(
        memory,
        rows * values_per_row(spec) * width + cache * sum(lengths) + len(lengths) * steps * spec.vocab * 4,
    )


def _rows(spec: Spec, length: int, case: Case) -> int:
    rows = None if case.options.rows == "all" else default_rows(Description("", spec), [length])
    return length if rows is None else len(rows)


def _length(prompt: Prompt) -> int:
    return (
        prompt.length
        or len(prompt.token_ids or ())
        or len(str(prompt.text or prompt.messages)) // CHARACTERS_PER_TOKEN + 1
    )
