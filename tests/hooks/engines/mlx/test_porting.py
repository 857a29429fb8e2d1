"""The loop of someone who ports a model: run, mend the code, run again."""

import pytest

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare
from tests.checkpoints import make_checkpoint
from tests.environments import environment, interpreter

pytestmark = pytest.mark.environment

PORT = """
import mlx.nn as nn
from mlx_lm.models import llama

ModelArgs = llama.ModelArgs
OWN = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class MLP(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(hidden, width, bias=False) for _ in range(2))
        self.w2 = nn.Linear(width, hidden, bias=False)

    def __call__(self, x):
        up = self.w3(x)
        return self.w2(nn.gelu(self.w1(x)) * up)


class Model(llama.Model):
    def __init__(self, args):
        super().__init__(args)
        for layer in self.layers:
            layer.mlp = MLP(args.hidden_size, args.intermediate_size)

    def sanitize(self, weights):
        return {".".join(OWN.get(part, part) for part in key.split(".")): w for key, w in weights.items()}
"""


def test_modules_with_other_names_are_found_by_their_weights_and_an_edit_is_picked_up(tmp_path, monkeypatch):
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "cache"))
    original = make_checkpoint(tmp_path / "original", num_hidden_layers=2)
    code = tmp_path / "port.py"  # outside the checkpoint, as an editable install is
    code.write_text(PORT)
    ported = make_checkpoint(tmp_path / "ported", num_hidden_layers=2, model_file=str(code))
    a = Side("a", {"engine": "jax", "model": str(original)})
    b = {"engine": "mlx", "model": str(ported), "python": str(interpreter(environment("mlx")))}

    def run():
        side = Side("b", {**b, "dtype": "float32", "trust_remote_code": True})
        return compare(Case(a, side, (Prompt(token_ids=(5, 17, 33)),), Options(steps=2)))

    report = run()
    assert (report.first.layer, report.first.tensor) == (0, "act") and not report.coverage.unpaired

    code.write_text(PORT.replace("gelu", "silu"))
    assert run().verdict == "agree"
