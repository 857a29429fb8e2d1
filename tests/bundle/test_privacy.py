"""What is shared names no home folder, and reruns the tokens that failed."""

import zipfile

import pytest

from bisect_cli import compare
from bisect_cli.bundle.read import Bundle, open_case
from bisect_cli.case.build import Arguments
from bisect_cli.case.types import Prompt
from bisect_cli.cli.main import invoke
from bisect_cli.judge.results import Finding
from bisect_cli.report.model import Report, RequestReport
from tests.searching.fakes import fault

PRIVATE = "Why is /home/someone/notes empty?"


@pytest.fixture
def bundled(tmp_path, monkeypatch):
    """Makes a bundle of two requests, which ran as 1,2 and 3,4, and gives the prompts that it reruns."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "cache"))

    def bundled(first, *words):
        requests = [RequestReport(token_ids=ids) for ids in ([1, 2], [3, 4])]
        report = Report(verdict="diverge", first=first, findings=[first], requests=requests)
        monkeypatch.setattr(compare, "compare", lambda *_: report)
        assert invoke(["run", "org/model", *words, "--bundle", "bug.zip"]) == 1
        return open_case(Arguments("bug.zip"))[0].prompts

    return bundled


@pytest.mark.parametrize("chat", [[], ["--chat"]])
@pytest.mark.parametrize("text", [PRIVATE, "Connect to db://someone:swordfish@example.invalid"])
def test_a_private_prompt_reruns_as_its_tokens(bundled, text, chat):
    plain, private = bundled(fault(), "-p", "Hi", "-p", text, *chat)
    assert plain.token_ids is None and private == Prompt(token_ids=(3, 4))
    assert '"token_ids":[3,4]' in Bundle("bug.zip").report.command
    with zipfile.ZipFile("bug.zip") as archive:
        assert not any(b"someone" in archive.read(name) for name in archive.namelist())


def test_a_fault_in_tokenizing_keeps_its_text(bundled):
    first = Finding(stage="tokens", request=1, tensor="tokens", method="exact")
    assert bundled(first, "-p", "Hi", "-p", PRIVATE)[1] == Prompt(text=PRIVATE)
