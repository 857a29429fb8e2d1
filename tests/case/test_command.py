import json
import shutil
import subprocess

import pytest

from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.command import command_line
from bisect_cli.case.quoting import quote
from bisect_cli.cli import run
from bisect_cli.cli.main import invoke

TRICKY = {"config.a": "12", "config.b": [1, None], "config.c": "", "config.d": 1e-9, "names": {"x y": "q"}}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def parsed(argv, monkeypatch):
    cases = []
    monkeypatch.setattr(
        run, "run_command", lambda _, arguments, output: cases.append(build_case(arguments)) or 0
    )
    assert invoke(argv[1:]) == 0
    return cases[0]


@pytest.mark.parametrize(
    "arguments",
    [
        Arguments("m", "n", only_a={"engine": "torch"}, only_b=TRICKY),
        Arguments("t", "the model", only_b=["patch=c.py:f"], requests=["--json", "--"]),
        Arguments("t", "t"),
        Arguments(
            "base.yml", shared=["engine=open", "scan=no"], requests=[[1, 2], "a\n\x1b[31m", {"length": 9}]
        ),
        Arguments("m", requests=[CHAT, {"text": "a", "batch": "x", "series": "y"}]),
        Arguments(
            "m", requests=["a", "b"], options={"chat": True, "rows": "1-3,9", "cache": False, "atol": 0}
        ),
        Arguments("m", options={"ignore": ["q", "*.k"], "referee": "the model", "steps": 10, "timeout": 1.5}),
    ],
)
def test_the_printed_command_builds_the_same_case(write, monkeypatch, arguments):
    for name in ("t/manifest.json", "the model/config.json", "c.py", "base.yml"):
        write(name)
    case = build_case(arguments)
    assert parsed(command_line(case), monkeypatch) == case


def test_the_command_is_short_and_holds_no_secret():
    case = build_case(
        Arguments("org/m", shared=["env.HF_TOKEN=swordfish"], only_b=["dtype=half"], requests=["Hi you"])
    )
    assert quote(command_line(case), windows=False) == (
        "bisect-cli run org/m -s 'env.HF_TOKEN=<redacted>' -b dtype=float16 -p 'Hi you'"
    )


def test_long_prompts_are_named_by_their_file(write, monkeypatch):
    path = write("cases/c.json", json.dumps({"model": "m", "requests": ["word " * 100]}))
    case = build_case(Arguments(path))
    assert len(quote(command_line(case))) < 60
    assert parsed(command_line(case), monkeypatch) == case


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_shell_reads_quoted_words_back_as_they_were():
    words = ["a b", "$HOME `x` ;|&*", "it's", "line\nbreak\x1b[0m \\ ' é", ""]
    line = quote(["printf", "%s\\0", *words], windows=False)
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == words


def test_powershell_gets_its_own_quoting():
    assert quote(["-p", "it's $x", "1,2", "C:\\m"], windows=True) == "-p 'it''s $x' '1,2' C:\\m"
