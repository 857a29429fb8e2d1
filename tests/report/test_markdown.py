from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from bisect_cli.report.model import Report
from bisect_cli.report.text import plain
from bisect_cli.report.views.markdown import to_markdown
from tests.report.samples import HOSTILE, everywhere, masked_search, overflow

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def test_the_issue_text_has_symptom_culprit_cause_boundary_versions_hardware_and_command():
    report = masked_search()
    text = to_markdown(report)
    facts = ["<|endoftext|> x16", "layer 3, attn_norm", "mask: the window", "good at 1024, bad at 1025"]
    facts += ["| torch | 2.13.0 |", "Linux x86_64", f"```sh\n{report.command}\n```", '| 14 | " government" |']
    assert [fact for fact in facts if fact not in text] == []


def test_the_home_folder_is_shortened_and_its_namesakes_are_not(monkeypatch):
    home = Path("/home/user")
    monkeypatch.setattr(Path, "home", lambda: home)
    assert "user" not in to_markdown(everywhere(f" {home / 'model'}"))
    text = to_markdown(overflow(command="run /home/user/m -b x=/home/user /home/user2/m /mnt/home/user/m"))
    assert "run ~/m -b x=~ /home/user2/m /mnt/home/user/m" in text


def test_strangers_text_changes_no_structure_and_mentions_nobody():
    hostile, harmless = (
        PARSER.parse(to_markdown(everywhere(text))) for text in (HOSTILE, "on\nthree\nlines")
    )
    assert [token.type for token in hostile] == [token.type for token in harmless]
    inline = [child for token in hostile for child in token.children or []]
    assert {child.type for child in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any("@" in child.content or "#1" in child.content for child in inline if child.type == "text")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text("ab1 _*`\\|@#<>[]()&;~-+.:!=\n", min_size=1, max_size=12).filter(str.strip))
@example("1. a")
@example("--")
@example("- -")
@example("-")
@example("`@a`\\|")
def test_any_text_reads_the_same_once_rendered(text):
    notes = [{"kind": "k", "message": text}] * 2
    report = Report(verdict="agree", warnings=notes, differences=[{"kind": "setting", "key": text}])
    tokens = PARSER.parse(to_markdown(report))
    read = ["".join(child.content for child in token.children) for token in tokens if token.children]
    assert read.count(plain(text).strip()) == 3
