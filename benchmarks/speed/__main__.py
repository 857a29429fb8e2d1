"""Measures each target and prints it as a line of a Markdown table."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed.large import make_large
from benchmarks.speed.meter import Cost, measure
from benchmarks.speed.no_side_a import no_side_a
from benchmarks.speed.plain import short_prompt
from benchmarks.speed.reference import write_model
from bisect_cli.workers.models import resolve
from tests.checkpoints import make_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 16
TINY = Path(__file__).parents[2] / "examples" / "tiny-model"
SMALL_LLAMA = {"hidden_size": 256, "intermediate_size": 768, "max_position_embeddings": 8192}
GB = 2**30
Settings = dict[str, Any]
Lines = Iterator[tuple[str, str]]


def sides(engine: str, model: Path | None = None, **b: Any) -> tuple[Settings, Settings]:
    """A healthy pair: two attention kernels in float32, unless `b` says otherwise."""
    a = {"engine": engine, "model": str(model or resolve(MODEL)), "dtype": "float32"}
    return a, a | (b or {"attention": "eager" if engine == "torch" else "sdpa"})


def plain(side: Settings, length: int, steps: int = STEPS, requests: int = 1) -> Cost:
    numbers = map(str, (length, steps, requests))
    return measure([sys.executable, "-m", "benchmarks.speed.plain", json.dumps(side), *numbers])


def run(
    a: Settings, b: Settings, length: int, *more: str, cache: str | None = None, **variables: str
) -> Cost:
    """Cold, unless a `cache` folder is given."""
    words = [
        word
        for flag, side in (("-a", a), ("-b", b))
        for k, v in side.items()
        if k != "model"
        for word in (flag, f"{k}={v}")
    ]
    command = [sys.executable, "-m", "bisect_cli", "run", a["model"], *words]
    command += [] if "--prompts" in more else ["--prompt-length", str(length)]
    with tempfile.TemporaryDirectory() as cold:
        return measure([*command, "--json", "-", *more], {"BISECT_CLI_CACHE": cache or cold, **variables})


def verdict(cost: Cost) -> str:
    return json.loads(cost.stdout)["verdict"]


def against_plain(a: Settings, b: Settings, length: int, steps: int = STEPS, requests: int = 1) -> str:
    with tempfile.TemporaryDirectory() as folder:
        more = ["--steps", str(steps)]
        if requests > 1:
            file = Path(folder) / "requests.jsonl"
            lines = (json.dumps({"token_ids": short_prompt(length, number)}) for number in range(requests))
            file.write_text("\n".join(lines))
            more += ["--prompts", str(file)]
        whole = run(a, b, length, *more)
    alone = [plain(side, length, steps, requests) for side in (a, b)]
    seconds, memory = sum(cost.cpu for cost in alone), sum(cost.memory for cost in alone)
    times = f"{whole.cpu / seconds:.2f} ({whole.cpu:.0f} s over {seconds:.0f} s"
    return f"{times}; {whole.memory / GB:.2f} GB and {memory / GB:.2f} GB; {verdict(whole)})"


def cold(options: argparse.Namespace) -> Lines:
    for engine in options.engines:
        for length in options.tokens:
            yield f"cold run over plain, {engine}, {length:,} tokens", against_plain(*sides(engine), length)


def narrow(options: argparse.Namespace) -> Lines:
    for engine in options.engines:
        yield (
            f"the same with B in bfloat16, {engine}, 512 tokens",
            against_plain(*sides(engine, dtype="bfloat16"), 512),
        )


def diverge(options: argparse.Namespace) -> Lines:
    """B has another activation, so its cause is tested and confirmed, and its line is sought."""
    a, b = sides("torch", **{"config.hidden_act": "gelu"})
    yield "a divergence with its cause and line over plain, torch, 32 tokens", against_plain(a, b, 32)


def reference(options: argparse.Namespace) -> Lines:
    """An architecture that the built-in decoder lacks."""
    model = resolve("EleutherAI/pythia-70m")
    for length in options.tokens:
        yield (
            f"cold run over plain, pythia-70m, {length:,} tokens",
            against_plain(*sides("torch", model), length),
        )


def forward(options: argparse.Namespace) -> Lines:
    for engine in options.engines:
        command = [sys.executable, "-m", "benchmarks.speed.forward", engine, str(resolve(MODEL))]
        for name, ratio in json.loads(measure([*command, str(options.rounds)]).stdout).items():
            yield f"a forward pass of 512 tokens over a plain one, {engine}: {name}", f"{ratio:.2f}"


def second(options: argparse.Namespace) -> Lines:
    a, b = sides("torch")
    with tempfile.TemporaryDirectory() as cache:
        first, again = run(a, b, 512, cache=cache), run(a, a | {"cache": "static"}, 512, cache=cache)
    yield "a second run with only B changed, over the first", f"{again.cpu / first.cpu:.2f}"


def memory(options: argparse.Namespace) -> Lines:
    for engine in options.engines:
        a, b = sides(engine)
        whole, larger = (
            run(a, b, 2048, BISECT_CLI_MEMORY_GB="1"),
            max(plain(side, 2048).memory for side in (a, b)),
        )
        limit = (1.25 * larger + GB) / GB
        yield (
            f"peak memory when it is short, {engine}, 2,048 tokens",
            f"{whole.memory / GB:.2f} GB; the target is {limit:.2f}",
        )


def small_models(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, Settings, Settings]]:
    """Where the model costs least, our own work shows most."""
    for name in options.models:
        if name == "tiny":
            model = TINY
        elif name == "llama":
            model = make_checkpoint(folder / name, num_hidden_layers=4, **SMALL_LLAMA)
        else:
            sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
            write_model(str(model := folder / name), sizes | {"vocab_size": 256})
        for engine in options.engines:
            if engine == "torch" or name != "olmo2":
                yield f"{name}, {engine}", *sides(engine, model)


def steps(options: argparse.Namespace) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        for name, a, b in small_models(Path(folder), options):
            for count in options.steps:
                yield f"{count:,} steps over plain, {name}", against_plain(a, b, 32, count)


def layers(options: argparse.Namespace) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        for count in options.layers:
            model = make_checkpoint(Path(folder) / str(count), num_hidden_layers=count, **SMALL_LLAMA)
            for engine in options.engines:
                yield f"{count} layers over plain, llama, {engine}", against_plain(*sides(engine, model), 400)


def requests(options: argparse.Namespace) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        for name, a, b in small_models(Path(folder), options):
            for count in options.requests:
                yield f"{count:,} requests over plain, {name}", against_plain(a, b, 8, requests=count)


def many(options: argparse.Namespace) -> Lines:
    """The vocabulary is of a real size, since it is the logits that would fill the memory."""
    with tempfile.TemporaryDirectory() as folder:
        model = make_checkpoint(Path(folder) / "model", vocab_size=32768, num_hidden_layers=2)
        for count in (100, 1000):
            file = Path(folder) / f"{count}.jsonl"
            file.write_text("".join(f'{{"token_ids": [5, 6, 7, {8 + n}]}}\n' for n in range(count)))
            command = [sys.executable, "-m", "bisect_cli", "run", str(model), "-b", "attention=sdpa"]
            command += ["--prompts", str(file), "--steps", "4", "--rows", "all", "--json", "-"]
            whole = measure(command, {"BISECT_CLI_CACHE": str(Path(folder) / f"cache-{count}")})
            result = f"{verdict(whole)} in {whole.memory / GB:.2f} GB and {whole.cpu:.0f} s"
            yield f"{count:,} requests with --rows all", result


def bundle(options: argparse.Namespace) -> Lines:
    patch = f"{Path(__file__).parents[2] / 'examples' / 'my_change.py'}:apply"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "bug.zip"
        whole = run(*sides("torch", patch=patch), 4096, "--bundle", str(path))
        size = path.stat().st_size / 1e6
    yield "a bundle with sketches and the culprit's layer, 4,096 tokens", f"{size:.1f} MB ({verdict(whole)})"


def large(options: argparse.Namespace) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        model = make_large(Path(folder), options.large_layers)
        a = {"engine": "jax", "model": str(model), "dtype": "bfloat16"}
        for length in options.large_tokens:
            whole = run(a, a | {"cache_length": 8192}, length, "--steps", "4", BISECT_CLI_MEMORY_GB="1")
            yield (
                f"Gemma 3 4B's shapes, {options.large_layers} layers, jax, bfloat16, {length:,} tokens, 4 steps",
                f"{verdict(whole)} in {whole.memory / GB:.2f} GB and {whole.cpu:.0f} s",
            )


PARTS: dict[str, Callable[[argparse.Namespace], Lines]] = {
    part.__name__: part
    for part in (
        cold,
        narrow,
        diverge,
        reference,
        forward,
        second,
        memory,
        steps,
        layers,
        requests,
        many,
        bundle,
        large,
        no_side_a,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--engines", nargs="+", choices=("torch", "jax"), default=["torch", "jax"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[32, 512, 4096])
    parser.add_argument("--steps", nargs="+", type=int, default=[160, 1600])
    parser.add_argument("--layers", nargs="+", type=int, default=[4, 40])
    parser.add_argument("--requests", nargs="+", type=int, default=[20, 200])
    small = ["tiny", "llama", "olmo2"]
    parser.add_argument("--models", nargs="+", choices=small, default=small, help="for steps and requests")
    parser.add_argument("--rounds", type=int, default=15, help="of the forward pass")
    parser.add_argument("--large-layers", type=int, default=34, help="of the 34 that Gemma 3 4B has")
    parser.add_argument("--large-tokens", nargs="+", type=int, default=[4096])
    chosen = parser.parse_args()
    print("| what | measured |\n|---|---|")
    for name in chosen.only:
        for line in PARTS[name](chosen):
            print(f"| {line[0]} | {line[1]} |", flush=True)
