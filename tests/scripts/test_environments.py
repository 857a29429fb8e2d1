from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import environments

COUNTING = """
def build(environment):
    with (environment.path.parent / "builds").open("a") as builds:
        builds.write("x")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "RECIPES", tmp_path)
    monkeypatch.setattr(environments, "ENVIRONMENTS", tmp_path / "envs")
    return tmp_path


def test_an_environment_is_built_once_until_its_recipe_changes(folder):
    (folder / "one.py").write_text(COUNTING)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(environments.build, ["one"] * 3)) == {folder / "envs/one"}
    assert (folder / "envs/builds").read_text() == "x"
    (folder / "one.txt").write_text("a list of packages")
    environments.build("one")
    assert (folder / "envs/builds").read_text() == "xx"


def test_a_build_that_failed_is_not_trusted(folder):
    (folder / "one.py").write_text(COUNTING + "    raise OSError")
    for _ in range(2):
        with pytest.raises(OSError):
            environments.build("one")


def test_ci_leaves_out_the_recipes_that_say_so(folder):
    (folder / "one.py").write_text(COUNTING)
    (folder / "two.py").write_text("CI = False" + COUNTING)
    assert environments.build_for_ci() == [folder / "envs/one"]
