"""Traces that are well-formed and senseless, through the real commands."""

import json
import os
import re
import sys

import numpy as np
import pytest

from benchmarks.fuzz import PART, command
from bisect_cli.case.command import record_words
from bisect_hooks.core.tensorfile import TensorFile, write_tensors

SECRET = "swordfish"


def changed(samples, changes):
    """A copy of the sound trace. A key is a path into its manifest."""
    path = samples.fresh(samples.good) / "manifest.json"
    data = json.loads(path.read_bytes())
    for place, value in changes.items():
        *steps, last = (int(step) if step.isdigit() else step for step in place.split("/"))
        owner = data
        for step in steps:
            owner = owner[step]
        owner[last] = value
    path.write_text(json.dumps(data))
    return path.parent


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("description/spec/heads", 0, "heads is not between"),
        ("description/spec/hidden", 2**40, "hidden is not between"),
        ("description/spec/activation", "other", "no known kind"),
        ("description/spec/layers/0/rope/base", -1.0, "RoPE"),
        ("description/angles", "half", "no number format"),
        ("requests/0/sequences/0/0", -1, "token id that is negative"),
        ("requests/0/sequences/0/0", 128, "vocabulary ends at 127"),
        ("requests/0/texts/0", json.loads("[" * 99 + "]" * 99), "nested deeper"),
        ("requests/0/texts/0", "\ud800", "surrogate"),
        ("outputs/0/0/logprobs", [0.0], "needs 2 logprobs"),
        ("weights/embed/sketch", [], "needs a shape and a sketch"),
        ("weights/embed/sketch/0", 1e308, "too large"),
        ("parts", [PART, f"./{PART}"], "a part twice"),
    ],
)
def test_a_senseless_manifest_is_one_sentence(samples, place, value, message):
    trace = changed(samples, {place: value})
    status, text = command("run", trace, trace)
    assert status == (125 if "vocabulary" in message else 2)  # only the model can tell that one
    assert message in text.splitlines()[-1]


def test_nan_as_python_writes_it_stands_for_null(samples):
    trace = changed(samples, {"outputs/0/0/logprobs": [float("nan"), -float("inf")]})
    _, text = command("run", samples.good, trace, "--json", samples.work.with_suffix(".json"))
    assert json.loads(samples.work.with_suffix(".json").read_bytes())["verdict"] == "agree", text


def test_a_width_that_no_data_backs_allocates_nothing(samples):
    trace = samples.fresh(samples.good)
    arrays = {
        "0/0/0/0/0/values/k_rope": np.zeros((0, 1 << 24), np.float32),
        "0/0/0/0/0/positions/k_rope": np.zeros(0, np.int32),
    }
    write_tensors(trace / PART, arrays, {})
    status, text = command("run", samples.good, trace)
    assert (status, "far more than its files hold" in text) == (125, True)


@pytest.mark.parametrize(("tensor", "verdict"), [("q", "agree"), ("out", "inconclusive")])
def test_a_tensor_of_the_wrong_width_is_listed_as_not_checked(samples, tensor, verdict):
    trace, file, report = samples.fresh(samples.good), TensorFile(samples.good / PART), samples.work / "r"
    arrays = {key: file[key][:, :3] if key.endswith(f"values/{tensor}") else file[key] for key in file.shapes}
    write_tensors(trace / PART, arrays, file.metadata)
    command("run", samples.good, trace, "--json", report)
    found = json.loads(report.read_bytes())
    assert found["verdict"] == verdict
    assert any(re.search(rf"\b{tensor}\b", note["message"]) for note in found["not_checked"])


def test_arrays_that_share_their_bytes_are_refused(samples):
    trace, entry = samples.fresh(samples.good), {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]}
    header = json.dumps({f"0/0/0/{layer}/0/values/out": entry for layer in range(2)}).encode()
    (trace / PART).write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    assert "cut short or damaged" in command("show", trace)[1].splitlines()[-1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes")
@pytest.mark.parametrize("kind", ["device", "share", "config.json", "model.safetensors"])
def test_a_model_that_is_no_plain_local_checkpoint_is_not_opened(samples, tmp_path, kind):
    for file in samples.model.iterdir():
        os.mkfifo(tmp_path / kind) if file.name == kind else (tmp_path / file.name).symlink_to(file)
    # Here two slashes lead to the same folder; on Windows they would lead to another machine.
    model = {"device": os.devnull, "share": f"/{tmp_path}"}.get(kind, str(tmp_path))
    trace = changed(samples, {"settings/model": model})
    status, text = command("run", trace, trace)
    assert (status, "no jump in error" in " ".join(text.split())) == (0, True)


def test_secrets_in_a_trace_reach_no_view(samples):
    loaded = {"hf_token": SECRET, "header": f"with {SECRET}"}
    trace = changed(samples, {"settings/env.API_KEY": SECRET, "description/settings": loaded})
    for words in (("show", trace), ("run", samples.good, trace, "--json", "-")):
        status, text = command(*words)
        assert (status, SECRET in text, "<redacted>" in text) == (0, False, True)


@pytest.mark.parametrize(
    "model", ["x.py:f", "patch=x.py:f", "--trust", "case.toml", "bug.zip", "//host/m", 3]
)
def test_the_command_to_record_again_runs_nothing_that_a_trace_names(model):
    risky = {"patch": "x.py:f", "Patch": "x.py:f", "env.LD_PRELOAD": "x", "python": "x", "config.x=1 y": 1}
    risky |= {"attention": "org/kernel", "engine_args.trust_remote_code": True}
    argv, left_out = record_words({"engine": "torch", "model": model, "dtype": "float16", **risky})
    assert argv == ["bisect-cli", "record", "MODEL", "-s", "engine=torch", "-s", "dtype=float16"]
    assert left_out == list(risky)
    assert record_words({"model": "org/model@main"})[0][2] == "org/model@main"


def test_the_sample_has_arrays_of_every_role(samples):
    """Or the fuzzer would never reach the code that reads them."""
    roles = {key.split("/")[5] for key in TensorFile(samples.good / PART).shapes}
    assert roles == {"values", "positions", "held", "sketch"}
