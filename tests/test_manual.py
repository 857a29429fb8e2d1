"""The manual's commands run, and end as it says. Those marked slow are at least valid commands."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from bisect_cli.cli.app import app
from tests.manual import PAGES, ROOT, blocks, commands, is_slow

MODEL = "examples/litert/tiny/llama"  # stands in for the reader's own
RUNNABLE = [page for page in PAGES if not all(map(is_slow, blocks(page, "sh")))]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def shell(tmp_path, tmp_path_factory):
    """Runs a line in a folder that holds the examples, as a clone does. The pages share what JAX compiles."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("small-gemma3"))
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    cache = tmp_path_factory.getbasetemp() / "manual-cache"
    variables = os.environ | {"PATH": path, "BISECT_CLI_CACHE": str(cache)}

    def run(line, **more):
        words = ["bash", "-c", line]
        return subprocess.run(words, cwd=tmp_path, env=variables | more, capture_output=True, text=True)

    return run


@pytest.mark.environment
@each(RUNNABLE)
def test_a_pages_commands_end_as_it_says(page, shell):
    assigned = ""
    for line, status in (c for block in blocks(page, "sh") if not is_slow(block) for c in commands(block)):
        if re.fullmatch(r"\w+=\S+", line):
            assigned += f"{line}; "
            continue
        result = shell(assigned + re.sub(r"\bMODEL\b", MODEL, line))
        assert result.returncode == status, f"{line}\n{result.stdout}\n{result.stderr}"


@each(PAGES)
def test_every_command_has_only_options_that_exist(page):
    known = typer.main.get_command(app).commands
    for line, _ in (command for block in blocks(page, "sh") for command in commands(block)):
        if found := re.search(r"\bbisect[-_]cli ([a-z].*)", line):
            name, *words = shlex.split(found[1], comments=True)
            flags = {flag for parameter in known[name].params for flag in parameter.opts} | {"--"}
            assert {word for word in words if word.startswith("-")} <= flags, line


@each(PAGES)
def test_no_command_hides_outside_a_shell_block(page):
    rest = re.sub(r"^```(sh|text)\n.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    assert not re.findall(
        r"^\s*(?:bisect-cli (?:run|search|record|show|import)|python3? \S+\.py).*", rest, re.M
    )


@each(PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], link


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_run(page, shell):
    result = shell('python -c "$CODE"', CODE=blocks(ROOT / page, "python")[0])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("typed", "offered"), [("sea", "search"), ("run --prompt-l", "--prompt-length")])
def test_the_shell_completes_commands_and_options(shell, typed, offered):
    words = f"bisect-cli {typed}"
    asking = {
        "_BISECT_CLI_COMPLETE": "complete_bash",
        "COMP_WORDS": words,
        "COMP_CWORD": str(words.count(" ")),
    }
    assert shell("bisect-cli", **asking).stdout.split() == [offered]
