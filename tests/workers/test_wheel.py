"""From an installed wheel, a side's interpreter sees our hooks and nothing else of ours."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from bisect_cli.workers.indexes import uv_environment
from tests.workers.toys import ENGINES

COMMAND = """
import json, sys, bisect_hooks
from bisect_cli.case.types import Side
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import Request
say = "[name for name in ('numpy', 'bisect_cli', 'psutil') if find_spec(name)]"
settings = {"engine": "toy", "python": sys.argv[1], "on_load": "from importlib.util import find_spec", "say": say}
with Pool() as pool:
    trace = pool.runner(Side("b", settings)).record(Job((Request(0, ((1, 2),), 3),)))
    print(json.dumps([bisect_hooks.__file__, trace.manifest.description.settings["said"], trace.output(0, 0).tokens]))
"""


@pytest.mark.environment
def test_a_side_runs_in_an_interpreter_that_has_only_numpy(tmp_path, monkeypatch):
    def run_uv(*arguments):
        environment = uv_environment(os.environ, Path(sys.prefix))
        subprocess.run([uv.find_uv_bin(), "-q", *map(str, arguments)], check=True, env=environment)

    monkeypatch.delenv("PYTHONPATH")
    installed, theirs = tmp_path / "installed", tmp_path / "their env"
    run_uv("build", "--wheel", "--python", sys.executable, "-o", tmp_path, Path(__file__).parents[2])
    run_uv(
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        installed,
        *tmp_path.glob("*.whl"),
    )
    run_uv("venv", "--python", sys.executable, theirs)
    run_uv("pip", "install", "--python", theirs, "numpy")
    shutil.copytree(ENGINES / "toy", installed / "bisect_hooks" / "engines" / "toy")

    printed = subprocess.check_output([sys.executable, "-c", COMMAND, str(theirs)], cwd=installed)
    hooks, importable, tokens = json.loads(printed)
    assert Path(hooks).is_relative_to(installed)
    assert (importable, tokens) == (["numpy"], [3, 4, 5])
