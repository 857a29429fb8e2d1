import numpy as np
import pytest

from bisect_hooks.core.formats import round_to
from bisect_hooks.decoder import model
from bisect_hooks.decoder.referee import EXACT
from tests.judge.causes.contexts import SPEC, Layer, changed, only_cause

both_formats = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
KEYS = np.arange(24)
AGES = KEYS[:, None] - KEYS
CAUSAL, DECODE = AGES >= 0, KEYS[:, None] >= 20


@both_formats
@pytest.mark.parametrize(
    ("window", "mask", "words", "seen"),
    [
        (8, CAUSAL, "ignores the sliding window of 8", None),
        (8, CAUSAL & (AGES < 9), "window of 9", None),
        (8, CAUSAL & (AGES < 7), "window of 7", None),
        (None, CAUSAL & (AGES < 5), "window of 5", None),
        (None, CAUSAL | (KEYS < 20), "not causal", [(0, 19)]),
        (None, CAUSAL | ((AGES == -1) & (KEYS < 20)), "see the next", [(0, 1)]),
        (None, AGES >= 1, "from itself", [(0, 0)]),
        (None, CAUSAL & ~(DECODE & (KEYS < 20)), "sees 0 of the 20 prompt tokens; A sees all", [(20, 20)]),
        (None, CAUSAL & ~np.isin(KEYS, [3, 4]), "does not see position 3", [(0, 2)]),
        (None, CAUSAL & ~(DECODE & (KEYS % 2 == 1)), "10 of the 20", [(k, k) for k in range(0, 21, 2)]),
    ],
)
def test_the_positions_that_a_side_attended_to_are_recovered(dtype, window, mask, words, seen):
    cause = only_cause(Layer(changed(window=window), dtype).explain(mask=mask), "mask", words)
    row = np.flatnonzero(mask[cause.attended.position])
    assert cause.attended.actual == (seen or [(row[0], row[-1])])


@both_formats
def test_empty_slots_that_are_attended_to_are_counted(dtype):
    def attend(q, k, v):
        k, v = (np.pad(x, ((0, 6), (0, 0))) for x in (k, v))
        return model.attention(EXACT, SPEC, q, k, v, np.hstack([CAUSAL, DECODE.repeat(6, 1)]))

    assert (
        only_cause(Layer(dtype=dtype).explain(attend=attend), "mask", "6 empty slots").attended.padding == 6
    )


@pytest.mark.parametrize(
    ("dtype", "slots", "kv_heads", "steps", "words"),
    [
        ("float32", 128, 2, 4, "mean of 128 slots"),
        ("float32", 8192, 6, 4, "8,192 slots"),
        ("bfloat16", 8192, 2, 4, ""),
        ("float32", 128, 2, 1, ""),
    ],
)
def test_a_row_with_every_key_masked_is_told_by_its_mean_over_all_slots(dtype, slots, kv_heads, steps, words):
    spec = changed(kv_heads=kv_heads)
    layer = Layer(spec, dtype, prompt=6, steps=steps)

    def attend(q, k, v):
        out = model.attention(EXACT, spec, q, k, v, model.visible(None, layer.positions, layer.positions))
        padding = np.random.default_rng(3).normal(size=v.shape[1]) * slots / 2
        means = model.by_head(spec, (np.cumsum(v, 0) + padding) / slots)
        out[6:] = means.repeat(6 // kv_heads, 1).reshape(out.shape)[6:]
        return out

    sentence = "B attends to padding and sees 0 of the 6 prompt tokens; A sees all"
    cause = only_cause(layer.explain(attend=attend), "mask", sentence, words)
    assert (cause.attended.expected, cause.attended.actual) == ([(0, 6)], [])


def test_a_window_is_found_among_many_keys():
    only_cause(Layer(prompt=700).explain(changed(window=256)), "mask", "window of 256")


@both_formats
def test_kv_heads_that_are_tiled_instead_of_repeated_are_a_layout(dtype):
    def attend(q, k, v):
        return model.attention(EXACT, changed(kv_heads=6), q, np.tile(k, 3), np.tile(v, 3), CAUSAL)

    only_cause(Layer(dtype=dtype).explain(attend=attend), "layout", "head 1 reads KV head 1, not 0", "tiled")


@pytest.mark.parametrize(
    ("dtype", "bias", "kind", "words"),
    [("bfloat16", 30, "precision", "scores to bfloat16"), ("float16", 600, "overflow", "score reaches")],
)
def test_scores_too_large_for_their_format_are_named(dtype, bias, kind, words):
    layer = Layer(dtype=dtype)
    for name in "qk":
        layer.weights[f"{name}.bias"] = np.float32(bias) * (np.arange(len(layer.weights[name])) % 8 == 7)

    def attend(q, k, v):
        scores = round_to(model.scores(EXACT, SPEC, q, k), dtype)
        return model.mix(EXACT, SPEC, model.attention_weights(EXACT, scores, CAUSAL), v)

    only_cause(layer.explain(attend=attend), kind, words)
