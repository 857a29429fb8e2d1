"""How a command's end, however it comes, treats its workers and their files."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bisect_cli.workers.cache import RUNS
from bisect_cli.workers.pool import Pool
from tests.workers.toys import described, running, soon, toy

posix = pytest.mark.skipif(os.name == "nt", reason="signals are POSIX's")
CHILD = (
    "import subprocess, sys; child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)']"
)
COMMAND = """
import sys
from concurrent.futures import ThreadPoolExecutor
from tests.workers.toys import JOB, Pool, toy
with Pool() as pool, ThreadPoolExecutor() as threads:
    threads.submit(pool.runner(toy(on_run=sys.argv[1], on_close=sys.argv[2])).record, JOB).result()
"""


@pytest.fixture
def busy(tmp_path):
    """A command whose side is in the middle of a recording, and the ids of that side and its child."""
    pids = tmp_path / "pids"
    on_run = f"{CHILD}); open({str(pids)!r}, 'w').write(f'{{os.getpid()}} {{child.pid}}'); child.wait()"
    on_close = f"open({str(tmp_path / 'closed')!r}, 'w').close()"
    command = subprocess.Popen(
        [sys.executable, "-c", COMMAND, on_run, on_close],
        cwd=Path(__file__).parents[2],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    try:
        assert soon(lambda: pids.exists() and pids.read_text())
        yield command, [int(pid) for pid in pids.read_text().split()]
    finally:
        command.kill()
        command.wait()


@posix
def test_ctrl_c_leaves_no_process_and_no_file(busy, cache):
    command, pids = busy
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == -signal.SIGINT
    assert soon(lambda: not any(map(running, pids)))
    assert [path.name for path in (cache / RUNS).iterdir()] == ["guard"]
    # The side's description was finished, and may be kept.
    assert {path.name for path in cache.rglob("*") if path.is_file()} <= {"guard", "entry.z"}


@posix
def test_a_killed_commands_side_closes_itself_and_the_next_run_sweeps_up(busy, cache, tmp_path):
    command, pids = busy
    with Pool():
        pass
    assert list(cache.rglob("log")), "a live run's files are left alone"
    command.kill()
    assert soon(lambda: not any(map(running, pids)))
    assert (tmp_path / "closed").exists()
    with Pool():
        assert not list(cache.rglob("log"))


def test_a_child_that_left_the_group_is_ended_too(tmp_path):
    on_close = f"open({str(tmp_path / 'closed')!r}, 'w').close()"
    child, _ = described(toy(on_load=f"{CHILD}, start_new_session=True)", say="child.pid", on_close=on_close))
    assert soon(lambda: not running(child))
    assert (tmp_path / "closed").exists()


def test_a_cache_that_cannot_be_made_does_not_stop_a_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "file" / "cache"))
    assert described(toy(say="7"))[0] == 7
