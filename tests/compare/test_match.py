"""Ports with names of their own, paired with the referee's modules by their weights."""

from pathlib import Path

import pytest

from benchmarks.accuracy.architectures import make_architecture

EXAMPLES = Path(__file__).parents[2] / "examples"
MISTAKE, MENDED = "beta = F.silu(", "beta = torch.sigmoid("
HYBRID = (EXAMPLES / "hybrid_port.py").read_text()
LLAMA = """
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
import json


def dense(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def norm(weight, config):
    made = nn.RMSNorm(len(weight), config["rms_norm_eps"])
    made.weight.data = weight
    return made


class Block(nn.Module):
    def __init__(self, config, take):
        super().__init__()
        self.width, self.theta = config["hidden_size"] // config["num_attention_heads"], config["rope_theta"]
        self.a, self.b, self.c, self.d = (dense(take(f"self_attn.{n}_proj")) for n in "qkvo")
        self.e, self.f, self.g = (dense(take(f"mlp.{n}_proj")) for n in ("gate", "up", "down"))
        self.m, self.n = (norm(take(f"{n}_layernorm"), config) for n in ("input", "post_attention"))

    def rotate(self, x):
        angles = torch.arange(x.shape[2])[:, None] * self.theta ** -(torch.arange(0, self.width, 2) / self.width)
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def forward(self, x):
        h = self.m(x)
        q, k, v = (f(h).unflatten(-1, (-1, self.width)).transpose(1, 2) for f in (self.a, self.b, self.c))
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True)
        x += self.d(mixed.transpose(1, 2).flatten(2))
        h = self.n(x)
        return x + self.g(F.silu(self.e(h)) * self.f(h))


def load(settings):
    config = json.load(open(settings["model"] + "/config.json"))
    weights = load_file(settings["model"] + "/model.safetensors")
    port = nn.Sequential()
    port.add_module("table", nn.Embedding.from_pretrained(weights["model.embed_tokens.weight"]))
    layers = range(config["num_hidden_layers"])
    blocks = [Block(config, lambda name: weights[f"model.layers.{n}.{name}.weight"]) for n in layers]
    port.add_module("stack", nn.Sequential(*blocks))
    port.add_module("last", norm(weights["model.norm.weight"], config))
    port.add_module("head", dense(weights.get("lm_head.weight", weights["model.embed_tokens.weight"])))
    return port.to(getattr(torch, settings["dtype"]))
"""


@pytest.fixture
def port(lab, tmp_path):
    def run(code, model, change=("", ""), dtype="float32", **settings):
        assert change[0] in code
        path = tmp_path / f"port{len(list(tmp_path.iterdir()))}.py"
        path.write_text(code.replace(*change))
        b = {"engine": "python", "entry": f"{path}:load", "dtype": dtype, **settings}
        a = {"engine": "jax" if code is LLAMA else "torch", "dtype": "float32"}
        return lab.run(a, b, {"model": str(model)}, steps=2)

    return run


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Unlike the example's checkpoint, it has norms that differ from one another."""
    folder = tmp_path_factory.mktemp("hybrid")
    return make_architecture(folder, "qwen3_5_text", linear_num_key_heads=4, linear_num_value_heads=4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_llama_with_other_names_agrees_at_every_weighted_operation(lab, port, dtype):
    report = port(LLAMA, lab.model(), dtype=dtype)
    assert report.verdict == "agree"
    assert {"attn_norm", "q", "k", "v", "attn", "gate", "up", "act", "final_norm"} <= set(
        report.coverage.tensors
    )


@pytest.mark.parametrize(
    ("change", "tensor"),
    [
        (("F.silu", "F.gelu"), "act"),
        (('config["rms_norm_eps"]', "0.1"), "attn_norm"),
        (("is_causal=True", "is_causal=False"), "attn"),
        (
            (
                "return linear",
                "linear.weight.data = weight.T if len(weight) == len(weight.T) else weight\n    return linear",
            ),
            "q",
        ),
    ],
)
def test_a_mistake_in_it_is_placed_with_no_table(lab, port, change, tensor):
    first = port(LLAMA, lab.model(), change).first
    assert (first.layer, first.tensor, first.side) == (0, tensor, "b")
    assert first.names.b.removeprefix("model.").startswith("stack.0.")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hybrids_conventions_are_listed_and_are_no_finding(port, hybrid, dtype):
    report = port(HYBRID, hybrid, (MISTAKE, MENDED), dtype)
    assert (report.verdict, report.findings) == ("agree", [])
    assert {"attn_norm", "linear_attn.in_proj_qkv.weight"} <= set(report.coverage.conventions)


def test_the_mistake_in_the_hybrid_is_its_only_finding(port, hybrid):
    [found] = port(HYBRID, hybrid).findings
    assert (found.module, found.side, found.stage) == ("model.layers.0.linear_attn", "b", "prefill")


def test_a_norm_that_lacks_its_added_one_is_no_convention(port, hybrid):
    code = HYBRID.replace(MISTAKE, MENDED)
    first = port(code, hybrid, ('Norm(1 + take(f"{n}_norm', 'Norm(take(f"{n}_norm')).first
    assert first.module == "model.layers.1.self_attn.q_norm"


def test_an_entry_of_names_that_matches_nothing_gets_a_warning(lab, port):
    report = port(LLAMA, lab.model(), names={"stack.{layer}.e": "gate", "stak.{layer}.f": "up"})
    [warning] = [note.message for note in report.warnings if note.kind == "names"]
    assert warning.endswith("match nothing: stak.{layer}.f. Did you mean stack.{layer}.f?")


def test_so_does_one_on_the_torch_engine(lab):
    names = {"model.layers.{layer}.mlp.up_proj": "up", "model.layers.{layer}.mlp.w1": "gate"}
    report = lab.run(b={"engine": "torch", "names": names})
    [warning] = [note.message for note in report.warnings if note.kind == "names"]
    assert "mlp.w1" in warning and "up_proj," not in warning


def test_taps_with_names_of_their_own_get_a_table_to_start_from(lab, tmp_path):
    code = (EXAMPLES / "numpy_llama.py").read_text()
    (tmp_path / "mine.py").write_text(
        code.replace("up = (tap(name,", 'up = (tap(name.replace("gate", "w1"),')
    )
    b = {"engine": "python", "entry": f"{tmp_path / 'mine.py'}:load"}
    report = lab.run(b=b, both={"model": str(EXAMPLES / "tiny-model")})
    assert report.coverage.names == {"b": {"w1": "gate"}}
