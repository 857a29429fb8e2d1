"""When a trial may be called a confirmation."""

from math import inf
from types import SimpleNamespace

import pytest

from bisect_cli.explain.confirm import _culprits, _Gap
from bisect_cli.judge.results import Cause
from tests.searching.fakes import fault


@pytest.mark.parametrize(("left", "confirmed"), [(1e-4, True), (9.0, False), (inf, False)])
def test_healing_nan_into_finite_garbage_confirms_nothing(left, confirmed):
    assert _Gap(left, 0, 4).closes(_Gap(inf, 0, 4)) == confirmed


def test_a_side_answers_as_another_only_with_the_same_tokens():
    assert [_Gap(0.1, same, 4).likeness for same in (4, 3)] == ["answers as", "comes much closer to"]


def test_the_final_norm_is_not_put_in_when_it_would_hide_another_fault():
    overflow = [Cause(kind="overflow", evidence="")]
    norms = [fault("attn_norm", 1, causes=overflow), fault("final_norm", None, causes=overflow)]
    findings = [*norms, fault("attn", 2)]
    trace = SimpleNamespace(names=lambda: {(found.layer, found.tensor) for found in findings})
    assert len(_culprits(norms[0], norms, trace)[0]) == 2
    assert not _culprits(norms[0], findings, trace)[0]
