"""Many requests: all are looked at, a few at a time, and those that fail are told apart."""

import pytest

from bisect_cli.case.types import Case, Options, Prompt
from bisect_cli.compare import compare_in
from bisect_cli.explain import survey

TORCH = {"engine": "torch", "dtype": "float32"}
# Wrong at token 99 in the last layer, where no later position and no logit sees it.
AT_TOKEN = """
seen = {}
model.model.embed_tokens.register_forward_pre_hook(lambda module, args: seen.update(ids=args[0]))
hook = lambda module, args, x: x * (1 + 0.3 * (seen["ids"] == 99)[..., None]).to(x)
model.model.layers[3].mlp.down_proj.register_forward_hook(hook)
"""


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(survey, "AT_ONCE", 5)


def test_all_rows_means_those_of_every_request(lab):
    prompts = [(5, 99 if number in (7, 10) else 6, 7 + number) for number in range(12)]
    sides = {"b": {"patch": lab.patch(AT_TOKEN)}, "both": TORCH, "prompts": prompts, "steps": 1}
    sifted = lab.run(**sides)
    assert (sifted.verdict, sifted.coverage.requests) == ("agree", 4)
    assert [note.rerun_with for note in sifted.not_checked if note.kind == "requests"] == ["--rows all"]
    report = lab.run(**sides, rows="all")
    assert (report.first.request, lab.place(report)) == (7, ("prefill", 3, "mlp_out", 1))
    assert (report.failures.requests, report.failures.judged, report.coverage.requests) == ([7, 10], 12, None)
    assert report.failures.in_common == ["hold the token 99, and first go wrong at it"]


def test_a_fault_is_looked_for_in_all_requests_with_progress(lab):
    hook = "model.model.layers[1].mlp.up_proj.register_forward_hook(lambda m, i, x: x * 1.1 if x.shape[1] > 6 else x)"
    prompts = tuple(Prompt(token_ids=tuple(range(5, 7 + number))) for number in range(12))
    sides = lab.side("a", TORCH), lab.side("b", {**TORCH, "patch": lab.patch(hook)})
    shares = []
    lab.pool.begin(None)
    report = compare_in(
        lab.pool, Case(*sides, prompts, Options(steps=1)), lambda what, share: shares.append((what, share))
    )
    assert (report.first.request, report.failures.requests) == (5, list(range(5, 12)))
    assert "7 tokens or more" in report.failures.in_common[0]
    assert [share for what, share in shares if what == "Checking the layers of 12 requests"] == [
        0,
        5 / 12,
        10 / 12,
    ]


def test_padded_requests_are_told_from_the_rest(lab):
    body = """
    seen = {}
    model.register_forward_pre_hook(lambda m, a, kwargs: seen.update(kwargs), with_kwargs=True)
    hook = lambda m, i, x: x * (1.1 - 0.1 * (seen["input_ids"][:, :1, None] != 0).to(x)) if x.shape[1] > 1 else x
    model.model.layers[1].mlp.up_proj.register_forward_hook(hook)
    """
    lengths = (("x", 3), ("x", 5), ("y", 6), ("y", 4), (None, 3))
    prompts = [Prompt(token_ids=tuple(range(5, 5 + length)), batch=batch) for batch, length in lengths]
    report = lab.run(b={"patch": lab.patch(body)}, both=TORCH, prompts=prompts, steps=1)
    assert report.failures.requests == [0, 3]
    assert report.failures.in_common == ["run in a batch with a longer prompt, and so are padded"]


def test_a_request_that_fails_only_once_is_no_agreement(lab):
    once = AT_TOKEN.replace("0.3 *", "0.3 * (count(seen) == 2) *")
    count = "runs = []\ndef count(seen):\n    runs.extend([1] * bool((seen['ids'] == 99).any()))\n    return len(runs)"
    prompts = [(5, 99 if number == 7 else 6, 7 + number) for number in range(12)]
    report = lab.run(b={"patch": lab.patch(count + once)}, both=TORCH, prompts=prompts, steps=1, rows="all")
    assert report.verdict == "inconclusive" and "request 7 failed once" in report.summary
