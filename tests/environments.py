"""The environments that `scripts/environments.py` builds, for tests with the `environment` marker."""

import functools
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "scripts" / "environments.py"


@functools.cache
def environment(name: str) -> Path:
    """The folder of that environment, built if need be. One that cannot be built is a failure, not a skip."""
    built = subprocess.run([sys.executable, SCRIPT, name], capture_output=True, text=True, errors="replace")
    assert built.returncode == 0, f"The environment {name} could not be built:\n{built.stderr[-4000:]}"
    return Path(built.stdout.splitlines()[-1])


def interpreter(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
