"""A search on the real engine, its bundle, and `git bisect run`."""

import io
import json
import os
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bisect_cli
from bisect_cli.cli.main import invoke
from bisect_cli.workers.cache import RUNS
from bisect_hooks.core.trace import Trace
from tests.checkpoints import make_checkpoint

PATCH = """
import os
with open(os.environ["LOADS"], "a") as log:
    log.write("load\\n")

def apply(model):
    wrong = model.settings["prefill_chunk"] > 17
    return lambda name, x: x * 1.5 if wrong and name == "layers.1.mlp_out" else x
"""
SECRET = "correct-horse-battery"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    make_checkpoint(home / "model", num_hidden_layers=2)
    (home / "slip.py").write_text(PATCH)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BISECT_CLI_CACHE", str(home / "cache"))
        patch.setenv("LOADS", str(home / "loads"))
        patch.setattr(Path, "home", lambda: home)
        patch.chdir(home)
        yield home


@pytest.fixture(scope="module")
def searched(home):
    """Interrupted in Python after its second trial, and finished on the command line."""
    settings = {"patch": "slip.py:apply", "env.MY_TOKEN": SECRET, "prefill_chunk": 16}
    traces = []

    def interrupt(what, share):
        if what.startswith("Trial"):
            traces.append(len(list((home / "cache" / RUNS).glob("*/*/manifest.json"))))
        if what.startswith("Trial 2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bisect_cli.search(
            "model",
            settings=settings,
            b_settings={"prefill_chunk": 19},
            prompts=[[5, 6, 7]],
            steps=2,
            progress=interrupt,
        )
    words = [f"{key}={value}" for key, value in settings.items()]
    options = ["-b", "prefill_chunk=19", "--token-ids", "5,6,7", "--steps", "2", "--json", "r.json"]
    assert invoke(["search", "model", *options, "--bundle", "bug.zip", "--", *words]) == 1
    return json.loads((home / "r.json").read_text()), traces, (home / "loads").read_text().count("load")


def test_a_search_ends_with_the_boundary_and_the_least_input(searched):
    report, *_ = searched
    assert report["search"]["settings"] == {"prefill_chunk": {"good": 17, "bad": 18}}
    assert (report["first"]["layer"], report["first"]["tensor"]) == (1, "mlp_out")
    assert "prefill_chunk=18" in report["command"] and "--token-ids 5 --steps 1" in report["command"]


def test_a_search_resumes_and_keeps_no_traces_of_earlier_trials(searched):
    _, traces, loads = searched
    assert traces[1] <= traces[0]
    assert loads == 5  # A, 19 and 17; then only 18, and A for the smaller input


def test_the_bundle_has_the_culprit_and_no_home_or_secret(searched, home, tmp_path):
    with zipfile.ZipFile(home / "bug.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
        archive.extractall(tmp_path)
    for name, data in files.items():
        assert SECRET.encode() not in data and os.fsencode(home) not in data, name
    assert b"holds the prompt" in files["README.txt"]
    expected, actual, act, weight = (
        np.load(io.BytesIO(files[f"culprit/{name}.npy"]))
        for name in ("expected", "actual", "inputs/act", "weights/mlp_out")
    )
    np.testing.assert_allclose(act @ weight.T, expected, atol=1e-5)
    np.testing.assert_allclose(actual, 1.5 * expected, atol=1e-5)
    trace = Trace(tmp_path / "b.trace")
    assert "mlp_out" in trace.tensors(0, 0, 1) and trace.tensors(0, 0, 0) == ["out"]


def test_a_maintainer_sees_the_bundle_and_finds_its_fault_again_or_gone(searched, capsys):
    assert invoke(["show", "bug.zip"]) == 0
    assert "prefill_chunk exceeds 17" in capsys.readouterr().out
    assert invoke(["run", "bug.zip", "-s", "model=model"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert invoke(["run", "bug.zip", "-s", "model=model", "--trust"]) == 1
    assert "The same fault" in capsys.readouterr().out
    mended = {"prefill_chunk": 16, "patch": ""}
    assert (
        bisect_cli.run("bug.zip", settings={"model": "model"}, b_settings=mended, trust=True).rerun == "gone"
    )


def test_search_is_the_function_whatever_was_imported_first():
    import bisect_cli.searching.course

    assert callable(bisect_cli.search)


def test_git_bisect_run_skips_a_commit_that_cannot_be_imported_and_names_the_bad_one(home, tmp_path):
    (repository := tmp_path / "repository").mkdir()
    venv.create(environment := tmp_path / "environment", symlinks=os.name != "nt")
    [packages] = environment.glob("[Ll]ib/**/site-packages")
    # As an editable install leaves it, beside this interpreter's own packages.
    (packages / "library.pth").write_text("\n".join([str(repository), *site.getsitepackages()]))
    (tmp_path / "use.py").write_text(
        "import library\ndef apply():\n    return lambda n, x: x * library.SCALE if n == 'layers.1.up' else x\n"
    )
    case = {"model": str(home / "model"), "python": str(environment), "patch": "use.py:apply"}
    (tmp_path / "case.json").write_text(json.dumps(case))

    def git(*words):
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        done = subprocess.run(["git", *identity, *words], cwd=repository, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    git("init")
    commits = []
    for number, scale in enumerate(["1.0", "1.0", "(((", "1.0", "1.5"]):
        (repository / "library.py").write_text(f"SCALE = {scale}  # {'.' * number}\n")
        git("add", "library.py")
        git("commit", "-m", str(number))
        commits.append(git("rev-parse", "HEAD"))
    trace = bisect_cli.record(home / "model", tmp_path / "good.trace", prompts=[[5, 6, 7]], steps=2)
    command = [sys.executable, "-m", "bisect_cli", "run", str(trace), str(tmp_path / "case.json"), "--trust"]
    git("bisect", "start", commits[-1], commits[0])
    assert f"{commits[-1]} is the first bad commit" in git("bisect", "run", *command)
    assert f"git bisect skip {commits[2]}" in git("bisect", "log")
    git("bisect", "reset")
    assert subprocess.run(command, cwd=repository, capture_output=True).returncode == 1
