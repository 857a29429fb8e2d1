"""A side that hangs in native code, where Python cannot hear its pipe close, still ends with the command."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workers.toys import running, soon

pytestmark = pytest.mark.skipif(os.name == "nt", reason="signals are POSIX's")
COMMAND = """
import bisect_cli.workers.process as process
from bisect_cli.cli.main import main
process.CLOSE_SECONDS = 0.5
main()
"""
# A function of a PyDLL keeps Python's lock while it runs.
HANG = """
import ctypes, os
def run(*arguments, **more):
    pass
open({pid!r}, "w").write(str(os.getpid()))
ctypes.PyDLL(None).sleep(600)
"""


@pytest.fixture
def hanging(tmp_path):
    """The command, on a terminal of its own; that terminal's other end; and the id of the side that hangs."""
    import pty

    pid, script = tmp_path / "pid", tmp_path / "hang.py"
    script.write_text(HANG.format(pid=str(pid)))
    ours, theirs = pty.openpty()
    words = ["run", f"{script}:run", "--token-ids", "1,2", "--json", str(tmp_path / "out.json")]
    command = subprocess.Popen(
        [sys.executable, "-c", COMMAND, *words],
        cwd=Path(__file__).parents[2],
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.close(theirs)
    with open(ours, "rb") as terminal:
        try:
            assert soon(lambda: pid.exists() and pid.read_text())
            yield command, terminal, int(pid.read_text())
        finally:
            command.kill()
            command.wait()


def test_it_ends_when_the_command_is_killed(hanging):
    command, _, side = hanging
    command.kill()
    assert soon(lambda: not running(side))


def test_a_closed_terminal_ends_it_and_leaves_the_json(hanging, tmp_path):
    command, terminal, side = hanging
    terminal.close()
    command.send_signal(signal.SIGHUP)
    assert command.wait(60) == 130
    assert not running(side)
    assert json.loads((tmp_path / "out.json").read_text())["error"]["message"] == "Interrupted."
