"""What a bundle keeps of a comparison."""

import io
import zipfile
from dataclasses import replace

import pytest

from bisect_cli.bundle.write import Bundler
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.progress import silent
from bisect_cli.recording.one_side import record_side
from bisect_cli.report.build.report import write_report


@pytest.fixture(scope="module")
def case(lab):
    patch = lab.tap(('name == "layers.1.attn_out"', "x * 2"))
    sides = lab.side("a", {}), lab.side("b", {"patch": patch})
    return Case(*sides, (Prompt(token_ids=(5, 17, 33)),), Options(steps=2))


def packed(lab, case, change):
    """The bundle of a comparison whose outcome is first changed."""
    bundler, reports = Bundler(), []

    def gather(outcome):
        outcome = change(outcome)
        bundler.gather(outcome)
        reports.append(write_report(outcome))

    lab.pool.begin(None)
    compare_in(lab.pool, case, confirming=False, inspect=gather)
    return zipfile.ZipFile(io.BytesIO(bundler.pack(case, reports[0])))


def test_the_arrays_are_kept_where_the_report_shortens_the_culprit_s_name(lab, case):
    def at_a_part(outcome):  # as the reference names it
        fault = outcome.faults[0]
        finding = fault.finding.model_copy(update={"tensor": "attn_out:projection"})
        return replace(outcome, faults=[replace(fault, finding=finding)])

    assert {"culprit/actual.npy", "b.trace/manifest.json"} <= set(packed(lab, case, at_a_part).namelist())


def test_another_run_s_arrays_are_left_out_and_the_bundle_says_so(lab, case):
    archive = packed(lab, case, lambda outcome: replace(outcome, case=replace(case, prompts=())))
    assert "culprit/actual.npy" not in archive.namelist()
    assert b"There are no traces" in archive.read("README.txt")


def test_the_patch_that_a_trace_names_stays_out_and_the_bundle_says_so(lab, case, tmp_path):
    record_side(case.b, case.prompts, case.options, tmp_path / "b.trace", None, silent)
    recorded = replace(case, b=Side("b", trace=tmp_path / "b.trace"), prompts=())
    archive = packed(lab, recorded, lambda outcome: outcome)
    assert not any(name.startswith("code/") for name in archive.namelist())
    assert b"its patch file is not in the bundle" in archive.read("README.txt")
