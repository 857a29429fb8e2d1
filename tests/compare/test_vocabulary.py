"""A converter may drop the rows that pad a vocabulary, as MaxText's does for Gemma 3 4B."""

import json

import pytest

from bisect_cli.judge.vocabulary import shared_rows
from bisect_hooks.core.tensorfile import TensorFile, write_tensors
from tests.checkpoints import make_checkpoint

PROMPT = (5, 17, 33, 9)


def rewritten(folder, vocab, spoil=False):
    """One model, whose last 8 of 136 tokens are padding that is never chosen."""
    file = make_checkpoint(folder, vocab_size=136) / "model.safetensors"
    stored = TensorFile(file)
    arrays = {key: stored[key].copy() for key in stored.shapes}
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        arrays[key][128:] = 0
        arrays[key] = arrays[key][:vocab]
    if spoil:
        arrays["lm_head.weight"][40] = arrays["lm_head.weight"][41]
    folder = folder / "converted"
    folder.mkdir()
    write_tensors(folder / "model.safetensors", arrays, {"format": "pt"})
    config = json.loads(file.with_name("config.json").read_text()) | {"vocab_size": vocab}
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder)}


@pytest.mark.parametrize("sizes", [(136, 128), (128, 136)])
def test_sides_that_differ_only_in_padding_agree_and_the_report_says_so(lab, tmp_path, sizes):
    a, b = (rewritten(tmp_path / str(size), size) for size in sizes)
    report = lab.run(a, b, prompts=[PROMPT])
    assert report.verdict == "agree", report.summary
    assert report.impact.kl < 1e-9
    assert "128 tokens" in next(note.message for note in report.not_checked if note.kind == "vocabulary")


def test_a_wrong_row_is_still_found_in_a_trimmed_table(lab, tmp_path):
    report = lab.run(rewritten(tmp_path / "a", 136), rewritten(tmp_path / "b", 128, True), prompts=[PROMPT])
    assert lab.place(report) == ("weights", None, "logits", None)


def test_only_a_small_gap_is_taken_for_padding():
    assert shared_rows([262208, 262144]) == 262144
    assert [shared_rows(sizes) for sizes in ([32000, 128256], [128, 256], [128, 128], [])] == [None] * 4
