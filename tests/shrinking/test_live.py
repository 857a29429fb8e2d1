"""Whole shrinks on the real engines. The tests assert how small the answer is."""

import io
import json
import shutil
import subprocess
import sys
import textwrap
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from bisect_cli.bundle.read import open_case
from bisect_cli.bundle.write import Bundler
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.cli.main import invoke
from bisect_cli.judge.results import Cause, Finding, Note
from bisect_cli.progress import silent
from bisect_cli.report.likeness import first_of_its_kind
from bisect_cli.report.model import Report
from bisect_cli.shrinking.checkpoint import read_checkpoint
from bisect_cli.shrinking.live import shrink_in
from bisect_cli.shrinking.request import checkpoints_of
from bisect_cli.shrinking.script.trial import shortfall
from bisect_cli.workers.pool import Pool
from bisect_cli.workers.process import Process
from tests.checkpoints import make_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"
WRONG_SCALE = "for layer in model.model.layers:\n    layer.self_attn.scaling *= 2"


def only_if(condition):
    return f"if {condition}:\n{textwrap.indent(WRONG_SCALE, '    ')}"


def shrink(lab, folder, model, b, random_weights=True):
    shared = {"engine": "torch", "model": model, "dtype": "float32", "attention": "eager"}
    prompt = Prompt(token_ids=(5, 117, 33, 99, 64, 21))
    case = Case(Side("a", shared), Side("b", shared | b), (prompt,), Options(steps=3))
    lab.pool.begin(None)
    checkpoints = checkpoints_of(case, silent)
    return shrink_in(lab.pool, case, checkpoints, folder, random_weights, lambda *trial: None)


@pytest.fixture(scope="module")
def mixture(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shrunk") / "small"
    return folder, *shrink(lab, folder, lab.model("mixtral"), {"patch": lab.patch(WRONG_SCALE)})


def test_a_fault_of_every_layer_needs_one_narrow_layer_two_experts_and_two_tokens(mixture):
    folder, case, report = mixture
    config = json.loads((folder / "config.json").read_text())
    assert [config[key] for key in ("num_hidden_layers", "num_local_experts", "vocab_size")] == [1, 2, 32]
    assert config["hidden_size"] == 16
    assert [len(prompt.token_ids) for prompt in case.prompts] == [2]
    assert (report.first.module, report.first.side) == ("model.layers.0.self_attn", "b")
    assert [cause.kind for cause in report.causes] == ["scale"]
    assert report.shrink.random_weights and not report.shrink.notes
    assert report.first.detail and report.shrink.fault.detail is None  # no value of the real model


def test_the_script_shows_the_fault_without_bisect_cli(mixture):
    script = mixture[0] / "code" / "reproduce.py"
    assert "bisect" not in script.read_text()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "The sides differ by more than 2e-05.")
    assert "was run, and shows the difference" in mixture[2].shrink.summary[-1]


def test_the_script_asks_for_side_a_before_side_b(mixture, tmp_path):
    shutil.copytree(mixture[0] / "code", tmp_path / "code")
    done = subprocess.run(
        [sys.executable, tmp_path / "code/reproduce.py", "b"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.partition(":")[0]) == (2, "Run side a first")


def test_a_bundle_warns_of_a_script_that_shows_nothing(mixture):
    _, case, report = mixture
    shrink = report.shrink.model_copy(update={"notes": [Note(kind="script", message="It shows nothing.")]})
    packed = Bundler().pack(case, report.model_copy(update={"shrink": shrink}))
    assert b"It shows nothing." in zipfile.ZipFile(io.BytesIO(packed)).read("README.txt")


@pytest.mark.parametrize(
    "code, said",
    [
        ("print('The sides differ by no more than 1.')", "runs, but does not show this fault"),
        ("import a_missing_library", "side A failed here, with ModuleNotFoundError"),
    ],
)
def test_a_script_that_shows_nothing_or_fails_is_reported(lab, mixture, tmp_path, code, said):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "reproduce.py").write_text(code)
    assert said in shortfall(lab.pool, mixture[1], tmp_path)


def test_a_setting_of_null_survives_the_case_file_and_the_script(lab, tmp_path):
    model = lab.model("mistral", sliding_window=2)
    _, report = shrink(lab, tmp_path / "small", model, {"config.sliding_window": None}, random_weights=False)
    case = build_case(Arguments(str(tmp_path / "small" / "case.toml")))
    assert case.b.settings["config.sliding_window"] is None
    assert (report.shrink.layers, report.shrink.notes) == (1, [])


def test_a_fault_that_needs_the_real_width_keeps_it_and_says_so(lab, tmp_path):
    patch = lab.patch(only_if("model.config.hidden_size == 64"))
    _, report = shrink(lab, tmp_path / "small", lab.model(), {"patch": patch})
    assert read_checkpoint(tmp_path / "small").config["hidden_size"] == 64
    assert [note.kind for note in report.shrink.notes] == ["real_width"]


def test_an_interrupted_last_check_keeps_the_finished_folder(lab, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("bisect_cli.shrinking.live.build_case", interrupt)
    with pytest.raises(KeyboardInterrupt):
        shrink(lab, tmp_path / "small", lab.model("llama"), {"patch": lab.patch(WRONG_SCALE)}, False)
    assert {"case.toml", "model.safetensors"} <= {file.name for file in (tmp_path / "small").iterdir()}


def test_a_patch_that_needs_its_layer_is_pointed_out(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(lab.pool, "no_verdict", Exception)  # the patch fails on fewer layers
    patch = lab.patch("model.model.layers[2].self_attn.scaling *= 2")
    _, report = shrink(lab, tmp_path / "small", lab.model("llama"), {"patch": patch})
    assert report.shrink.layers == 3
    assert any("names a layer by its number" in note.message for note in report.shrink.notes)


def test_sides_that_agree_write_nothing(lab, tmp_path):
    _, report = shrink(lab, tmp_path / "small", lab.model(), {"attention": "sdpa"})
    assert (report.exit_status, report.shrink.folder, list(tmp_path.iterdir())) == (0, None, [])


def test_sides_that_agree_leave_an_earlier_bundle_alone(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bisect_cli.workers.pool.Pool", lambda *_: nullcontext(lab.pool))
    lab.pool.begin(None)
    Path("bug.zip").write_bytes(b"an earlier bundle")
    words = ["-s", "engine=torch", "-b", "attention=eager", "--token-ids", "5,117", "--steps", "1"]
    assert invoke(["shrink", lab.model(), *words, "-o", "small", "--bundle", "bug.zip"]) == 0
    assert Path("bug.zip").read_bytes() == b"an earlier bundle"


@pytest.mark.parametrize(
    "change, same",
    [
        ({"module": "model.layers.0.mlp", "layer": 0}, True),
        ({"module": "model.layers.7.mlp.gate"}, False),
        ({"side": "both"}, False),
        ({"causes": [Cause(kind="overflow", evidence="")]}, False),
    ],
)
def test_a_fault_is_the_same_in_any_layer_but_not_in_another_module_side_or_cause(change, same):
    fault = Finding(
        stage="prefill", layer=7, tensor="act", method="replay", module="model.layers.7.mlp", side="b"
    )
    later = Report(verdict="diverge", first=fault.model_copy(update=change))
    assert (first_of_its_kind(fault, later) is not None) == same


def test_one_process_loads_one_model_after_another(tmp_path, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "cache"))
    started, start = [], Process.__init__
    monkeypatch.setattr(Process, "__init__", lambda *arguments: started.append(start(*arguments)))
    deep, shallow = (str(make_checkpoint(tmp_path / str(n), num_hidden_layers=n)) for n in (3, 1))
    with Pool() as pool:
        depths = [len(pool.runner(Side("a", {"engine": "jax", "model": deep})).describe().spec.layers)]
        pool.change_models({deep: shallow})
        depths += [len(pool.runner(Side("a", {"engine": "jax", "model": shallow})).describe().spec.layers)]
    assert (depths, len(started)) == ([3, 1], 1)


def test_a_fault_that_needs_the_real_weights_says_so_and_its_bundle_runs_alone(
    lab, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bisect_cli.workers.pool.Pool", lambda *_: nullcontext(lab.pool))
    lab.pool.begin(None)
    real = read_checkpoint(Path(lab.model())).tensors["model.norm.weight"].values().astype(float).tolist()
    patch = lab.patch(only_if(f"model.model.norm.weight.tolist() == {real}"))
    words = ["-s", "engine=torch", "-s", "dtype=float32", "-b", f"patch={patch}", "--token-ids", "5,117"]
    words += ["--steps", "1", "-o", "small", "--random-weights", "--json", "out.json", "--bundle", "bug.zip"]
    assert invoke(["shrink", lab.model(), *words]) == 1
    assert "The shrunk checkpoint holds a part of YOUR weights." in capsys.readouterr().err
    found = json.loads(Path("out.json").read_text())["shrink"]
    assert (found["layers"], found["random_weights"]) == (1, False)
    assert "real_weights" in [note["kind"] for note in found["notes"]]
    assert "shrunk/case.toml" in zipfile.ZipFile("bug.zip").namelist()
    weights = Path("small/model.safetensors").read_bytes()
    case, _ = open_case(Arguments("bug.zip", trust=True))
    assert not any(case.b.settings[key].startswith(str(tmp_path / "small")) for key in ("model", "patch"))
    assert Path(case.b.settings["model"], "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    "words, said",
    [
        (["model.gguf", "-o", "small"], "converted file"),
        (["http://127.0.0.1:9", "-o", "small"], "is a server"),
        (["-o", "mine"], "overwrites nothing"),
        (["-o", "model.gguf"], "overwrites nothing"),
        (["-o", "no/such/place"], "cannot write"),
    ],
)
def test_what_cannot_be_shrunk_or_written_is_refused_before_any_engine_starts(
    tmp_path, monkeypatch, capsys, words, said
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Pool, "__init__", lambda *_: pytest.fail("a pool was made"))
    Path("model.gguf").write_bytes(b"GGUF")
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    assert invoke(["shrink", str(EXAMPLES / "tiny-model"), *words]) == 2
    assert said in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "model.gguf", "notes.txt"]
