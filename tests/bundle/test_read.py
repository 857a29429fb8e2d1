"""A bundle is a stranger's file."""

import json
import zipfile

import pytest

from bisect_cli.bundle.contents import MAX_BYTES
from bisect_cli.bundle.read import Bundle, open_case
from bisect_cli.case.build import Arguments
from bisect_cli.errors import CaseError
from bisect_cli.report.model import Report
from bisect_cli.report.views.json_file import to_json
from tests.searching.fakes import fault

CASE = {"a": {"model": "org/model"}, "b": {"model": "org/model", "dtype": "float16"}, "run": {"steps": 2}}


def diverging(*findings):
    return Report(verdict="diverge", first=findings[0], findings=findings)


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "cache"))

    def bundle(case=CASE, more=(), top="", method=zipfile.ZIP_DEFLATED):
        files = {"report.json": to_json(diverging(fault())), "case.json": json.dumps(case), **dict(more)}
        with zipfile.ZipFile(tmp_path / "bug.zip", "w", method) as archive:
            for name, data in files.items():
                archive.writestr(top + name, data)
        return tmp_path / "bug.zip"

    return bundle


@pytest.mark.parametrize("top", ["", "bug/"])
def test_the_readers_settings_win_over_the_bundles(bundle, top):
    case, _ = open_case(
        Arguments(bundle(CASE | {"requests": [{"text": "Hi"}]}, top=top), shared=["model=my/own"])
    )
    assert case.b.settings == {"engine": "jax", "model": "my/own", "dtype": "float16"}
    assert (case.prompts[0].text, case.options.steps) == ("Hi", 2)


def test_a_rerun_is_the_same_fault_another_or_gone(bundle):
    reports = [diverging(fault(step=2)), diverging(fault(layer=2)), Report(verdict="agree")]
    reports.append(Report(verdict="inconclusive"))
    assert [Bundle(bundle()).rerun(report) for report in reports] == ["same", "another", "gone", None]


def test_a_missing_patch_is_not_taken_for_a_missing_model(bundle):
    path = bundle(CASE | {"b": {"model": "org/model", "patch": "~/gone.py:f"}})
    with pytest.raises(CaseError, match="does not exist here. Ask the bundle's author .* patch=FILE"):
        open_case(Arguments(path, trust=True))


def test_code_in_a_bundle_needs_trust(bundle):
    path = bundle(CASE | {"b": {"model": "org/model", "patch": "~/gone.py:f"}}, {"code/b_patch.py": "f = 1"})
    with pytest.raises(CaseError, match=r"bug\.zip has settings that run code.*--trust"):
        open_case(Arguments(path))
    assert open_case(Arguments(path, trust=True))[0].b.settings["patch"].endswith("b_patch.py:f")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"more": {"../outside": ""}}, "leaves its folder"),
        ({"more": {"C:\\outside": ""}}, "leaves its folder"),
        ({"more": dict.fromkeys(map(str, range(1000)), "")}, "more files"),
        ({"more": {"case.json": " " * (33 << 20)}}, "over the limit"),
        ({"more": {"report.json": "{"}}, "cut short"),
        ({"method": zipfile.ZIP_BZIP2}, "another method"),
        ({"case": []}, "not as --bundle writes"),
        ({"case": CASE | {"requests": [{"file": "notes.txt"}]}}, "not as --bundle writes"),
        ({"case": CASE | {"run": {"prompt_file": "notes.txt"}}}, "not as --bundle writes"),
        ({"case": CASE | {"b": {"model": "org/model", "Names": "notes.json"}}}, "not as --bundle writes"),
        ({"case": CASE | {"run": {"dry_run": True}}}, "dry_run cannot be set here"),
        ({"case": CASE | {"a": {"model": "~/no/such/model"}}}, "-s model="),
    ],
)
def test_a_bundle_that_is_not_as_written_is_refused(bundle, how, message):
    with pytest.raises(CaseError, match=message):
        open_case(Arguments(bundle(**how)))


@pytest.mark.parametrize(("size", "message"), [(200, "cut short"), (MAX_BYTES + 1, "25 MB")])
def test_a_file_that_is_cut_short_or_too_large_is_refused(bundle, size, message):
    with (path := bundle()).open("r+b") as file:
        file.truncate(size)
    with pytest.raises(CaseError, match=message):
        Bundle(path)


def test_a_bundle_of_one_step_can_be_rerun_without_its_one_difference(bundle):
    case, _ = open_case(Arguments(bundle(CASE | {"run": {"steps": 1}}), only_b=["dtype="]))
    assert (case.a.settings, case.options.steps) == (case.b.settings, 2)
