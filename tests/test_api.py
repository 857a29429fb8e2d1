"""The API and the examples, on the real engine."""

import importlib
import json
from pathlib import Path

import pytest

import bisect_cli
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.cli.main import invoke

EXAMPLES = Path(__file__).parent.parent / "examples"
OFFLINE = EXAMPLES / "offline.toml"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path_factory.getbasetemp() / "api-cache"))


def test_every_public_name_exists():
    assert all(hasattr(bisect_cli, name) for name in bisect_cli.__all__)


def test_no_subpackage_takes_a_public_functions_place():
    importlib.import_module("bisect_cli.compare")
    assert all(callable(getattr(bisect_cli, name)) for name in ("run", "record", "search", "assert_agree"))


def test_a_wrong_case_raises_before_any_engine_starts():
    with pytest.raises(bisect_cli.CaseError, match="Did you mean dtype"):
        bisect_cli.assert_agree("org/model", b_settings={"dtyp": "bf16"})
    with pytest.raises(TypeError, match="dtype"):
        bisect_cli.run("org/model", dtype="bf16")


@pytest.mark.parametrize(
    "path", [*EXAMPLES.glob("*.toml"), *EXAMPLES.glob("*.yaml")], ids=lambda path: path.name
)
def test_each_example_is_a_case_whose_sides_differ(path):
    case = build_case(Arguments(path, prompts_files=[EXAMPLES / "requests.jsonl"], trust=True))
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


def test_one_file_of_a_hub_repository_is_a_model_unless_its_folder_is_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "org/repo/model-Q4_K_M.gguf"
    assert build_case(Arguments("org/model", name)).b.settings == {"engine": "llamacpp", "model": name}
    (tmp_path / "org").mkdir()
    with pytest.raises(bisect_cli.CaseError, match="does not exist"):
        build_case(Arguments("org/model", name))


def test_a_side_that_follows_a_trace_still_has_its_tokenizer_compared(tmp_path):
    model = EXAMPLES / "tiny-model"
    tokenizer = json.loads((model / "tokenizer.json").read_text("utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab["h"], vocab["e"] = vocab["e"], vocab["h"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer), "utf-8")
    first = bisect_cli.record(model, tmp_path / "a.trace", prompts="he", steps=2)
    swapped = {"model": model, "tokenizer": tmp_path / "tokenizer.json"}
    second = bisect_cli.record(swapped, tmp_path / "b.trace", follow=first)
    assert [found.stage for found in bisect_cli.run(first, second).findings] == ["tokens"]
    with pytest.raises(bisect_cli.CaseError, match="another prompt"):
        bisect_cli.record(model, tmp_path / "c.trace", follow=first, prompts="she")


def test_a_character_that_is_split_over_tokens_is_shown_whole(tmp_path, capsys):
    trace = bisect_cli.record(EXAMPLES / "tiny-model", tmp_path / "a.trace", prompts="Café 今", steps=2)
    assert invoke(["show", str(trace)]) == 0
    assert "Café 今" in capsys.readouterr().out
    assert bisect_cli.run(trace, trace).requests[0].a.prompt_pieces[3:6] == ["\\xc3", "\\xa9", " "]
