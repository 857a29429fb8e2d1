"""How good a search's answers are, and how many runs they take."""

import itertools

import pytest

from bisect_cli.case.types import Prompt
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.judge.results import Cause
from tests.searching.fakes import PROMPT, boundaries, fault, ids_of, notes, searched

KEYS = [f"k{number:02}" for number in range(12)]
A, B = dict.fromkeys(KEYS, 1000), dict.fromkeys(KEYS, 5096)


@pytest.mark.parametrize("guilty", KEYS)
def test_one_of_twelve_settings_over_4096_values_takes_at_most_25_runs(guilty):
    def late(case):
        return len(ids_of(case)[0]) > 20 and [fault(position=20)]

    def in_decode(case):
        return len(ids_of(case)[0]) + case.options.steps > 35 and [fault(step=3, position=34)]

    for limit, shape in itertools.product((1000, 1001, 3333, 5095), (lambda case: True, late, in_decode)):
        search, _ = searched(
            lambda s, case, limit=limit, shape=shape: s[guilty] > limit and shape(case), A, B
        )
        assert boundaries(search) == {guilty: (limit, limit + 1)}
        assert search.runs <= 25 and not search.notes


def test_two_settings_that_are_needed_together_are_both_found():
    search, case = searched(
        lambda s, _: s["k03"] > 1500 and s["mode"] == "x", A | {"mode": "y"}, B | {"mode": "x"}
    )
    assert boundaries(search) == {"k03": (1500, 1501), "mode": ("y", "x")}
    assert "together" in search.summary[0]
    assert case.b.settings == {**case.a.settings, "k03": 1501, "mode": "x"}


@pytest.mark.parametrize(("p", "t"), [("prefill", "target"), ("z_prefill", "target")])
def test_settings_that_interact_and_refuse_each_other_give_both_boundaries(p, t):
    def rule(s, _):
        return None if s[p] > s[t] else s[p] > 1024 or s[t] - s[p] > 1024

    search, _ = searched(rule, {p: 1024, t: 2048}, {p: 4096, t: 8192})
    assert boundaries(search) == {p: (1024, 1025), t: (2048, 2049)}
    assert search.runs <= 11 and not search.notes
    assert f"as soon as {p} exceeds 1,024" in " ".join(search.summary)


@pytest.mark.parametrize(("p", "t"), [("prefill", "target"), ("z_prefill", "target")])
def test_a_setting_that_only_lets_another_run_is_not_blamed(p, t):
    search, _ = searched(
        lambda s, _: None if s[p] > s[t] else s[p] > 1500, {p: 1024, t: 2048}, {p: 4096, t: 8192}
    )
    assert boundaries(search) == {p: (1500, 1501)}


def test_a_setting_whose_good_value_is_refused_gets_no_boundary():
    def rule(s, _):
        return None if s["p"] > s["t"] else s["p"] > 3000

    search, _ = searched(rule, {"p": 1024, "t": 2048}, {"p": 4096, "t": 8192})
    assert boundaries(search) == {"p": (3000, 3001)}
    assert "runs only with t=8192" in search.summary[0]


def test_settings_that_run_only_together_are_blamed_together():
    search, _ = searched(
        lambda s, _: None if s["file"] != s["reader"] else s["file"] == "new",
        {"file": "old", "n": 1, "reader": "old"},
        {"file": "new", "n": 2, "reader": "new"},
    )
    assert boundaries(search) == {"file": ("old", "new"), "reader": ("old", "new")}
    assert "file=new and reader=new, together" in search.summary[0]


@pytest.mark.parametrize(
    ("both", "one", "words"),
    [
        (True, True, "still diverge"),
        (None, None, "not every trial could run"),
        (False, True, "none can be spared"),
        (False, None, "not each was shown to be needed"),
    ],
)
def test_a_trial_that_cannot_run_shows_nothing_about_float32(both, one, words):
    overflow = [Cause(kind="overflow", evidence="")]
    faults = [fault(tensor, causes=overflow) for tensor in ("attn_norm", "mlp_norm")]

    def rule(s, _):
        if "keep_float32" not in s:
            return faults
        return (both if "," in s["keep_float32"] else one) and faults

    search, _ = searched(rule, {}, {"dtype": "float16"}, engine="jax")
    assert words in search.summary[1]


def test_refused_values_are_neither_good_nor_bad():
    search, _ = searched(lambda s, _: None if s["n"] % 128 else s["n"] > 1100, {"n": 128}, {"n": 4096})
    assert boundaries(search) == {"n": (1024, 1152)} and notes(search) == ["skipped"]


def test_a_boundary_is_found_beside_a_block_of_refused_values():
    search, _ = searched(lambda s, _: None if 900 < s["n"] < 4000 else s["n"] > 500, {"n": 1}, {"n": 4096})
    assert boundaries(search) == {"n": (500, 501)}


def test_a_number_may_be_bad_when_it_is_small_or_real():
    assert boundaries(searched(lambda s, _: s["n"] < 37, {"n": 512}, {"n": 4})[0]) == {"n": (37, 36)}
    assert boundaries(searched(lambda s, _: s["x"] > 0.25, {"x": 0.1}, {"x": 0.9})[0]) == {
        "x": (0.25, 0.2501)
    }


def test_a_number_in_an_environment_variable_has_a_boundary_too():
    search, case = searched(lambda s, _: int(s["env.PAGE"]) > 40, {"env.PAGE": "16"}, {"env.PAGE": "256"})
    assert boundaries(search) == {"env.PAGE": (40, 41)} and case.b.settings["env.PAGE"] == "41"


def test_another_fault_does_not_count_and_does_not_hide_the_one_sought():
    def rule(s, _):
        mask = [fault("q", layer=0)] if s["m"] and not s["cure"] else []
        return mask + ([fault()] if s["n"] > 5 else [])

    search, _ = searched(rule, {"cure": False, "m": False, "n": 0}, {"cure": True, "m": True, "n": 9})
    assert boundaries(search) == {"n": (5, 6)}
    assert search.fault == fault() and not search.notes


def test_the_fault_that_was_followed_is_named_when_another_comes_first_in_the_smallest_case():
    def rule(s, case):
        earlier = [fault("q", layer=0, side="a")] if 5 < s["n"] < 9 else []
        return earlier + ([fault(position=20)] if s["n"] > 5 and len(ids_of(case)[0]) > 20 else [])

    search, case = searched(rule, {"n": 0}, {"n": 9})
    assert search.fault == fault(position=20) and len(ids_of(case)[0]) == 21
    assert notes(search) == ["not_first"] and "layer 1, attn" in search.notes[0].message
    assert all("layer 1, attn" in trial.message for trial in search.trials if trial.result == "same fault")


@pytest.mark.parametrize("bad", [lambda n: 100 < n < 2500 or n > 4000, lambda n: n > 100 and n % 2 == 0])
def test_a_fault_that_goes_again_is_reported_as_not_monotonic(bad):
    search, _ = searched(lambda s, _: bad(s["n"]), {"n": 0}, {"n": 4096})
    [(good, wrong)] = boundaries(search).values()
    assert not bad(good) and bad(wrong) and notes(search) == ["not_monotonic"]


def test_a_fault_that_comes_and_goes_is_reported_as_not_repeatable():
    seen = []

    def only_the_first_time(s, case):
        seen.append(case)
        return s["n"] > 5 and seen.count(case) == 1

    assert "not_repeatable" in notes(searched(only_the_first_time, {"n": 0}, {"n": 9})[0])


def test_sides_that_agree_take_one_run_and_a_side_that_cannot_run_gives_no_verdict():
    search, _ = searched(lambda *_: False, A, B)
    assert (search.runs, search.settings) == (1, {})
    with pytest.raises(NoVerdict, match="refused"):
        searched(lambda *_: None, A, B)


def test_a_key_of_one_engine_is_never_given_to_another():
    def rule(s, _):
        assert ("cache" in s) <= (s["engine"] == "torch") and ("norm_dtype" in s) <= (s["engine"] == "jax")
        return s.get("cache") == "static"

    search, _ = searched(
        rule, {"norm_dtype": "float32"}, {"engine": "torch", "cache": "static"}, engine="jax"
    )
    assert boundaries(search) == {"cache": (None, "static")}


def test_a_secret_that_differs_stays_out_of_the_search():
    search, _ = searched(lambda s, _: "env.API_TOKEN" in s, {}, {"env.API_TOKEN": "hunter22", "n": 1})
    assert list(search.settings) == ["env.API_TOKEN"] and "hunter22" not in search.model_dump_json()


@pytest.mark.parametrize(
    ("bad", "expected"),
    [(lambda n: n > 700, (700, 701)), (lambda n: n < 9, (9, 8)), (lambda n: 1000 < n < 1700, (1000, 1001))],
)
def test_a_range_finds_a_fault_at_either_end_or_inside(bad, expected):
    search, _ = searched(lambda s, _: bad(s["n"]), {}, {}, ranges="n=1..4096")
    assert boundaries(search) == {"n": expected}


@pytest.mark.parametrize("everywhere", [True, False])
def test_a_range_with_no_boundary_says_so(everywhere):
    search, _ = searched(lambda *_: everywhere, {}, {}, ranges={"n": (1, 4096)})
    assert not search.settings and search.summary[0].startswith("No boundary in n")


def test_a_range_of_prompt_lengths_also_moves_a_side_against_itself():
    search, case = searched(
        lambda _, case: len(ids_of(case)[0]) > 77, {}, {}, ranges="Prompt-Length = 1..500"
    )
    assert boundaries(search) == {"prompt_length": (77, 78)} and case.prompts == (Prompt(length=78),)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("cache_length=4", "two ends"),
        ("cache_length=4..4", "Both ends"),
        ("cache_lenght=1..4", "Did you mean cache_length"),
        ("dtype=fp16..bf16", "a number"),
        ("prompt_length=0..4", "at least 1"),
    ],
)
def test_a_wrong_range_is_refused_before_any_run(word, message):
    with pytest.raises(CaseError, match=message):
        searched(lambda *_: 1 / 0, {}, {}, ranges=word, engine="jax")


def test_the_input_shrinks_to_the_one_token_that_brings_the_fault_on():
    def rule(s, case):
        return [fault(request=n, position=ids.index(117)) for n, ids in enumerate(ids_of(case)) if 117 in ids]

    _, case = searched(rule, {}, {"n": 1}, prompts=(Prompt(length=9), PROMPT, Prompt(length=5)))
    assert (case.prompts, case.options.steps) == ((Prompt(token_ids=(117,)),), 1)


def test_the_earlier_request_that_is_needed_stays_and_shrinks_too():
    def rule(s, case):
        long = [n for n, ids in enumerate(ids_of(case)[:-1]) if len(ids) > 40]
        return [fault(request=long[0] + 1)] if long else []

    _, case = searched(
        rule, {}, {"n": 1}, prompts=tuple(Prompt(length=n, series="s") for n in (5, 7, 90, 6, 8))
    )
    assert [len(ids) for ids in ids_of(case)] == [41, 1] and {p.series for p in case.prompts} == {"s"}
