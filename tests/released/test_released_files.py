"""What commit 2116de3 wrote still opens, whole, and gives the verdict that it gave. Never regenerate `files/`."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import bisect_cli
import bisect_hooks

FILES = Path(__file__).parent / "files"
MODEL = Path(__file__).parents[2] / "examples" / "tiny-model"
OVERFLOW = ("diverge", "prefill", 2, "attn_norm", 0, "b", ["overflow"])


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "cache"))


def answer(report):
    first, kinds = report.first, [cause.kind for cause in report.causes]
    return report.verdict, first.stage, first.layer, first.tensor, first.position, first.side, kinds


def command(*words):
    return subprocess.run([sys.executable, "-m", "bisect_cli", *words], capture_output=True, text=True)


def assert_contains(new, old):
    """`new` may have further fields."""
    if isinstance(old, dict):
        for key in old:
            assert_contains(new[key], old[key])
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_contains(new_item, old_item)
    else:
        assert new == old


def test_two_traces_give_the_same_finding():
    assert answer(bisect_cli.run(FILES / "good", FILES / "overflow", referee=MODEL)) == OVERFLOW


def test_a_trace_agrees_with_todays_run_of_its_model():
    assert bisect_cli.run(FILES / "good", MODEL).verdict == "agree"


def test_a_case_file_gives_the_same_finding():
    assert answer(bisect_cli.run(FILES / "case.toml")) == OVERFLOW


def test_a_bundle_runs_again_to_the_same_fault():
    report = bisect_cli.run(FILES / "bundle.zip", settings={"model": str(MODEL)})
    assert (answer(report), report.rerun) == (OVERFLOW, "same")


def test_a_report_is_read_whole():
    text = (FILES / "report.json").read_text(encoding="utf-8")
    assert_contains(bisect_cli.Report.model_validate_json(text).model_dump(mode="json"), json.loads(text))


def test_a_report_fits_todays_json_schema():
    schema = json.loads((MODEL.parents[1] / "docs" / "report.schema.json").read_text(encoding="utf-8"))
    report = json.loads((FILES / "report.json").read_text(encoding="utf-8"))
    assert [error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(report)] == []


@pytest.mark.parametrize("name", ["report.json", "bundle.zip", "overflow"])
def test_show_draws_each_file(name):
    shown = command("show", str(FILES / name))
    assert shown.returncode == 0, shown.stderr
    assert "attn_norm" in shown.stdout


def test_a_script_against_the_python_api_prints_the_same(tmp_path):
    ran = subprocess.run(
        [sys.executable, FILES / "script.py", MODEL, tmp_path], capture_output=True, text=True
    )
    expected = ["diverge 1 2 attn_norm b overflow", "True 1", "agree", "CaseError", "NoVerdict True"]
    assert ran.stdout.splitlines() == expected, ran.stderr


@pytest.mark.parametrize(
    ("name", "released"),
    [
        (
            "Description",
            [
                "engine",
                "spec",
                "dtype",
                "matmul",
                "accumulate",
                "angles",
                "device",
                "versions",
                "settings",
                "origins",
                "stop_ids",
                "max_length",
                "borders",
                "notes",
                "patchable",
                "exact_scores",
                "disturbed",
                "attention_accumulate",
                "narrowest",
            ],
        ),
        ("Site", ["request", "sequence", "step", "layer", "tensor"]),
        ("Weight", ["values", "format", "name", "input_format", "slab"]),
    ],
)
def test_a_public_class_takes_its_released_fields_in_their_order(name, released):
    parameters = list(inspect.signature(getattr(bisect_hooks, name)).parameters)
    assert parameters[: len(released)] == released
