"""vLLM with an adapter, and with speculation. Each class starts it once for each release."""

import pytest

from benchmarks.accuracy.adapters import make_adapter, make_merge, scaled
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from tests.batched_engines import LLAMA, agrees, prompt
from tests.checkpoints import make_checkpoint
from tests.hooks.engines.vllm.test_engine import FIRST_RUNNER, HERE, NEWEST, on_vllm

pytestmark = pytest.mark.environment


def against(pool, a, b, *prompts, steps=4):
    return compare_in(pool, Case(Side("a", a), Side("b", b), prompts or (prompt(9),), Options(steps=steps)))


@pytest.mark.parametrize("release", [FIRST_RUNNER, NEWEST], scope="class")
class TestAdapter:
    def test_it_agrees_with_peft_and_with_the_merge_and_not_with_a_wrong_one(self, pool, release, tmp_path):
        base = str(make_checkpoint(tmp_path / "base", **LLAMA))
        adapter = make_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "v_proj", "down_proj"])
        served = on_vllm(release, adapter, enforce_eager=True, dtype="bfloat16")
        agrees(against(pool, {"engine": "torch", "model": adapter, "dtype": "float32"}, served))
        agrees(
            against(pool, {"engine": "jax", "model": make_merge(base, adapter, tmp_path / "sound")}, served)
        )
        wrong = make_merge(
            base, adapter, tmp_path / "wrong", mistake=scaled(2, "model.layers.1.self_attn.v_proj")
        )
        first = against(pool, served, {"engine": "jax", "model": wrong}).first
        assert (first.stage, first.layer, first.tensor, first.side) == ("weights", 1, "v", "b")
        assert "applied twice" in first.causes[0].evidence


@pytest.mark.parametrize("release", [FIRST_RUNNER, NEWEST], scope="class")
class TestSpeculation:
    def test_it_agrees_and_a_rejected_token_that_stays_is_found(self, pool, release, tmp_path):
        model = str(make_checkpoint(tmp_path / "model", **LLAMA))
        drafts = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
        if release == NEWEST:  # whose runner has no lookup on a CPU
            drafts = {
                "method": "draft_model",
                "model": str(make_checkpoint(tmp_path / "draft", **LLAMA | {"num_hidden_layers": 1})),
            }
        own = {"env.PYTHONPATH": HERE, "worker_cls": "unrolled_worker.UnrolledWorker", "max_model_len": 256}
        a = {"engine": "jax", "model": model}
        b = on_vllm(
            release,
            model,
            enforce_eager=True,
            speculative_config=drafts | {"num_speculative_tokens": 3},
            **own,
        )
        every_token = [Prompt(token_ids=(first, *range(3, 128)), batch="one") for first in (3, 4)]
        report = against(pool, a, b, *every_token, steps=24)
        agrees(report)
        assert not [note for note in report.not_checked if note.kind == "speculation"]
        first = against(pool, a, b, Prompt(token_ids=(104, *range(127, 2, -1))), steps=12).first
        assert (first.stage, first.layer, first.tensor) == ("decode", 1, "k_cache")
