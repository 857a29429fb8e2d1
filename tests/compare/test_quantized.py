"""A checkpoint against its quantised self, through the real libraries."""

import json
import random
import shutil
from pathlib import Path

import pytest

from bisect_cli.case.architecture import decoder_lacks
from bisect_cli.errors import NoVerdict
from tests import quantized_checkpoints as checkpoints
from tests.quantized_mistakes import MISTAKES, plant, rewrite

V_PROJ = "model.layers.1.self_attn.v_proj"


@pytest.fixture(scope="module")
def shop(lab, tmp_path_factory):
    return Shop(lab, tmp_path_factory.mktemp("quantized"))


class Shop:
    def __init__(self, lab, folder):
        self._lab, self._folder = lab, folder

    def source(self, family="llama"):
        if family == "granite":  # Llama's weights under a type that the built-in decoder lacks
            return self._lab.model("llama", **checkpoints.WIDE, model_type="granite")
        return self._lab.model(family, **({} if family == "gpt2" else checkpoints.WIDE))

    def quantized(self, format, family="llama"):
        return str(checkpoints.quantize(self.source(family), self._folder / f"{family}, {format}", format))

    def run(self, model, family="llama", confirming=False, **settings):
        a = {"model": self.source(family), "dtype": "float32"}
        b = {"model": str(model), **settings}
        return self._lab.run(a, b, {"engine": "torch"}, confirming=confirming, steps=2)


def notes(report, kind):
    return " ".join(note.message for note in report.not_checked if note.kind == kind)


def wrong_weights(report):
    return [(found.layer, found.tensor) for found in report.findings if found.stage == "weights"]


@pytest.mark.parametrize(
    ("format", "family", "stored"),
    [
        ("NF4 twice", "llama", "nf4/64"),
        ("FP4", "gpt2", "fp4/64"),
        ("LLM.int8", "phi3", "int8/row"),
        ("W8A8", "llama", "int8/row"),
        ("FP8", "llama", "fp8/tensor"),
        ("NVFP4", "llama", "fp4/16"),
        ("block FP8", "mixtral", "fp8/32x32"),
        ("NF4", "granite", "nf4/64"),
        ("LLM.int8", "granite", "int8/row"),
        ("FP8", "granite", "fp8/tensor"),
    ],
)
def test_a_healthy_checkpoint_agrees_and_tells_what_it_costs(shop, format, family, stored):
    report = shop.run(shop.quantized(format, family), family)
    assert report.verdict == "agree", report.summary
    assert {cost.format for cost in report.impact.costs} == {stored}
    assert not notes(report, "weights")


def test_a_quantised_checkpoint_needs_no_engine_named(shop):
    assert decoder_lacks(shop.quantized("NF4")) and not decoder_lacks(shop.source())


@pytest.mark.parametrize(
    ("mistake", "format"),
    [
        ("one scale doubled", "NF4"),
        ("one scale doubled", "W8A8"),
        ("every scale halved", "block FP8"),
        ("zero points one off", "W4A16_ASYM"),
        ("signed for unsigned", "W8A8"),
        ("nibbles swapped", "NF4"),
        ("bytes reversed", "W4A16_ASYM"),
        ("another group size", "NF4"),
        ("skipped", "W8A8"),
        ("swapped with another layer's", "NF4"),
    ],
)
def test_a_mistake_is_named_at_its_weight(shop, tmp_path, mistake, format):
    model = plant(shop.quantized(format), tmp_path / "b", mistake, 0, "mlp.up_proj", random.Random(0))
    report = shop.run(model)
    assert [(found.stage, found.layer, found.tensor) for found in report.findings] == [("weights", 0, "up")]
    assert report.first.module == "model.layers.0.mlp.up_proj"
    assert MISTAKES[mistake].words[0] in report.causes[0].evidence


def test_a_scale_that_the_file_lacks_is_a_weight_that_was_not_found(shop, tmp_path):
    model = rewrite(
        shop.quantized("W8A8"), tmp_path / "b", lambda tensors: tensors.pop(f"{V_PROJ}.weight_scale")
    )
    report = shop.run(model)
    assert wrong_weights(report) == [(1, "v")] and "did not find" in report.causes[0].evidence


def test_a_mistake_is_found_though_the_reference_computes_with_it(shop, tmp_path):
    healthy = shop.quantized("NF4", "granite")
    model = plant(healthy, tmp_path / "b", "nibbles swapped", 0, "self_attn.k_proj", random.Random(0))
    report = shop.run(model, "granite")
    assert report.coverage.referee == "transformers in float32"
    assert wrong_weights(report) == [(0, "k")] and len(report.findings) == 1


@pytest.mark.parametrize(("format", "family"), [("NF4", "llama"), ("W8A8", "llama"), ("NF4", "granite")])
def test_a_kernel_is_held_to_its_own_weights_more_tightly_than_to_the_original(shop, lab, format, family):
    patch = lab.patch(f"model.get_submodule({V_PROJ!r}).register_forward_hook(lambda m, x, y: 1.12 * y)")
    report = shop.run(shop.quantized(format, family), family, patch=patch)
    assert lab.place(report) == ("prefill", 1, "v", 0)


@pytest.mark.parametrize("family", ["qwen2", "gemma", "granite"])
def test_scales_that_are_folded_into_their_neighbours_are_no_fault(shop, family):
    report = shop.run(shop.quantized("W4A16 folded", family), family)
    assert report.verdict == "agree", report.summary
    assert "attn_norm" in notes(report, "folded") and "mlp_out" in notes(report, "folded")


@pytest.mark.parametrize("b", ["the original", "itself in float32"])
def test_a_quantised_checkpoint_may_be_the_trusted_side(shop, lab, b):
    model = shop.quantized("W4A16 folded", "qwen2")
    other = {"model": shop.source("qwen2") if b == "the original" else model, "dtype": "float32"}
    report = lab.run({"model": model}, other, {"engine": "torch"}, steps=2)
    assert report.verdict == "agree" and not report.warnings, report.summary


def test_a_fold_that_passes_over_the_router_is_blamed_on_the_router(shop, tmp_path):
    router = "model.layers.1.block_sparse_moe.gate.weight"
    folded = checkpoints.fold(shop.source("mixtral"), tmp_path / "folded", but=router)
    report = shop.run(checkpoints.quantize(folded, tmp_path / "b", "W4A16"), "mixtral")
    assert wrong_weights(report) == [(1, "router")]


@pytest.mark.parametrize(("silent", "wrong"), [(True, []), (False, [(1, "v")])])
def test_a_weight_may_move_far_only_where_its_inputs_do_not_reach(lab, tmp_path, silent, wrong):
    def silence(tensors):
        tensors["model.layers.1.input_layernorm.weight"][::4] *= 0 if silent else 1

    def move(tensors):
        tensors[f"{V_PROJ}.weight"][:, ::4] = tensors[f"{V_PROJ}.weight"][:, ::4].flip(0)

    source = rewrite(lab.model("llama", **checkpoints.WIDE), tmp_path / "a", silence)
    model = checkpoints.quantize(rewrite(source, tmp_path / "moved", move), tmp_path / "b", "W4A16")
    report = lab.run(
        {"model": source, "dtype": "float32"}, {"model": str(model)}, {"engine": "torch"}, steps=2
    )
    assert wrong_weights(report) == wrong
    assert bool(notes(report, "calibrated")) == silent


def test_a_wrong_norm_is_not_taken_for_a_fold(shop, tmp_path):
    def reverse(tensors):
        tensors["model.layers.1.input_layernorm.weight"] = tensors[
            "model.layers.1.input_layernorm.weight"
        ].flip(0)

    report = shop.run(rewrite(shop.quantized("W8A8"), tmp_path / "b", reverse))
    assert wrong_weights(report) == [(1, "attn_norm")]


def test_the_weight_that_the_logits_depend_on_most_costs_most_kl(lab, tmp_path):
    def louder(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 16
        tensors["model.layers.0.mlp.down_proj.weight"] /= 16

    source = rewrite(lab.model("llama", **checkpoints.WIDE), tmp_path / "a", louder)
    b = {"model": str(checkpoints.quantize(source, tmp_path / "b", "NF4"))}
    impact = lab.run(
        {"model": source, "dtype": "float32"}, b, {"engine": "torch"}, confirming=True, steps=8
    ).impact
    listed = [(cost.layer, cost.tensor) for cost in impact.costs]
    assert {(1, "gate"), (1, "up"), (1, "mlp_out")} <= set(listed) and (0, "mlp_out") not in listed
    assert impact.kl / 3 < sum(cost.kl for cost in impact.costs) < 3 * impact.kl


def test_a_module_of_an_unknown_library_is_read_through_its_kernel(shop, lab):
    patch = lab.patch(f"""
        import torch

        class Packed(torch.nn.Module):
            def __init__(self, linear):
                super().__init__()
                self.in_features = linear.in_features
                self.register_buffer("scales", linear.weight.abs().amax(1, keepdim=True) / 127)
                self.register_buffer("codes", (linear.weight / self.scales).round().clamp(-127, 127).char())

            def forward(self, x):
                return x @ (self.codes * self.scales).T

        attention = model.get_submodule({V_PROJ.removesuffix(".v_proj")!r})
        attention.k_proj, attention.v_proj = Packed(attention.k_proj), Packed(attention.k_proj)
    """)
    report = shop.run(shop.source(), patch=patch)
    assert wrong_weights(report) == [(1, "v")] and "that of k" in report.causes[0].evidence
    assert "through their kernels" in notes(report, "weights")


class TestACheckpointThatCannotBeUsed:
    @staticmethod
    def refusal(shop, model):
        with pytest.raises(NoVerdict) as caught:
            shop.run(model)
        assert caught.value.refused
        return str(caught.value)

    def test_a_file_that_is_cut_short_is_named(self, shop, tmp_path):
        file = shutil.copytree(shop.quantized("FP8"), tmp_path / "b") / "model.safetensors"
        file.write_bytes(file.read_bytes()[:-100])
        assert f"{file} is cut short" in self.refusal(shop, file.parent)

    @pytest.mark.parametrize(
        ("format", "part"), [("NF4", "weight.absmax"), ("W4A16_ASYM", "weight_scale"), ("LLM.int8", "SCB")]
    )
    def test_scales_that_do_not_fit_their_weight_name_the_file(self, shop, tmp_path, format, part):
        def spoil(tensors):
            scales = tensors.pop(f"{V_PROJ}.{part}")
            tensors[f"{V_PROJ}.{part}"] = scales[: len(scales) // 2 + 1].clone()

        model = rewrite(shop.quantized(format), tmp_path / "b", spoil)
        message = self.refusal(shop, model)
        assert str(Path(model) / "model.safetensors") in message and "\n" not in message

    def test_a_missing_library_gives_the_command_that_installs_it(self, shop, tmp_path):
        folder = shutil.copytree(shop.source(), tmp_path / "b")
        config = json.loads((folder / "config.json").read_bytes())
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
        (folder / "config.json").write_text(json.dumps(config))
        assert self.refusal(shop, folder).endswith("pip install gptqmodel optimum")
