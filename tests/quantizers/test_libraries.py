"""The quantisers that have an environment of their own."""

import pytest

from bisect_cli.case.types import Case, Options, Side
from bisect_cli.compare import compare
from tests import ggufs
from tests import quantized_checkpoints as checkpoints
from tests.batched_engines import prompt

pytestmark = pytest.mark.environment


@pytest.mark.parametrize("format", ["torchao W8A8", "GPTQ", "AWQ", "llm-compressor SmoothQuant"])
def test_a_healthy_checkpoint_agrees(tmp_path, format):
    source = ggufs.with_tokenizer(tmp_path / "a", **checkpoints.WIDE)
    b = checkpoints.side(checkpoints.quantize_anywhere(source, tmp_path / "b", format), format)
    sides = Side("a", {"engine": "jax", "model": str(source)}), Side("b", b)
    report = compare(Case(*sides, (prompt(8),), Options(steps=2, cache=False)))
    assert report.verdict == "agree", report.summary
    assert report.impact.costs[0].kl > 0
