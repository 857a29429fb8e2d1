"""Runs the script as its reader would, each side in its own environment, to see whether it shows the fault."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from bisect_cli.case.secrets import scrub
from bisect_cli.case.types import Case
from bisect_cli.shrinking.script import SCRIPT
from bisect_cli.shrinking.script.write import settings_in_script
from bisect_cli.workers.pool import Pool

_DIFFER = "The sides differ by more than"


def shortfall(pool: Pool, case: Case, folder: Path) -> str | None:
    """None if the script in `folder` shows a difference. If not, what it did, as a sentence."""
    copy = shutil.copytree(folder, pool.scratch() / "shrunk")  # the script writes beside the checkpoint
    for name, settings in settings_in_script(case).items():
        python, environment = pool.interpreter_for(settings)
        try:
            done = subprocess.run(
                [python, SCRIPT, name],
                cwd=copy,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=case.options.timeout,
            )
        except subprocess.TimeoutExpired:
            return f"{SCRIPT} was not seen to show the fault: its side {name.upper()} ran past --timeout."
        if _DIFFER in done.stdout:
            return None
        if done.returncode != 0:
            last_line = done.stderr.strip().rpartition("\n")[2]
            error = scrub(last_line, getattr(case, name).settings)[:200] or f"status {done.returncode}"
            return (
                f"{SCRIPT} was not seen to show the fault: its side {name.upper()} failed here, with {error}"
            )
    return (
        f"{SCRIPT} runs, but does not show this fault, which hardly changes the small model's output. "
        "Use the case file."
    )
