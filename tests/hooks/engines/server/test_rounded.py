import torch

from bisect_hooks.core.replies import Rounding
from bisect_hooks.engines.server.rounded import round_model


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)

    def get_output_embeddings(self):
        return self.head


def test_a_patch_that_returns_a_part_of_the_model_leaves_the_whole_to_be_rounded(tmp_path):
    (tmp_path / "patch.py").write_text("def patch(model):\n    return model.body.eval()\n")
    model, rounding = Tiny(), Rounding("bfloat16", "bfloat16", "bfloat16")
    with torch.no_grad():
        assert round_model(model, rounding, f"{tmp_path / 'patch.py'}:patch") is model
    assert torch.equal(model.head.weight, model.head.weight.bfloat16().float())
