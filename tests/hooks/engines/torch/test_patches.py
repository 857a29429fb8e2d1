import pytest
from transformers.models.llama import modeling_llama

from bisect_hooks.core.types import Request
from tests.hooks.engines.torch.recompute import errors

PATCHES = """
import functools
import torch
from transformers.models.llama import modeling_llama

def scale(model):
    model.model.layers[2].self_attn.scaling *= 1.05

def hook(model):
    model.model.layers[1].self_attn.register_forward_hook(lambda module, args, out: (out[0] * 1.01, out[1]))

def forward(model):
    norm = model.model.layers[3].post_attention_layernorm
    original = norm.forward
    norm.forward = functools.wraps(original)(lambda x: original(x) * 1.01)

def wrapper(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())

def function(model):
    original = modeling_llama.apply_rotary_pos_emb
    modeling_llama.apply_rotary_pos_emb = lambda q, k, cos, sin: (original(q, k, cos, sin)[0], k)

def weight(model):
    model.model.layers[1].input_layernorm.weight.fill_(2)
"""


@pytest.fixture
def patched(tmp_path, tiny, load_torch, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)
    (tmp_path / "change.py").write_text(PATCHES)
    return lambda name: load_torch(tiny("llama"), patch=f"{tmp_path / 'change.py'}:{name}")


@pytest.mark.parametrize(
    ("patch", "wrong", "file"),
    [
        ("scale", {"layers.2.attn"}, "modeling_llama.py"),
        ("hook", {"layers.1.attn_out"}, "change.py"),
        ("forward", {"layers.3.mlp_norm"}, "change.py"),
        ("wrapper", {"layers.0.up"}, "modeling_llama.py"),
        ("function", {f"layers.{n}.k_rope" for n in range(4)}, "change.py"),
    ],
)
def test_a_patch_shows_at_the_tensor_that_it_changes_and_no_other(patch, wrong, file, patched, run):
    engine = patched(patch)
    found = errors(engine, run(engine, Request(0, ((5, 6, 7, 8, 9),), 2)))
    assert {name for (_, name), error in found.items() if error > 5e-5} == wrong
    assert f"{file}:" in engine.describe().origins[min(wrong)].source


def test_weights_are_read_after_the_patch(patched):
    assert set(patched("weight").weights(1)["attn_norm"].values) == {2}
