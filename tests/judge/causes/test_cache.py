from dataclasses import replace

import numpy as np
import pytest

from bisect_cli.judge.cache import check_cache, check_stale
from bisect_cli.judge.faults import FaultContext
from bisect_hooks.core.formats import round_to
from bisect_hooks.core.types import Rows, Site
from tests.judge.causes.contexts import SPEC, Layer, changed, explained, only_cause

LAYER = Layer()
MADE = LAYER.run()
KEYS, HELD = MADE["k_rope"], np.arange(22)


def piece(values, positions=HELD):
    return Rows(Site(0, 0, 2, 0, "k_cache"), positions, values[positions].astype(np.float32))


def explain_cache(values, positions=HELD, format="float32"):
    history = replace(LAYER.history(KEYS), cached=[replace(piece(values, positions), format=format)])
    return explained(FaultContext(check_cache(0, "k_cache", history), 20, SPEC, keys=history))


def at(position, row):
    return np.where(np.arange(24)[:, None] == position, row, KEYS)


@pytest.mark.parametrize(
    ("values", "kind", "words"),
    [
        (at(4, 0), "cache", "zeros, or nothing, for position 4"),
        (at(4, KEYS[21]), "cache", "position 4 holds the entry of position 21"),
        (np.roll(KEYS, 1, 0) * (np.arange(24)[:, None] > 0), "cache", "is shifted at positions 0 to 21"),
        (at(4, 0.5 * KEYS[4]), "cache", "0.5 times"),
        (round_to(KEYS, "int8/16"), "quantization", "int8/16"),
    ],
)
def test_what_a_spoilt_entry_holds_instead_is_named(values, kind, words):
    only_cause(explain_cache(values), kind, words)


def test_a_hole_is_named():
    only_cause(explain_cache(KEYS, np.delete(HELD, 6)), "cache", "nothing, for position 6")


def test_a_scaled_entry_may_be_rounded_again():
    context = explain_cache(at(4, round_to(0.7 * KEYS[4], "float16")), format="float16")
    only_cause(context, "cache", "0.7 times")


def test_a_foreign_entry_is_the_caches_fault_but_a_noisy_one_gets_no_cause():
    noise = np.random.default_rng(0).normal(size=32)
    only_cause(explain_cache(at(4, noise)), "cache", "does not hold what was written for position 4")
    found = explain_cache(at(4, KEYS[4] + 0.1 * noise))
    assert not found.causes and "position 4" in found.shape


def test_keys_kept_from_before_rope_changed_are_stale_and_rotated_otherwise():
    def refilled(old, new):
        history = LAYER.history(old)
        return replace(history, written=[*history.written[:2], piece(new)])

    kept, fresh = LAYER.history(KEYS), LAYER.run(changed(base=500.0))["k_rope"]
    stale = check_stale(0, kept, refilled(KEYS, fresh), refilled(MADE["v"], MADE["v"]))
    only_cause(
        explained(FaultContext(stale, 20, SPEC, keys=kept)), "cache", "out of date", "other frequencies"
    )
