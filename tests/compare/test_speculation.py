import pytest

from benchmarks.accuracy.context import Context
from bisect_cli.case.types import Prompt
from bisect_cli.errors import NoVerdict
from bisect_hooks.core.errors import Refusal

TORCH = {"engine": "torch"}
REPEATS = [(5, 6, 7, 8, 5, 6, 9, 10, 11, 5, 6)]  # the lookup drafts 7, 8, 5 at once
CROP = """
model.generation_config.max_cache_len = 64
def spoil(module, args, output):
    for entry in {entries}:
        entry.crop = lambda count, entry=entry: {crop}
model.register_forward_hook(spoil)
"""


def spoilt(lab, entries, crop="None"):
    return lab.patch(CROP.format(entries=entries, crop=crop))


def notes(report):
    return " ".join(note.message for note in report.not_checked if note.kind == "speculation")


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_healthy_lookup_agrees_at_every_step(lab, family):
    both = TORCH | {"model": lab.model(family)}
    report = lab.run(b={"prompt_lookup": 3}, both=both, prompts=REPEATS, steps=12)
    assert report.verdict == "agree" and report.coverage.cache
    assert report.requests[0].a.tokens == report.requests[0].b.tokens


def test_a_draft_that_is_always_right_leaves_the_rollback_untried(lab):
    report = lab.run(b={"draft": lab.model()}, both=TORCH, steps=8)
    assert report.verdict == "agree" and "never rolled back" in notes(report)


def test_a_speculating_side_can_lead(lab):
    report = lab.run(a={"draft": lab.model()}, both=TORCH, steps=8)
    assert report.verdict == "agree" and len(report.requests[0].a.tokens) == 8


@pytest.mark.parametrize(
    "body",
    [
        "model.generation_config.prompt_lookup_num_tokens = 3",
        "import functools\nmodel.generate = functools.partial(model.generate, prompt_lookup_num_tokens=3)",
    ],
)
def test_a_patch_can_switch_it_on(lab, body):
    report = lab.run(b={"patch": lab.patch(body)}, both=TORCH, prompts=REPEATS, steps=2)
    assert report.verdict == "agree" and "rejected all" in notes(report)


def test_a_fault_in_a_drafted_row_is_found_at_its_position(lab):
    body = """
    def spoil(module, args, output):
        if 1 < output.shape[1] < 6:  # a later pass of several tokens
            output[:, 1:] *= 1.5
    model.model.layers[1].mlp.register_forward_hook(spoil)
    """
    report = lab.run(b={"draft": lab.model(), "patch": lab.patch(body)}, both=TORCH, steps=8, confirming=True)
    assert lab.place(report)[:3] == ("decode", 1, "mlp_out")
    assert report.first.position == 5 + report.first.step


@pytest.mark.parametrize("cache, entries, layer", [("default", ":", 0), ("static", "1:2", 1)])
def test_a_cache_that_is_not_rolled_back_is_found_with_its_layer(lab, cache, entries, layer):
    b = {"prompt_lookup": 3, "cache": cache, "patch": spoilt(lab, f"output.cache.layers[{entries}]")}
    report = lab.run(b=b, both=TORCH, prompts=REPEATS, confirming=True)
    assert lab.place(report) == ("decode", layer, "k_cache", len(REPEATS[0]))
    assert "was not rolled back" in report.first.causes[0].evidence


def test_a_recurrent_state_is_judged_once_it_is_rolled_back(lab):
    both = TORCH | {"model": Context(lab.folder).architecture("qwen3_5_text"), "dtype": "float32"}
    assert lab.run(b={"prompt_lookup": 3}, both=both, prompts=REPEATS).verdict == "agree"
    patch = spoilt(lab, "output.cache.layers[:1]", "type(entry).crop(entry, 0)")
    first = lab.run(b={"prompt_lookup": 3, "patch": patch}, both=both, prompts=REPEATS).first
    assert (first.layer, first.tensor) == (0, "conv_state")
    assert "was not rolled back" in first.causes[0].evidence


def test_a_crash_after_a_missed_rollback_names_the_layer(lab):
    b = {"prompt_lookup": 3, "attention": "eager", "patch": spoilt(lab, "output.cache.layers[1:2]")}
    with pytest.raises((Refusal, NoVerdict), match="the cache of layer 1 held 14 tokens and not 11"):
        lab.run(b=b, both=TORCH, prompts=REPEATS)


@pytest.mark.parametrize(
    "b, message",
    [
        ({"prompt_lookup": 2, "prefill_chunk": 2}, "cannot combine"),
        ({"prompt_lookup": 2}, "one prompt at a time"),
    ],
)
def test_what_transformers_cannot_speculate_on_is_refused(lab, b, message):
    with pytest.raises((Refusal, NoVerdict), match=message):
        lab.run(b=b, both=TORCH, prompts=[Prompt(token_ids=(5, 6, 7), batch="x")] * 2)
