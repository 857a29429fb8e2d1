"""A request's template arguments, from the command line to each side's template and back into what is printed."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from bisect_cli import compare
from bisect_cli.bundle.read import open_case
from bisect_cli.case.build import Arguments
from bisect_cli.case.types import Options, Prompt
from bisect_cli.cli.main import invoke
from bisect_cli.recording.one_side import record_side
from bisect_cli.report.views.json_file import parse_report
from bisect_cli.report.views.markdown import to_markdown

TINY = Path(__file__).parents[2] / "examples" / "tiny-model"
TOOLS = "{% if tools %}{{ tools[0].function.name }} {% endif %}"
THINKING = "{% if enable_thinking is false %} no{% endif %}"
OPENING = "{% if add_generation_prompt %} answer{% endif %}"
TEMPLATE = TOOLS + "{% for m in messages %}{{ m.content }}{% endfor %}" + THINKING + OPENING
REQUEST = {
    "model": "m",
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "chat_template_kwargs": {"enable_thinking": False},
    "add_generation_prompt": False,
    "temperature": 0.7,
}


@pytest.fixture
def command(lab, tmp_path, monkeypatch):
    """Runs a command line in this process, in a folder with the model `good`, and gives its report."""

    def in_lab(case, progress, inspect):
        lab.pool.begin(None)
        return compare.compare_in(lab.pool, case, confirming=False, inspect=inspect)

    def command(line):
        invoke([*shlex.split(line)[1:], "--json", "report.json"])
        return parse_report(Path("report.json").read_bytes(), "report.json")

    monkeypatch.setattr(compare, "compare", in_lab)
    monkeypatch.chdir(tmp_path)
    model("good", TEMPLATE)
    Path("sent.json").write_text(json.dumps(REQUEST))
    return command


def model(name, template):
    shutil.copytree(TINY, name)
    Path(name, "chat_template.jinja").write_text(template)


def notes(report):
    return {note.kind: note for note in report.not_checked}


@pytest.mark.parametrize(("lost", "instead"), [(TOOLS, ""), (THINKING, ""), (OPENING, " answer")])
def test_a_template_that_loses_an_argument_diverges_at_tokens(command, lost, instead):
    model("bad", TEMPLATE.replace(lost, instead))
    report = command("bisect-cli run good bad --prompts sent.json --steps 2")
    assert (report.verdict, report.first.stage) == ("diverge", "tokens")
    assert "temperature" in notes(report)["request_fields"].message
    assert "model" in notes(report)["passed_over"].message


def test_the_arguments_survive_the_printed_command_a_bundle_and_a_trace(command, lab, tmp_path):
    model("bad", TEMPLATE.replace(TOOLS, ""))
    first = command("bisect-cli run good bad --prompts sent.json --steps 2 --bundle bug.zip")
    case = open_case(Arguments("good", prompts_files=["sent.json"]))[0]
    record_side(case.a, case.prompts, Options(steps=2), tmp_path / "good.trace", None)
    Path("sent.json").rename("gone.json")
    inline = f"bisect-cli run good bad --request {shlex.quote(json.dumps(REQUEST))} --steps 2"
    for line in (command(inline).command, "bisect-cli run bug.zip", "bisect-cli run good.trace bad"):
        again = command(line)
        assert (again.first.stage, again.requests[0].token_ids) == ("tokens", first.requests[0].token_ids)
    assert "temperature" in notes(again)["request_fields"].message


@pytest.mark.skipif(sys.platform == "win32", reason="the command is quoted for PowerShell")
@pytest.mark.parametrize("private", ["sk-" + "a" * 24, "{home}/notes"])
def test_the_markdowns_command_runs_a_private_prompt_without_showing_it(
    command, monkeypatch, tmp_path, private
):
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    private = private.format(home=tmp_path.parent)
    model("bad", TEMPLATE.replace(OPENING, ""))
    first = command(f"bisect-cli run good bad --chat -p 'See {private}' --steps 2")
    printed = next(line for line in to_markdown(first).splitlines() if line.startswith("bisect-cli run"))
    again = command(printed)
    assert private not in printed
    assert (again.first.stage, again.requests[0].token_ids) == ("tokens", first.requests[0].token_ids)


@pytest.mark.parametrize(
    ("room", "hint"),
    [
        ("", "--prompt-length 24"),
        ("-b cache_length=20", "--prompt-length 18"),
        ("-b prefill_length=17", "--prompt-length 17"),
        ("-b cache_length=16", None),
    ],
)
def test_a_hint_for_a_longer_prompt_fits_both_sides_and_does_what_it_says(command, room, hint):
    line = f"bisect-cli run good -s prefill_chunk=16 -b attention=eager {room} --token-ids 5,6 --steps 3"
    assert notes(command(line))["chunk"].rerun_with == hint
    if hint:
        again = command(f"{line} {hint}")
        assert (again.verdict, "chunk" in notes(again)) == ("agree", False)


def test_a_prompt_that_became_ids_hands_nothing_to_a_template():
    chat = Prompt(messages=({"role": "user", "content": "Hi"},), template_args={"tools": []}, batch="x")
    assert chat.as_ids([1]) == Prompt(token_ids=(1,), batch="x")
