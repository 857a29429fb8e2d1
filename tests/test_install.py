"""What users install is not this checkout: it must bring all that it needs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.environments import ROOT, Environment

pytestmark = pytest.mark.environment


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that changes not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    listing = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT)
    for name in filter(None, os.fsdecode(listing).split("\0")):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "Snapshot"]):
        subprocess.run([*git, *words], cwd=folder, check=True)
    return folder


def wheel(repository: Path, folder: Path) -> str:
    subprocess.run([sys.executable, "-m", "uv", "build", "-q", "-o", folder, repository], check=True)
    return str(next(folder.glob("*.whl")))


def git_url(repository: Path, folder: Path) -> str:
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_the_main_job_outside_the_checkout(repository, tmp_path, source):
    environment = Environment(tmp_path / "env")
    environment.create()
    environment.install(source(repository, tmp_path))
    examples = shutil.copytree(ROOT / "examples", tmp_path / "my examples")
    command = [environment.python.parent / "bisect-cli", "run", examples / "offline.toml"]
    variables = os.environ | {"BISECT_CLI_CACHE": str(tmp_path / "cache"), "PYTHONPATH": ""}
    result = subprocess.run(
        [*command, "--json", "-", "--html", "r.html"], cwd=tmp_path, env=variables, capture_output=True
    )
    assert result.returncode == 1, result.stderr.decode(errors="replace")
    first = json.loads(result.stdout)["first"]
    assert (first["layer"], first["tensor"]) == (2, "attn_norm")
    assert "attn_norm" in (tmp_path / "r.html").read_text("utf-8")
