"""The API and the examples, on the real engine."""

from pathlib import Path

import pytest

import bisect_cli
from bisect_cli.case.build import Wishes, build_case
from bisect_cli.cli.main import invoke

EXAMPLES = Path(__file__).parent.parent / "examples"
OFFLINE = EXAMPLES / "offline.toml"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path_factory.getbasetemp() / "api-cache"))


def test_every_public_name_exists():
    assert all(hasattr(bisect_cli, name) for name in bisect_cli.__all__)


def test_a_wrong_case_raises_before_any_engine_starts():
    with pytest.raises(bisect_cli.CaseError, match="Did you mean dtype"):
        bisect_cli.assert_agree("org/model", b_settings={"dtyp": "bf16"})
    with pytest.raises(TypeError, match="dtype"):
        bisect_cli.run("org/model", dtype="bf16")


@pytest.mark.parametrize(
    "path", [*EXAMPLES.glob("*.toml"), *EXAMPLES.glob("*.yaml")], ids=lambda path: path.name
)
def test_each_example_is_a_case_whose_sides_differ(path):
    case = build_case(Wishes(path, prompts_files=[EXAMPLES / "requests.jsonl"], trust=True))
    assert case.a.settings != case.b.settings and len(case.prompts) == 4


def test_assert_agree_fails_with_the_report_of_the_offline_example():
    with pytest.raises(AssertionError, match="layer 2, attn_norm"):
        bisect_cli.assert_agree(OFFLINE)


def test_a_recorded_side_agrees_with_the_healed_example(tmp_path, capsys):
    trace = bisect_cli.record(OFFLINE, tmp_path / "good.trace")
    report = bisect_cli.assert_agree(trace, OFFLINE, b_settings={"norm_dtype": "float32"})
    assert len(report.requests[0].b.tokens) == 8
    assert "norm_dtype=float32" in report.command
    assert invoke(["show", str(trace)]) == 0
    assert "jax" in capsys.readouterr().out


def test_no_verdict_fails_the_assertion_too(tmp_path):
    with pytest.raises(AssertionError, match="No verdict"):
        bisect_cli.assert_agree(tmp_path)
