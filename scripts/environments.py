"""Builds the environments that some engines need, once each, and prints their paths. Standard library only.

    python scripts/environments.py NAME     builds .envs/NAME from scripts/recipes/NAME.py
    python scripts/environments.py --all    builds all that CI uses

A recipe defines `build(environment)`, which gets an `Environment`, and may set `CI = False`.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import runpy
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RECIPES = ROOT / "scripts" / "recipes"
ENVIRONMENTS = (ROOT / ".envs").resolve()  # it may be a link, so that several checkouts share one
_LONGEST_BUILD_SECONDS = 3 * 3600


class Environment:
    """A folder, and the steps that recipes share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.python = path / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def run(self, *command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> None:
        """`env` adds variables. Output goes to standard error, so that standard output holds only paths."""
        print("+", *command, file=sys.stderr, flush=True)
        subprocess.run(command, check=True, stdout=2, cwd=cwd, env=os.environ | (env or {}))

    def create(self, version: str | None = None) -> None:
        """Make the folder a virtual environment of this Python, or of another, such as "3.12"."""
        self.run(self._interpreter(version) if version else sys.executable, "-m", "venv", self.path)

    def pip(self, *arguments: str | Path) -> None:
        """Install with pip. Slower than `install`, but it reads pip's configuration: use it for torch."""
        self.run(self.python, "-m", "pip", "install", "--quiet", *arguments)

    def install(self, *arguments: str | Path) -> None:
        """Install with uv, which leaves alone what is there and fits."""
        links = os.environ.get("UV_FIND_LINKS") or ",".join(os.environ.get("PIP_FIND_LINKS", "").split())
        variables = {"UV_FIND_LINKS": links} if links else {}
        self.run(self._uv(), "pip", "install", "--quiet", "--python", self.python, *arguments, env=variables)

    def _uv(self) -> str:
        folders = [self.python.parent, Environment(ROOT / ".venv").python.parent, *os.get_exec_path()]
        if found := shutil.which("uv", path=os.pathsep.join(map(str, folders))):
            return found
        self.pip("uv")
        return str(self.python.parent / "uv")

    def _interpreter(self, version: str) -> str | Path:
        if version == "{}.{}".format(*sys.version_info):
            return sys.executable
        found = shutil.which(f"python{version}")
        if found and subprocess.run([found, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return found
        if conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
            base = self.path / "interpreter"
            self.run(conda, "create", "-y", "-q", "-p", base, "-c", "conda-forge", f"python={version}")
            return base / ("python.exe" if os.name == "nt" else "bin/python")
        if uv := shutil.which("uv") or shutil.which("uv", path=Environment(ROOT / ".venv").python.parent):
            self.run(uv, "python", "install", "--no-bin", version)
            return subprocess.check_output([uv, "python", "find", "--system", version], text=True).strip()
        sys.exit(f"{self.path.name} needs Python {version}. Install it, uv or micromamba, and try again.")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("[!_]*.py"))


def build(name: str) -> Path:
    """The environment's folder: built now, unless this very recipe has built it to the end before."""
    if name not in recipe_names():
        sys.exit(f"There is no recipe {name}. There are: {', '.join(recipe_names()) or 'none'}.")
    recipe, path = RECIPES / f"{name}.py", ENVIRONMENTS / name
    # A recipe's other files are named NAME.*. The path counts too: a virtual environment cannot be moved.
    parts = [file.read_bytes() for file in sorted(RECIPES.glob(f"{name}.*"))] + [os.fsencode(path)]
    digest, stamp = hashlib.sha256(b"\0".join(parts)).hexdigest(), path / ".recipe"
    with _locked(ENVIRONMENTS / f"{name}.lock"):
        if not stamp.is_file() or stamp.read_text() != digest:
            stamp.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            with contextlib.redirect_stdout(sys.stderr):
                runpy.run_path(str(recipe))["build"](Environment(path))
            stamp.write_text(digest)
    return path


def build_for_ci() -> list[Path]:
    return [
        build(name) for name in recipe_names() if runpy.run_path(str(RECIPES / f"{name}.py")).get("CI", True)
    ]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    # SQLite's is the one lock in the standard library that works on every system and dies with its process.
    path.parent.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(path, _LONGEST_BUILD_SECONDS)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("name", nargs="?", help=f"one of: {', '.join(recipe_names())}")
    choice.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    try:
        for path in build_for_ci() if arguments.all else [build(arguments.name)]:
            print(path)
    except subprocess.CalledProcessError as error:
        sys.exit(f"The environment was not built. {error}")


if __name__ == "__main__":
    main()
