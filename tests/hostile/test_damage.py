"""A short run of each target of benchmarks/fuzz.py, whose `command` raises if the tool breaks."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.fuzz import TARGETS, Broke, command
from bisect_cli.cli import run


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=6, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_file_ends_in_a_verdict_or_a_message(samples, target, random):
    TARGETS[target](samples, random)


def test_the_harness_notices_an_internal_error(samples, monkeypatch):
    monkeypatch.setattr(run, "run_case", lambda *_: [][0])
    with pytest.raises(Broke, match="IndexError"):
        command("run", samples.good, samples.bad)
