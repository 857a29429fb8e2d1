"""LiteRT's real GPU accelerator, on software Vulkan."""

import json
import subprocess
import sys

import pytest

from bisect_cli.case.types import Prompt
from tests.tflites import GEMMA, INT8, LLAMA, LOUD, on_gpu, side, source

pytestmark = pytest.mark.environment
OVERFLOWING = Prompt(token_ids=(5, 6, LOUD, 7, LOUD))


@pytest.mark.parametrize("a", [source(GEMMA), side(GEMMA)], ids=["checkpoint", "no checkpoint"])
def test_a_norm_that_overflows_in_float16_is_found(compare, a):
    report = compare(a, side(GEMMA, **on_gpu()), OVERFLOWING)
    first = report.first
    assert (first.side, first.layer, first.tensor, first.position) == ("b", 1, "attn_norm", 2)
    assert [cause.kind for cause in report.causes] == ["overflow"]


def test_healthy_float16_agrees_with_its_headroom_and_says_that_no_phone_was_tested(compare):
    report = compare(source(GEMMA), side(GEMMA, **on_gpu()), Prompt(token_ids=tuple(range(5, 41))))
    assert report.verdict == "agree", report.summary
    assert report.headroom and all(entry.headroom > 1 for entry in report.headroom)
    assert any("phone" in note.message for note in report.not_checked)


def test_float32_cures_the_overflow(compare):
    report = compare(source(GEMMA), side(GEMMA, precision="float32", **on_gpu()), OVERFLOWING)
    assert report.verdict == "agree", report.summary


def test_int8_with_inlined_norms_agrees(compare):
    report = compare(source(INT8), side(INT8, inline_composites=True, **on_gpu()))
    assert report.verdict == "agree", report.summary


def _no_verdict(file, settings):
    words = [word for key, value in settings.items() for word in ("-b", f"{key}={value}")]
    command = [sys.executable, "-m", "bisect_cli", "run", file, *words, "--token-ids", "5,6", "--no-cache"]
    done = subprocess.run([*command, "--json", "-"], capture_output=True)
    assert done.returncode == 125
    return json.loads(done.stdout)["error"]["message"]


def test_a_fused_norm_that_crashes_the_accelerator_gives_a_way_forward():
    assert "inline_composites=true" in _no_verdict(LLAMA, on_gpu())


def test_with_no_device_the_cpu_does_not_stand_in(tmp_path):
    assert "software Vulkan" in _no_verdict(
        GEMMA, on_gpu() | {"env.VK_ICD_FILENAMES": tmp_path / "none.json"}
    )
