"""What a verdict on an address costs, over A's plain generation: python -m benchmarks.speed.server"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.accuracy.context import HUB_MODELS
from benchmarks.speed.meter import measure
from bisect_cli.workers.models import resolve
from tests import ggufs, servers

LENGTH = STEPS = "32"


def main() -> None:
    model = str(resolve(HUB_MODELS["SmolLM2"]))
    with tempfile.TemporaryDirectory() as folder:
        gguf = ggufs.make_gguf(model, Path(folder) / "model.gguf", "Q8_0")
        with servers.llama_server(gguf) as url:
            [server] = (child for child in psutil.Process().children() if "llama" in child.name())
            for engine in ("jax", "torch"):
                side = {"engine": engine, "model": model, "dtype": "float32"}
                plain = measure(
                    [sys.executable, "-m", "benchmarks.speed.plain", json.dumps(side), LENGTH, STEPS, "1"]
                )
                run = [sys.executable, "-m", "bisect_cli", "run", model, url, "-a", f"engine={engine}"]
                run += ["-a", "dtype=float32", "--prompt-length", LENGTH, "--steps", STEPS]
                before = sum(server.cpu_times()[:2])
                cost = measure(run, {"BISECT_CLI_CACHE": str(Path(folder) / engine)})
                serving = sum(server.cpu_times()[:2]) - before
                print(cost.stdout)
                print(
                    f"{engine}: {cost.cpu / plain.cpu:.2f} times {plain.cpu:.1f} s; the server took {serving:.1f} s"
                )


if __name__ == "__main__":
    main()
