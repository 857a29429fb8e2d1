"""What the tests of workers share."""

import time
from pathlib import Path

import psutil

from bisect_cli.case.types import Side
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import Request

ENGINES = Path(__file__).parent / "engines"
JOB = Job((Request(0, ((1, 2),), 3),))


def toy(name="b", **settings):
    return Side(name, {"engine": "toy", **settings})


def described(side, **options):
    """What the side said, and the process that said it, in a run of its own."""
    with Pool(**options) as pool:
        settings = pool.runner(side).describe().settings
    return settings["said"], settings["pid"]


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
