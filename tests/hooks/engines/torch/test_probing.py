"""A quantised module that we do not know is asked for its weight by multiplying the identity."""

import torch

from bisect_hooks.engines.torch.quantized.modules import recognise


class Coded(torch.nn.Module):
    in_features = 8

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.arange(-16, 16, dtype=torch.int8).reshape(4, 8))
        self.register_buffer("bias", torch.full((4,), 3.0, dtype=torch.bfloat16))

    def forward(self, x):
        return x @ (self.codes.to(x.dtype) / 1024).T + self.bias


def test_a_large_bias_does_not_round_a_probed_weight():
    module = Coded()
    weight = recognise(module, torch.bfloat16, None).dequantize()
    assert torch.equal(weight.float(), module.codes / 1024)
    assert module.bias.tolist() == [3.0] * 4
