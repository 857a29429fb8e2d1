"""Real bugs of three published transformers releases, each installed through `requires`."""

from importlib.metadata import version

import pytest

from benchmarks.accuracy.local import LocalPool
from benchmarks.accuracy.run import run_trial
from benchmarks.accuracy.suites import real_bugs
from tests.checkpoints import make_checkpoint

pytestmark = pytest.mark.environment
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
BUGS = {
    "4.38.2 leaves the window out of sdpa": (
        ("mistral", {}, "sdpa", 20),
        {"stage": "prefill", "tensor": ["attn"], "position": 8, "causes": ["mask"]},
    ),
    "4.44.2 decodes past the window in Mixtral": (
        ("mixtral", {}, "sdpa", 5),
        {"stage": "decode", "tensor": ["attn"], "position": 8, "causes": ["mask"]},
    ),
    "4.51.3 overrides the YaRN factor": (
        (
            "qwen2",
            {"rope_scaling": YARN, "max_position_embeddings": 256, "use_sliding_window": False},
            "eager",
            12,
        ),
        {"stage": "prefill", "tensor": ["q_rope", "k_rope"], "position": 0, "causes": ["rope", "scale"]},
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_real_bug_is_placed(tmp_path, bug):
    (family, config, attention, length), truth = BUGS[bug]
    side = {"dtype": "float32", "attention": attention}
    known = {
        "a": side | {"transformers": version("transformers")},
        "b": side | {"transformers": bug.split()[0]},
        "token_ids": list(range(10, 10 + length)),
        "steps": 6,
        "truth": truth | {"verdict": "diverge", "layer": 0},
    }
    trial = real_bugs.trial(make_checkpoint(tmp_path / family, family, **config), known)
    with LocalPool() as pool:
        result = run_trial("real_bugs", trial, pool)
    assert result.right and result.cause != "wrong", result.said
