"""The line of source at which a fault enters. The real bugs are in the benchmark."""

import linecache
from pathlib import Path

import pytest

from benchmarks.accuracy.context import Context
from bisect_cli.explain import line
from bisect_hooks.core.operators import Frame
from bisect_hooks.engines.torch import operators

IDS = (5, 17, 33, 9, 64, 21, 80, 41, 7, 99)
TORCH = {"engine": "torch", "dtype": "float32", "attention": "eager"}
SCALE = "model.model.layers[1].self_attn.scaling *= 1.5"
REWRITTEN = """
import torch
mlp = model.model.layers[1].mlp
def forward(x):
    gate = mlp.gate_proj(x)
    gated = torch.nn.functional.silu(gate)
    up = mlp.up_proj(x).flip(-1)
    return mlp.down_proj(gated * up)
mlp.forward = forward
"""
LATE_POSITIONS = """
rotary = model.model.rotary_emb
forward = rotary.forward
def stretched(x, position_ids):
    twice = position_ids * 2
    return forward(x, twice)
rotary.forward = stretched
"""
OPEN_MASK = """
def opened(module, args, kwargs):
    mask = kwargs["attention_mask"].clone()
    mask[..., 0, -1] = 0
    return args, {**kwargs, "attention_mask": mask}
model.model.layers[1].register_forward_pre_hook(opened, with_kwargs=True)
"""


def found(lab, body, a=None, b=None, both=TORCH, **options):
    b = {"patch": lab.patch(body), **(b or {})}
    return lab.run(a, b, both, (IDS,), **{"confirming": True, "steps": 2, **options}).first


@pytest.mark.parametrize(
    ("a", "b"),
    [({}, {}), ({"attention": "sdpa"}, {}), ({}, {"dtype": "bfloat16"})],
    ids=["alike", "beside a fused kernel", "in bfloat16"],
)
def test_a_wrong_attribute_enters_at_the_line_that_uses_it(lab, a, b):
    first = found(lab, SCALE, a, b)
    assert Path(first.line.file).name == "modeling_llama.py" and "* scaling" in first.line.code
    assert linecache.getline(first.line.file, first.line.number).strip() == first.line.code
    assert first.line.releases == {}


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (REWRITTEN, "up = mlp.up_proj(x).flip(-1)"),
        (LATE_POSITIONS, "twice = position_ids * 2"),
        (OPEN_MASK, "mask[..., 0, -1] = 0"),
    ],
    ids=["a wrong order", "RoPE's table", "a mask changed in place"],
)
def test_a_line_of_a_patch_is_the_line(lab, body, code):
    first = found(lab, body)
    assert first.line.code == code and Path(first.line.file).parent == lab.folder


def test_the_line_is_as_own_where_a_is_wrong(lab):
    first = lab.run({"patch": lab.patch(REWRITTEN)}, {}, TORCH, (IDS,), confirming=True, steps=2).first
    assert first.side == "a" and "flip" in first.line.code


def test_the_reference_is_the_witness_where_the_other_side_is_no_torch(lab):
    first = found(lab, SCALE, {"engine": "jax"}, TORCH, both={})
    assert "* scaling" in first.line.code


def test_a_hybrid_has_a_line_too(lab):
    body = """
    import torch
    norm = model.model.layers[0].linear_attn.norm
    forward = norm.forward
    def ungated(x, gate):
        gate = gate.clamp(min=0)
        return forward(x, gate)
    norm.forward = ungated
    """
    first = found(lab, body, both={**TORCH, "model": Context(lab.folder).architecture("qwen3_5_text")})
    assert (first.layer, first.line.code) == (0, "gate = gate.clamp(min=0)")


def test_a_wrong_weight_has_no_line(lab):
    first = found(lab, "model.model.layers[1].mlp.up_proj.weight.mul_(2)")
    assert (first.stage, first.line) == ("weights", None)


def test_a_trial_of_a_search_does_without_the_line(lab):
    assert found(lab, SCALE, confirming=False).line is None


def test_a_log_that_fails_costs_only_the_line(lab, monkeypatch):
    monkeypatch.setattr(operators, "MOST_RESULTS", 5)
    first = found(lab, SCALE)
    assert (first.layer, first.tensor, first.line) == (1, "attn", None)


@pytest.mark.parametrize(("new", "number"), [("y = x.repeat(2, 1)", 18), ("raise SystemExit", None)])
def test_a_line_is_found_again_in_another_release_unless_it_was_rewritten(tmp_path, new, number):
    body = [f"step{number} = {number}" for number in range(20)]
    texts = {"old": [*body[:10], "y = x.repeat(2)", *body[10:]]}
    texts["new"] = ["import os"] * 7 + [*body[:10], new, *body[10:]]
    for name, lines in texts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.py").write_text("\n".join(lines))
    frame = Frame(str(tmp_path / "old" / "model.py"), 11, "y = x.repeat(2)")
    same = line.counterpart(frame, str(tmp_path / "old"), str(tmp_path / "new"))
    assert same == (number and Frame(str(tmp_path / "new" / "model.py"), number, new))
