"""Damages each kind of file that the tool reads, and takes it through the real command, in this process.

    python -m benchmarks.fuzz [--seconds 120] [--seed 0] [--only manifest]

A trial fails if the command fails in itself, warns, runs out of its capped memory, takes too long, or lets an
escape code reach the terminal. Trial N is the same on every machine: `--seed N --seconds 0` repeats it.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np

from benchmarks.damage import damage_arrays, damage_bytes, damage_json
from bisect_cli.cli.main import invoke
from bisect_hooks.core.memory import capped
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.types import Request, Watch
from tests.checkpoints import make_checkpoint

MEMORY_BYTES = 512 << 20  # beyond what the process has
CPU_SECONDS = 10.0
EXAMPLES = Path(__file__).parents[1] / "examples"
PART = "rank-0-part-0.safetensors"


class Broke(AssertionError):
    pass


def command(*words: object) -> tuple[int, str]:
    """The exit status and all that was printed, standard error last. Raises Broke."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace") for _ in range(2))
    start = time.process_time()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ, BISECT_CLI_DEBUG="1", NO_COLOR="1", HF_HUB_OFFLINE="1"),
        # It would start an engine, which takes as long as a hundred trials and cannot change the verdict.
        mock.patch("bisect_cli.explain.confirm.trials", return_value=[]),
        warnings.catch_warnings(),
        capped(MEMORY_BYTES),
    ):
        warnings.simplefilter("error", RuntimeWarning)
        status = invoke([str(word) for word in words])
    out.seek(0)
    err.seek(0)
    text = out.read() + err.read()
    if "bisect-cli itself failed" in text or "Out of memory" in text:
        raise Broke("\n".join(line[:200] for line in text.splitlines()[-14:-1]))
    if "\x1b" in text:
        raise Broke(f"an escape code reached the terminal: {text[text.index(chr(27)) :][:40]!r}")
    if time.process_time() - start > CPU_SECONDS:
        raise Broke(f"it took over {CPU_SECONDS:g} seconds")
    return status, text


class Samples:
    """Sound files of each kind. A method that takes `random` is a target: it damages a copy, and uses it."""

    def __init__(self, folder: Path) -> None:
        from bisect_hooks.engines.jax.engine import load

        self.work, self.good, self.bad = folder / "work", folder / "good", folder / "bad"
        self.model = make_checkpoint(folder / "model", "mistral", num_hidden_layers=2, sliding_window=4)
        patch = folder / "patch.py"
        patch.write_text("def apply(_):\n    return lambda name, x: x * (1 + (name == 'layers.1.attn'))\n")
        request = Request(0, ((5, 17, 33, 9, 64),), 2, ((7, 8),), numbers=(0,), texts=("Hi",))
        settings = {"engine": "jax", "model": str(self.model)}
        job = Job((request,), Watch(positions=(0, 1, 3), sketch=("out",)), settings=settings)
        record(load(settings), job, self.good)
        record(load({**settings, "patch": f"{patch}:apply"}), job, self.bad)
        self.saved, self.zipped = folder / "report.json", folder / "bug.zip"
        status, text = command("run", self.good, self.bad, "--json", self.saved, "--bundle", self.zipped)
        assert status == 1, text

    def fresh(self, source: Path | None = None) -> Path:
        shutil.rmtree(self.work, ignore_errors=True)
        if source:
            return Path(shutil.copytree(source, self.work))
        self.work.mkdir()
        return self.work

    def manifest(self, random: Random) -> None:
        trace = self.fresh(random.choice([self.good, self.bad]))
        _rewrite(trace / "manifest.json", random)
        self._use(trace, random)

    def arrays(self, random: Random) -> None:
        trace = self.fresh(random.choice([self.good, self.bad]))
        if random.random() < 0.15:
            (trace / PART).write_bytes(damage_bytes((trace / PART).read_bytes(), random))
        else:
            damage_arrays(
                self.bad / PART if random.random() < 0.3 else self.good / PART, trace / PART, random
            )
        if random.random() < 0.3:  # with no referee, drift decides
            data = json.loads((trace / "manifest.json").read_bytes())
            (trace / "manifest.json").write_text(json.dumps(data | {"settings": {}}))
        self._use(trace, random)

    def checkpoint(self, random: Random) -> None:
        model = self.fresh(self.model)
        _rewrite(model / "config.json", random)
        command("run", model, "-b", "dtype=float16", "--dry-run")
        command("run", self.good, self.bad, "--referee", model)

    def report(self, random: Random) -> None:
        path = Path(shutil.copy(self.saved, self.fresh()))
        _rewrite(path, random)
        views = [[], ["--markdown", "-"], ["--json", "-"], ["--html", os.devnull], ["--layer", 1]]
        command("show", path, *random.choice(views))

    def bundle(self, random: Random) -> None:
        path = self.fresh() / "bug.zip"
        if random.random() < 0.5:
            path.write_bytes(damage_bytes(self.zipped.read_bytes(), random))
        else:
            with zipfile.ZipFile(self.zipped) as sound, zipfile.ZipFile(path, "w") as archive:
                archive.writestr("report.json", sound.read("report.json"))
                archive.writestr("case.json", damage_json(sound.read("case.json"), random))
        command("show", path)
        command("run", path, "--dry-run")

    def case(self, random: Random) -> None:
        name = random.choice(["case.json", "case.json", "overflow.toml", "rounding.yaml", "requests.jsonl"])
        path = self.fresh() / name
        if name == "case.json":
            requests = [
                "Hi",
                {"token_ids": [1], "batch": "x"},
                {"messages": [{"role": "user", "content": "?"}]},
            ]
            b = {"cache_length": 64, "config": {"rope_theta": 10.0}, "names": {"l-{layer}": "out"}}
            run = {"steps": 2, "rows": "0-3", "ignore": ["q"], "max_kl": 1.0}
            path.write_text(json.dumps({"model": str(self.model), "b": b, "run": run, "requests": requests}))
            _rewrite(path, random)
        else:
            path.write_bytes(damage_bytes((EXAMPLES / name).read_bytes(), random))
        command("run", *([self.model, "--prompts"] if name.endswith(".jsonl") else []), path, "--dry-run")

    def dump(self, random: Random) -> None:
        folder = self.fresh()
        (folder / "tokens.json").write_text('{"prompt": [1, 4], "tokens": [5], "logprobs": [-0.4]}')
        (folder / "names.json").write_text('{"l-{layer}": "out"}')
        shape = random.choice([(2, 64), (2, 64), (), (0,), (2, 0), (3, 64), (1, 2, 4, 16), (2, 2, 64)])
        np.save(folder / "l-0.npy", np.ones(shape, np.float32))
        _rewrite(folder / random.choice(["tokens.json", "names.json", "l-0.npy"]), random)
        if command("import", folder, "-o", folder / "trace")[0] == 0:
            command("show", folder / "trace")

    def _use(self, trace: Path, random: Random) -> None:
        command("show", trace, *random.choice([[], [], ["--layer", 1], ["--tensor", "logits"]]))
        sides = random.choice([(self.good, trace), (self.good, trace), (trace, self.bad), (trace, trace)])
        command("run", *sides, "--json", "-", *random.choice([[], [], [], ["--threshold", 0.01]]))


TARGETS: dict[str, Callable[[Samples, Random], None]] = {
    name: getattr(Samples, name)
    for name in ("manifest", "arrays", "checkpoint", "report", "bundle", "case", "dump")
}


def _rewrite(path: Path, random: Random) -> None:
    damage = damage_json if path.suffix == ".json" and random.random() < 0.9 else damage_bytes
    path.write_bytes(damage(path.read_bytes(), random))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="of CPU")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first trial")
    parser.add_argument("--only", choices=TARGETS, nargs="+", default=list(TARGETS))
    asked = parser.parse_args()
    trials, failures = collections.Counter[str](), collections.Counter[str]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["BISECT_CLI_CACHE"] = str(Path(folder) / "cache")
        samples, seed, end = Samples(Path(folder)), asked.seed, time.process_time() + asked.seconds
        while seed == asked.seed or time.process_time() < end:
            for name in asked.only:
                trials[name] += 1
                try:
                    TARGETS[name](samples, Random(seed))
                except Broke as error:
                    place = next((s for s in str(error).splitlines()[::-1] if "File " in s), str(error))
                    if not failures[place]:
                        print(f"--only {name} --seed {seed}\n{error}\n", flush=True)
                    failures[place] += 1
            seed += 1
    print(", ".join(f"{name} {count}" for name, count in trials.items()))
    print(f"{trials.total()} trials, {failures.total()} failures in {len(failures)} places")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
