"""Real servers by their address: healthy in each weight format, alone and under load, and with planted mistakes."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.accuracy.context import TEXTS, Context
from benchmarks.accuracy.tables import scores
from benchmarks.accuracy.trial import Place, Result, Trial, Truth, fault_at
from bisect_cli.case.types import Case, Options, Prompt, Side
from tests import ggufs, servers

PROSE, CODE = Prompt(text=TEXTS["prose"]), Prompt(text=TEXTS["code"])
CHAT = Prompt(messages=({"role": "user", "content": "What is the capital of France?"},))
TYPES = ("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
FAULTY_TYPES = ("F16", "Q8_0", "Q4_K_M")


def _fault(cause: str) -> Truth:
    if cause == "tokenizer":
        return fault_at(Place(("tokens",), None, ("tokens",), causes=(cause,)))
    stages = ("sampling",) if cause == "sampling" else ("prefill", "decode")
    return fault_at(Place(stages, None, ("logits",), causes=(cause,)))


# By kind: llama-server's flags, and the cause.
FLAGS = {
    "RoPE base": (("--rope-freq-base", 1e6), "rope"),
    "RoPE scaling": (("--rope-scale", 4), "rope"),
    "template": (("--chat-template", "zephyr"), "tokenizer"),
    "start token": (("--override-kv", "tokenizer.ggml.add_bos_token=bool:true"), "tokenizer"),
    "penalty": (("--repeat-penalty", 1.3), "sampling"),
    "stale prefix cache": (("--cache-reuse", 4), "cache"),
}


def trials(context: Context) -> Iterator[Trial]:
    folder = context.folder / f"servers-{context.seed}"
    tiny = servers.talking_model(folder / "llama", context.seed, **ggufs.WIDE)
    yield from _llama_server("tiny", tiny, folder, TYPES, FAULTY_TYPES, tuple(FLAGS))
    yield from _windows(context, folder)
    yield from _mlx(tiny, folder)
    if model := context.hub_models().get("SmolLM2"):
        kinds = ("RoPE base", "stale prefix cache")
        yield from _llama_server("SmolLM2", Path(model), folder, FAULTY_TYPES, ("Q8_0",), kinds)


def table(results: Sequence[Result]) -> str:
    return f"{scores(results)}\n\n{scores(results, 'format')}"


def _trial(
    name: str,
    kind: str,
    format: str,
    a: Path | None,
    b: dict[str, Any],
    prompts: Sequence[Prompt],
    truth: Truth | None = None,
    **options: Any,
) -> Trial:
    server = {"engine": "server", **b}
    first = server if a is None else {"engine": "jax", "model": str(a)}
    case = Case(Side("a", first), Side("b", server), tuple(prompts), Options(**options))
    return Trial(f"{name}, {format}", kind, case, truth or Truth(), format, baselines=False)


def _healthy(name: str, format: str, model: Path, server: dict[str, Any]) -> Iterator[Trial]:
    yield _trial(name, "healthy", format, model, server, [PROSE, CHAT])
    yield _trial(name, "healthy, under load", format, model, server, [CODE], concurrency=4, repeat=2)
    yield _trial(name, "healthy, with no model", format, None, server, [PROSE])


def _llama_server(
    name: str, model: Path, folder: Path, healthy: Sequence[str], faulty: Sequence[str], kinds: Sequence[str]
) -> Iterator[Trial]:
    for type in healthy:
        gguf, label = ggufs.make_gguf(model, folder / f"{name}-{type}.gguf", type), f"llama-server, {name}"
        with servers.llama_server(gguf) as url:
            yield from _healthy(label, type, model, {"url": url})
        for kind in kinds if type in faulty else ():
            flags, cause = FLAGS[kind]
            with servers.llama_server(gguf, *flags) as url:
                prompt = CHAT if kind == "template" else PROSE
                yield _trial(label, kind, type, model, {"url": url}, [prompt], _fault(cause))


def _windows(context: Context, folder: Path) -> Iterator[Trial]:
    model = servers.talking_model(folder / "gemma2", context.seed, False, family="gemma2", **ggufs.WIDE)
    for type in FAULTY_TYPES:
        gguf = ggufs.make_gguf(model, folder / "gemma2.gguf", type)
        with servers.llama_server(gguf) as url:
            yield _trial("llama-server, Gemma 2", "healthy", type, model, {"url": url}, [PROSE])
        for window in (4, 4096):
            with servers.llama_server(
                gguf, "--override-kv", f"gemma2.attention.sliding_window=int:{window}"
            ) as url:
                yield _trial(
                    f"llama-server, {window} for 8",
                    "window",
                    type,
                    model,
                    {"url": url},
                    [PROSE],
                    _fault("mask"),
                )


def _mlx(model: Path, folder: Path) -> Iterator[Trial]:
    """One server loads each folder that a request names. It does not say its format, so it is told one for 4 bits."""
    windowed = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    mistakes = {
        "RoPE base": ("config.json", {"rope_theta": 5e5}, "rope"),
        "window": ("config.json", windowed, "mask"),
        "template": (
            "tokenizer_config.json",
            {"chat_template": ggufs.TEMPLATE.replace("assistant", "the model")},
            "tokenizer",
        ),
        "start token": (
            "tokenizer_config.json",
            {"chat_template": "{{ bos_token }}" + ggufs.TEMPLATE},
            "tokenizer",
        ),
    }
    with servers.mlx_server(model) as url:
        for format, bits in (("bfloat16", None), ("MLX 8-bit", 8), ("MLX 4-bit", 4)):
            served = servers.mlx_quantized(model, folder / f"mlx-{bits}", bits) if bits else model
            server = {"url": url, **({"format": "4bit"} if bits == 4 else {})}
            yield from _healthy("mlx_lm", format, model, server | {"served_model": str(served)})
            for kind, (file, change, cause) in mistakes.items():
                wrong = shutil.copytree(
                    served, folder / f"mlx-{bits}-{kind}", ignore=shutil.ignore_patterns("*.jinja")
                )
                settings = json.loads((wrong / file).read_text(encoding="utf-8"))
                (wrong / file).write_text(json.dumps(settings | change), encoding="utf-8")
                prompt = CHAT if cause == "tokenizer" else PROSE
                yield _trial(
                    "mlx_lm",
                    kind,
                    format,
                    model,
                    server | {"served_model": str(wrong)},
                    [prompt],
                    _fault(cause),
                )
