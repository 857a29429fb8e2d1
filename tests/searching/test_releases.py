"""The real uv, against an index in a folder."""

import pytest

from bisect_cli.searching.lines import Line, listed
from bisect_cli.searching.releases import releases
from bisect_cli.searching.sentences import release
from tests.workers.test_releases import index, wheel  # noqa: F401


def test_releases_are_listed_either_way_without_yanked_ones_and_pre_releases(index, monkeypatch):  # noqa: F811
    (folder := index / "simple" / "widget").mkdir(parents=True)
    links = []
    for version in ("0.9", "1.0", "1.2", "1.3rc1", "1.3", "1.10", "2.0", "2.1"):
        wheel(folder, "widget", version)
        name = f"widget-{version}-py3-none-any.whl"
        links.append(f'<a href="{name}"{" data-yanked" * (version == "1.3")}>{name}</a>')
    (folder / "index.html").write_text("\n".join(links))
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_INDEX_URL", folder.parent.as_uri())
    assert releases("widget", "1.0", "2.0", {}) == ["1.0", "1.2", "1.10", "2.0"]
    assert releases("Widget", "2.1", "1.10", {}) == ["2.1", "2.0", "1.10"]


@pytest.mark.parametrize(
    ("order", "bad", "sentence"),
    [(1, range(31, 41), "Broken by x 1.31: 1.30 does"), (-1, range(31), "Fixed by x 1.31: 1.30 still")],
)
def test_the_two_neighbours_are_found_past_releases_that_cannot_run(order, bad, sentence):
    def ask(version):
        minor = int(version[2:])
        return "skipped" if 5 < minor < 30 else "same fault" if minor in bad else "agree"

    edge = Line(listed([f"1.{minor}" for minor in range(41)][::order]), ask).sweep()
    assert release("x", edge).startswith(sentence)


@pytest.mark.parametrize(
    ("results", "verb"),
    [(("agree", "skipped", "same fault"), "Broken"), (("same fault", "skipped", "agree"), "Fixed")],
)
def test_no_release_is_named_when_one_before_it_could_not_run(results, verb):
    known = dict(zip(("1.0", "1.1", "1.2"), results))
    edge = Line(listed(list(known)), known.get).sweep()
    assert release("x", edge).startswith(f"{verb} after x 1.0, in 1.2 at the latest")
