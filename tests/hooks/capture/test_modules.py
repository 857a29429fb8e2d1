import flax.linen as nn
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from numpy.testing import assert_allclose

from bisect_hooks import Refusal

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(1, 3, 4)


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.relu = torch.nn.Linear(4, 4), torch.nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.relu(self.attn(x)) - 0.1), None


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([TorchBlock(), TorchBlock()])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)[0])[0]


def test_a_torch_module_is_hooked_whole_and_then_left_as_it_was(caught):
    torch.manual_seed(0)
    model, x = TorchModel(), torch.from_numpy(X)
    names = {"blocks.{layer}": "out", "blocks.{layer}.attn.input": "attn_norm"}
    found = caught(lambda: model(x), module=model, names=names)
    assert_allclose(found[1, "out"], model(x).detach())
    assert_allclose(found[0, "attn_norm"], X)
    assert_allclose(found[0, "blocks.N.attn"], model.blocks[0].attn(x).detach())  # before the in-place ReLU
    description = caught.trace.manifest.description
    assert description.origins["layers.1.out"].name == "blocks.1"
    assert "test_modules.py:" in description.origins["layers.1.out"].source
    assert "blocks.N.relu was left out" in description.notes[0].message
    assert not any(module._forward_hooks for module in model.modules())


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return x + self.up(x)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([NnxBlock(rngs), NnxBlock(rngs)])

    def __call__(self, x):
        return nnx.remat(lambda block, x: block(x))(self.blocks[1], self.blocks[0](x))


@pytest.mark.parametrize("way", ["eager", "nnx.jit", "split"])
def test_an_nnx_module_is_hooked_whole_though_transforms_rebuild_it(caught, way):
    model, call = NnxModel(nnx.Rngs(0)), NnxBlock.__call__
    graph, state = nnx.split(model)
    lifted, merged = nnx.jit(lambda model: model(X)), jax.jit(lambda state: nnx.merge(graph, state)(X))
    run = {"eager": lambda: model(X), "nnx.jit": lambda: lifted(model), "split": lambda: merged(state)}[way]
    expected = run()
    found = caught(run, module=model, names={"blocks.{layer}": "out"})
    assert_allclose(found[1, "out"], expected, atol=1e-6)
    assert_allclose(found[1, "blocks.N.up"], model.blocks[1].up(model.blocks[0](X)), atol=1e-6)
    assert NnxBlock.__call__ is call and nnx.graphdef(model) == graph


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(4)(x)


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = Block()(x)
        return nn.Dense(5)(x)


def test_a_linen_module_is_hooked_whole_and_its_head_is_not_taken_for_layer_0(caught):
    model = LinenModel()
    variables, run = model.init(jax.random.key(0), X), jax.jit(model.apply)
    expected = run(variables, X)
    found = caught(lambda: run(variables, X), module=model, names={"Block_{layer}": "out"})
    assert_allclose(found[None, "Dense_0"], expected, atol=1e-6)
    assert_allclose(found[0, "out"], X + found[0, "Block_N.Dense_0"], atol=1e-6)


def test_what_is_no_module_is_refused(caught):
    with pytest.raises(Refusal, match="no torch, NNX or Linen module"):
        caught(lambda: None, module=print)
