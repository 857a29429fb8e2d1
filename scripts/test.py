"""Builds whatever the tests need, then runs the linters and the tests. Needs only Python 3.11 or later.

python scripts/test.py                  the quick tests
python scripts/test.py tests/cli -x     these tests, but for any that needs an environment of its own
python scripts/test.py --all            every test, as CI does

Further arguments go to pytest.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from environments import ROOT, Environment, build_for_ci

TORCH = "torch==2.13.0"
EXTRAS = ("dev", "litert", "litertlm", "llamacpp", "onnx", "openvino", "torch")
LINTERS = (("ruff", "check"), ("ruff", "format", "--check"), ("mypy",), ("lint-imports",))
# About two minutes on two cores: what needs no engine, and whole comparisons on the main ones.
QUICK = (
    "tests/bundle",
    "tests/case",
    "tests/compare/test_blame.py",
    "tests/compare/test_line.py",
    "tests/compare/test_traps.py",
    "tests/hooks/core",
    "tests/hooks/media",
    "tests/hooks/text",
    "tests/judge",
    "tests/report",
    "tests/scripts",
)

# Run inside .venv: is this checkout installed there, with all that pyproject.toml asks for?
_IS_READY = """
import importlib.metadata, pathlib, sys, tomllib
import bisect_cli
from packaging.requirements import Requirement

root, extras = pathlib.Path(sys.argv[1]), sys.argv[2:]
assert pathlib.Path(bisect_cli.__file__).parent.samefile(root / "bisect_cli")
project = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]
for line in project["dependencies"] + [line for e in extras for line in project["optional-dependencies"][e]]:
    needed = Requirement(line)
    if needed.marker is None or needed.marker.evaluate():
        assert needed.specifier.contains(importlib.metadata.version(needed.name), prereleases=True)
"""


def prepare() -> Environment:
    venv = Environment(ROOT / ".venv")
    if not venv.python.exists():
        venv.create()
    if not _succeeds(venv, _IS_READY, ROOT, *EXTRAS):
        # pip goes first: it honours a configured source of torch's CPU build, which saves gigabytes of CUDA.
        if not _succeeds(venv, "import importlib.metadata as m; m.version('torch')"):
            venv.pip(TORCH)
        venv.install("--editable", f"{ROOT}[{','.join(EXTRAS)}]")
    return venv


def _succeeds(venv: Environment, code: str, *arguments: str | Path) -> bool:
    return subprocess.run([venv.python, "-I", "-c", code, *arguments], capture_output=True).returncode == 0


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("The tests need Python 3.11 or later.")
    everything = "--all" in arguments
    venv = prepare()
    if everything:
        build_for_ci()
    pytest = ["pytest", "-n", "2", *([] if everything else ["-m", "not environment"])]
    pytest += [argument for argument in arguments if argument != "--all"]
    if not everything and not any((ROOT / word.partition("::")[0]).exists() for word in arguments):
        pytest += QUICK
    # One thread each: the tests' models are tiny, and the workers of pytest share the cores.
    variables = {"OMP_NUM_THREADS": "1", **os.environ}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each worker would compile its engine's library anew
    variables["PATH"] = os.pathsep.join([str(venv.python.parent), *os.get_exec_path()])
    failed = []
    for program, *rest in (*LINTERS, pytest):
        print("==", program, *rest, flush=True)
        if subprocess.run([venv.python.parent / program, *rest], cwd=ROOT, env=variables).returncode:
            failed.append(" ".join([program, *rest]))
    if failed:
        print("Failed:", "; ".join(failed))
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except subprocess.CalledProcessError as error:
        sys.exit(f"Could not build what the tests need. {error}")
    except KeyboardInterrupt:
        sys.exit(130)
