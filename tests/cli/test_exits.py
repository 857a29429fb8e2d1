"""However a run ends, its status and its JSON are the Contract's. The comparison itself is tested elsewhere."""

import json
import os
import subprocess
import sys

import pytest

from bisect_cli.cli import run
from bisect_cli.cli.main import invoke
from bisect_cli.errors import NoVerdict
from bisect_cli.report.model import Report
from tests.report.samples import overflow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BISECT_CLI_DEBUG", raising=False)
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def outcome(monkeypatch):
    """Sets how the comparison ends, and gives the list of cases that reach it."""

    def outcome(result):
        def run_case(case, progress, inspect):
            cases.append(case)
            if isinstance(result, BaseException):
                raise result
            return Report(verdict=result, summary="The verdict.")

        cases = []
        monkeypatch.setattr(run, "run_case", run_case)
        return cases

    return outcome


@pytest.mark.parametrize(("verdict", "status"), [("agree", 0), ("diverge", 1), ("inconclusive", 125)])
def test_a_verdict_gives_its_status_and_json_stands_alone(outcome, capsys, verdict, status):
    outcome(verdict)
    assert invoke(["run", "m", "--json", "-"]) == status
    assert json.loads(capsys.readouterr().out)["verdict"] == verdict


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (NoVerdict("B died holding swordfish.", "log: swordfish\x1b[2J"), 125, "B died"),
        (KeyboardInterrupt(), 130, "Interrupted"),
        (ZeroDivisionError("swordfish"), 125, "BISECT_CLI_DEBUG"),
        (EOFError("swordfish"), 125, "BISECT_CLI_DEBUG"),
        (BrokenPipeError(32, "Broken pipe"), 125, "Broken pipe"),
        (OSError(28, "No space left on device"), 125, "No space"),
    ],
)
def test_a_failure_leaves_json_and_no_traceback_or_secret(outcome, capsys, folder, error, status, message):
    outcome(error)
    assert invoke(["run", "m", "-s", "env.MY_TOKEN=swordfish", "--json=out.json"]) == status
    text, printed = (folder / "out.json").read_text(), capsys.readouterr().err
    assert json.loads(text)["verdict"] == "inconclusive"
    assert message in json.loads(text)["error"]["message"] and message in printed
    assert not any(word in text + printed for word in ("swordfish", "Traceback", "\x1b"))
    assert os.listdir(folder) == ["out.json"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --json -", "Side A is missing"),
        ("rnu m --json -", "No such command"),
        ("run m --bogus --json -", "--bogus"),
        ("run m --json - --steps", "requires an argument"),
        ("run m --json - --steps -3", "at least 1"),
        ("run m dtype=half --json -", "Put -a, -b or -s"),
        ("run m n o --json -", "would be a third"),
        ("run m --json - -- half", "KEY=VALUE"),
        ("run missing.toml --json -", "does not exist"),
        ("run m --json - -b requires=transformers=4.44.2", "no package release"),
        ("run m --json - --markdown -", "both write"),
        ("run m --json - --html no/r.html", "no folder"),
        ("run m --json - --html .", "is a folder"),
        ("show missing.json --json -", "does not exist"),
    ],
)
def test_a_wrong_command_is_status_2_with_json_before_any_engine_starts(outcome, capsys, words, message):
    cases = outcome("agree")
    assert invoke(words.split()) == 2
    assert message in json.loads(capsys.readouterr().out)["error"]["message"]
    assert not cases


@pytest.mark.parametrize(
    "words", ["show t", "run t m", "run m t", "run t m --dry-run", "search t m", "record m --follow t -o new"]
)
def test_a_trace_that_does_not_open_is_status_2(capsys, folder, words):
    (folder / "t").mkdir()
    (folder / "t" / "manifest.json").write_text('{"format": ')
    assert invoke(words.split()) == 2
    assert "is damaged" in capsys.readouterr().err
    assert not (folder / "cache").exists()  # where a side's process would have its folder


@pytest.mark.parametrize("more", [[], ["--bogus"], ["-b", "dtyp=1"], ["--steps", "0"]])
def test_no_output_replaces_the_case_file(outcome, folder, more):
    outcome("agree")
    (folder / "case.json").write_text('{"model": "m"}')
    assert invoke(["run", "case.json", "--json", "./case.json", *more]) == 2
    assert (folder / "case.json").read_text() == '{"model": "m"}'


@pytest.mark.parametrize("name", ["names.json", "m/config.json"])
def test_no_output_replaces_a_file_that_the_case_leads_to(outcome, folder, name):
    outcome("agree")
    (folder / "m").mkdir()
    (folder / "case.toml").write_text('model = "m"\nnames = "names.json"')
    for each in ("names.json", "m/config.json"):
        (folder / each).write_text("{}")
    assert invoke(["run", "case.toml", "--json", name]) == 2
    assert (folder / name).read_text() == "{}"


def test_words_after_the_dashes_set_both_sides_but_a_prompt_may_be_dashes(outcome):
    cases = outcome("agree")
    assert invoke(["run", "m", "-p", "--", "-b", "dtype=fp16", "-s", "dtype=fp32", "--", "dtype=bf16"]) == 0
    assert (cases[0].a.settings["dtype"], cases[0].b.settings["dtype"]) == ("bfloat16", "float16")
    assert cases[0].prompts[0].text == "--"


def test_show_draws_a_saved_report_in_any_view(outcome, capsys, folder):
    outcome("diverge")
    assert invoke(["run", "m", "--json", "r.json", "--markdown", "r.md"]) == 1
    drawn = capsys.readouterr().out
    assert invoke(["show", "r.json"]) == 0
    assert capsys.readouterr().out == drawn
    assert invoke(["show", "r.json", "--markdown", "-"]) == 0
    assert capsys.readouterr().out == (folder / "r.md").read_text("utf-8")


@pytest.mark.parametrize("command", ["run m", "search m", "show r.json"])
def test_verbose_adds_the_evidence(command, monkeypatch, capsys, folder):
    monkeypatch.setattr(run, "run_case", lambda *_: overflow())
    monkeypatch.setattr(run, "search_case", lambda case, *_: (case, overflow()))
    (folder / "r.json").write_text(overflow().model_dump_json())
    for flags in ([], ["--verbose"]):
        invoke([*command.split(), *flags])
        text = capsys.readouterr().out
        assert "  Why  " in text and ("23.1875" in text) == bool(flags)


@pytest.mark.parametrize(
    ("words", "shown"),
    [("engines", "torch"), ("engines JAX", "norm_dtype"), ("cache", "0.0 MB"), ("cache --clear", "Freed")],
)
def test_the_small_commands_answer(capsys, words, shown):
    assert invoke(words.split()) == 0
    assert shown in capsys.readouterr().out


def python(code, *words, env=(), **options):
    return subprocess.Popen([sys.executable, "-c", code, *words], env=os.environ | dict(env), **options)


MAIN = "from bisect_cli.cli.main import main; main()"


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from bisect_cli.cli.main import invoke; invoke(['run', '--help']); print(*sys.modules)"
    )
    words = python(code, stdout=subprocess.PIPE).communicate()[0].decode().split()
    assert "--prompt-length" in words
    assert not {"numpy", "jax", "rich", "yaml", "bisect_cli.report.model"} & set(words)


def test_the_shell_can_complete_options():
    variables = {
        "_BISECT_CLI_COMPLETE": "complete_bash",
        "COMP_WORDS": "bisect-cli run --thr",
        "COMP_CWORD": "2",
    }
    assert python(MAIN, env=variables, stdout=subprocess.PIPE).communicate()[0].split() == [b"--threshold"]


def test_a_closed_pipe_and_a_narrow_console_leave_the_status_alone():
    reader, writer = os.pipe()
    os.close(reader)
    words = ["run", "m", "-b", "dtype=日本", "--json", "-"]
    process = python(MAIN, *words, env={"PYTHONIOENCODING": "ascii"}, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.communicate()[1].startswith(b"Error: dtype cannot be")
    assert process.returncode == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot ask a process to end")
def test_being_terminated_is_an_interrupt():
    code = (
        "import time, bisect_cli.cli.run as r; r.run_case = lambda *_: (print(flush=True), time.sleep(60)); "
    )
    process = python(code + MAIN, "run", "m", "--json", "-", stdout=subprocess.PIPE)
    process.stdout.readline()
    process.terminate()
    assert json.loads(process.communicate()[0])["error"]["message"] == "Interrupted."
    assert process.returncode == 130
