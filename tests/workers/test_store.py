import os
from dataclasses import replace

import psutil
import pytest

from bisect_cli.errors import CaseError
from bisect_cli.workers.cache import RESULTS, RunFolder, clear, usage
from bisect_cli.workers.pool import Pool
from bisect_cli.workers.store import Store
from bisect_hooks.core.types import Request, Site
from tests.workers.toys import ENGINES, JOB, described, toy


def maker(trace):
    return trace.manifest.description.settings["pid"]


@pytest.fixture
def run():
    folder = RunFolder()
    yield folder
    folder.remove()


def test_a_second_run_starts_no_process_unless_it_asks_something_new(monkeypatch):
    with Pool() as pool:
        first = maker(pool.runner(toy()).record(JOB))
    monkeypatch.setenv("SHLVL", "17")
    before = psutil.Process().children()
    with Pool() as pool:
        runner = pool.runner(toy("a"))
        runner.start()
        trace = runner.record(JOB)
        assert maker(trace) == runner.describe().settings["pid"] == first
        assert psutil.Process().children() == before
        assert maker(runner.record(JOB, fresh=True)) != first
        assert maker(runner.record(replace(JOB, requests=(Request(0, ((1, 3),), 3),)))) != first
        entries = usage(RESULTS)
        runner.record(replace(JOB, swap=str(trace.path)))
        assert usage(RESULTS) == entries


def edit(path, text):
    """The hardest edit to notice: the same size, and the same modification time."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", ["module", "opened", "absent", "model", "release", "variable"])
def test_nothing_is_reused_after_what_made_it_has_changed(change, tmp_path, monkeypatch):
    code, model = tmp_path / "code", tmp_path / "model"
    for file in (code / "mine.py", model / "weights", tmp_path / "scale"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{ENGINES}{os.pathsep}{code}")
    on_load = "import mine; open('scale').read()\ntry: open('optional')\nexcept OSError: pass"
    side = toy(model=str(model), on_load=on_load)
    first = described(side)
    (tmp_path / "report.json").touch()
    assert described(side) == first
    {
        "module": lambda: edit(code / "mine.py", "2"),
        "opened": lambda: edit(tmp_path / "scale", "2"),
        "absent": (tmp_path / "optional").touch,
        "model": lambda: edit(model / "weights", "2"),
        "release": (code / "other-2.0.dist-info").mkdir,
        "variable": lambda: monkeypatch.setenv("XLA_FLAGS", "--other"),
    }[change]()
    assert described(side) != first


def test_an_edit_made_while_the_side_runs_is_noticed(tmp_path):
    (file := tmp_path / "scale").write_text("1")
    side = toy(say=f"open({str(file)!r}).read()")
    with Pool() as pool:
        runner = pool.runner(side)
        runner.weights(None, [])
        file.write_text("22")
        assert runner.describe().settings["said"] == "1"
    assert described(side)[0] == "22"


def test_one_rank_of_several_stores_nothing():
    described(toy(on_load="self.ranks = 2"))
    assert usage(RESULTS) == 0


def test_a_damaged_entry_is_redone_and_a_cleared_one_stays_readable(cache):
    with Pool() as pool:
        pool.runner(toy()).record(JOB)
        (part,) = (cache / RESULTS).rglob("*.safetensors")
        whole = part.read_bytes()
        part.write_bytes(whole[:-9] + b"\x7f" * 9)
        trace = pool.runner(toy()).record(JOB)
        assert part.read_bytes() == whole
        (cache / "notes.txt").write_text("mine")
        assert clear() > 0 and usage(RESULTS) == 0
        assert (trace.path / part.name).read_bytes() == whole
        assert trace.read(Site(0, 0, 2, None, "logits")).values.argmax() == 5
        assert (cache / "notes.txt").exists()


def test_an_index_that_was_cut_short_is_a_miss(run, cache):
    store = Store(run)
    store.put("key", [1], {})
    assert store.get("key").value == [1]
    (index,) = (cache / RESULTS / "key").iterdir()
    index.write_bytes(index.read_bytes()[:-5])
    assert store.get("key") is None


@pytest.mark.parametrize("given", ["10GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused_before_anything_runs(given, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE_GB", given)
    with pytest.raises(CaseError, match="BISECT_CLI_CACHE_GB must be a number"):
        Pool()


def test_the_least_recently_used_entries_go_first(run, cache, monkeypatch):
    store = Store(run)
    for age, key in enumerate(["old but used", "old", "new"]):
        (folder := run.new()).joinpath("part").write_bytes(bytes(4000))
        store.put(key, None, {}, folder)
        os.utime(cache / RESULTS / key, (age, age))
    assert store.get("old but used", run.new())
    monkeypatch.setenv("BISECT_CLI_CACHE_GB", "1e-5")
    store.trim()
    assert {path.name for path in (cache / RESULTS).iterdir()} == {"old but used", "new"}
