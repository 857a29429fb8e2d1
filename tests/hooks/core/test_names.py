import pytest

from bisect_hooks.core.names import in_order, label, matches, rename, unlabel


@pytest.mark.parametrize("named", [(None, "logits"), (0, "q.bias"), (12, "out"), (None, "layers.x.out")])
def test_a_label_gives_back_its_layer_and_tensor(named):
    assert unlabel(label(*named)) == named


def test_an_engines_own_name_stays_after_the_name_that_it_followed():
    assert in_order(["out", "q", "scores", "attn_norm", "q"]) == ["attn_norm", "q", "scores", "out"]


def test_a_pattern_fits_any_spelling_and_no_other_layer_or_tensor():
    assert all(
        matches([pattern], 3, "attn") for pattern in ("attn", "3.attn", "layers.3.attn", "*.attn", "3.*")
    )
    assert not matches(["13.attn", "attn_out", "layers.30.*"], 3, "attn")


@pytest.mark.parametrize(
    ("own", "ours"),
    [("h.12", (12, "out")), ("h.1.ln", (1, "attn_norm")), ("head", (None, "logits")), ("h.0", (5, "q"))]
    + [("h.1.mlp", None), ("h.", None), ("xh.1", None)],
)
def test_a_table_renames_whole_names_only(own, ours):
    table = {"h.{layer}": "out", "h.{layer}.ln": "attn_norm", "head": "logits", "h.0": "layers.5.q"}
    assert rename(table, own) == ours
