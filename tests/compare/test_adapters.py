import json
import shutil
from pathlib import Path

import pytest

from benchmarks.accuracy.adapters import make_adapter, make_merge, scaled
from benchmarks.accuracy.context import Context
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.errors import NoVerdict
from bisect_hooks.core.errors import Refusal
from tests.quantized_checkpoints import WIDE, quantize

TORCH = {"engine": "torch"}
FLOAT32 = {"dtype": "float32"}
UP = "model.layers.2.mlp.up_proj"


@pytest.fixture(scope="module")
def adapter(lab):
    return make_adapter(lab.model(), lab.folder / "adapter")


@pytest.fixture(scope="module")
def merge(lab, adapter):
    return make_merge(lab.model(), adapter, lab.folder / "merge")


def side(model, **settings):
    return {**TORCH, "model": model, **settings}


def answer(report):
    return report.first.stage, report.first.module, report.first.causes[0].evidence


def edited(adapter, folder, **config):
    path = Path(shutil.copytree(adapter, folder)) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


@pytest.mark.parametrize("b", [{"engine": "jax"}, TORCH | FLOAT32, TORCH])
def test_an_adapter_agrees_with_its_merge(lab, adapter, merge, b):
    report = lab.run(side(adapter), {"model": merge, **b})
    assert report.verdict == "agree" and report.coverage.weights == 39
    assert not any(report.coverage.unpaired.values())
    assert not [note for note in report.not_checked if note.kind == "adapter"]


@pytest.mark.parametrize(
    "body",
    [
        "import peft\nreturn peft.PeftModel.from_pretrained(model, {!r})",
        "model.load_adapter({!r})",
    ],
)
def test_an_adapter_that_a_patch_loads_agrees_with_its_merge_on_either_side(lab, adapter, merge, body):
    patched = side(lab.model(), patch=lab.patch(body.format(adapter)), **FLOAT32)
    assert lab.run(patched, side(merge, **FLOAT32)).verdict == "agree"
    assert lab.run(side(merge, **FLOAT32), patched).verdict == "agree"


@pytest.mark.parametrize(
    "factor, words",
    [(0, "lacks the adapter's update"), (2, "applied twice"), (8**0.5, "use_rslora"), (0.25, "left out")],
)
def test_a_wrong_merge_is_found_at_its_weight(lab, adapter, tmp_path, factor, words):
    wrong = make_merge(lab.model(), adapter, tmp_path, mistake=scaled(factor, UP))
    report = lab.run(side(adapter), side(wrong))
    stage, module, evidence = answer(report)
    assert (stage, module, report.first.side, len(report.findings)) == ("weights", UP, "b", 1)
    assert words in evidence


def test_a_lost_update_is_found_though_it_is_smaller_than_the_rounding(lab, tmp_path):
    adapter = make_adapter(lab.model(), tmp_path / "adapter", size=0.003)
    sound = make_merge(lab.model(), adapter, tmp_path / "sound")
    lost = make_merge(lab.model(), adapter, tmp_path / "lost", mistake=scaled(0, UP))
    assert lab.run(side(adapter), side(sound)).verdict == "agree"
    assert answer(lab.run(side(adapter), side(lost)))[1] == UP


def test_a_merge_is_judged_after_quantisation(lab, adapter, merge, tmp_path):
    lost = make_merge(lab.model(), adapter, tmp_path, mistake=scaled(0, UP))
    assert lab.run(side(adapter), {"model": merge, "quantize": "int8"}).verdict == "agree"
    _, module, evidence = answer(lab.run(side(adapter), {"model": lost, "quantize": "int8"}))
    assert module == UP and "lacks the adapter's update" in evidence


def test_an_adapter_on_a_quantised_base_is_compared_with_its_merge(lab, tmp_path):
    base, path = lab.model(**WIDE), "model.layers.1.mlp.up_proj"
    adapter = make_adapter(base, tmp_path / "adapter")
    a = side(str(quantize(base, tmp_path / "nf4", "NF4")), adapter=adapter)
    assert lab.run(a, side(make_merge(base, adapter, tmp_path / "sound")), max_kl=9).verdict == "agree"
    lost = make_merge(base, adapter, tmp_path / "lost", mistake=scaled(0, path))
    assert "lacks the adapter's update" in answer(lab.run(a, side(lost)))[2]


def test_a_wrong_adapter_is_told_from_the_merge(lab, adapter, merge, tmp_path):
    def evidence(**b):
        return answer(lab.run(side(merge), side(**b)))[2]

    assert "same as A's without it" in evidence(model=merge, adapter=adapter)
    assert "lora_alpha is 16 and not 32" in evidence(model=edited(adapter, tmp_path / "a", lora_alpha=16))
    fewer = edited(adapter, tmp_path / "b", exclude_modules=[UP])
    assert "leaves the weight of up alone" in evidence(model=fewer)


def test_a_weight_that_is_wrong_in_another_way_is_not_put_down_to_the_adapter(lab, adapter, merge):
    patch = lab.patch(f"model.get_submodule({UP!r}).weight *= 1.5")
    assert "1.5 times what it should be" in answer(lab.run(side(adapter), side(merge, patch=patch)))[2]


def test_a_fault_in_the_adapters_own_code_is_found_at_its_module(lab, adapter):
    hook = "register_forward_hook(lambda module, args, output: output * 3)"
    patch = lab.patch(f"model.get_submodule({UP!r}).lora_B['default'].{hook}")
    report = lab.run(side(adapter, **FLOAT32), side(adapter, patch=patch, **FLOAT32), confirming=True)
    assert (report.first.stage, report.first.module, report.first.side) == ("prefill", UP, "b")


def test_rows_for_new_tokens_must_survive_the_merge(lab, tmp_path):
    def shrink(model):
        model.get_base_model().resize_token_embeddings(128)

    def zero(model):
        model.get_input_embeddings().weight[128:] = 0

    adapter = make_adapter(lab.model(), tmp_path / "adapter", new_tokens=4)
    reports = [
        lab.run(side(adapter), side(make_merge(lab.model(), adapter, tmp_path / str(n), mistake=mistake)))
        for n, mistake in enumerate((None, shrink, zero))
    ]
    assert reports[0].verdict == "agree"
    assert "lacks the rows that the adapter added, for tokens 128 to 131" in answer(reports[1])[2]
    assert "has other values in the rows that the adapter added" in answer(reports[2])[2]


def test_an_architecture_that_the_decoder_lacks_is_refereed_with_its_adapter(lab, tmp_path):
    base, path = Context(lab.folder).architecture("qwen3_5_text"), "model.layers.0.linear_attn.out_proj"
    adapter = make_adapter(base, tmp_path / "adapter")
    sound = make_merge(base, adapter, tmp_path / "sound", "float32")
    report = lab.run(side(adapter), side(sound))
    assert (report.verdict, report.coverage.referee) == ("agree", "transformers in float32")
    lost = make_merge(base, adapter, tmp_path / "lost", "float32", scaled(0, path))
    assert answer(lab.run(side(adapter), side(lost)))[1] == path


def test_an_adapter_chooses_the_torch_engine(lab, adapter):
    case = build_case(Arguments(f"{adapter}/adapter_config.json", lab.model(), only_b={"adapter": adapter}))
    assert (case.a.settings["model"], case.a.settings["engine"]) == (adapter, "torch")
    assert case.b.settings["engine"] == "torch"


@pytest.mark.parametrize(
    "config, message",
    [
        ({"base_model_name_or_path": "/gone/base"}, "is not here. Give the base model as the side"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "further code"),
        ({"r": 4}, "made for this model"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(lab, adapter, tmp_path, config, message):
    with pytest.raises((Refusal, NoVerdict), match=message):
        lab.run(side(edited(adapter, tmp_path / "edited", **config)))


def test_an_adapter_beside_whole_weights_is_checked_before_transformers_finds_it(lab, adapter, tmp_path):
    folder = edited(adapter, tmp_path / "both", megatron_config={"a": 1}, megatron_core="this")
    shutil.copytree(lab.model(), folder, dirs_exist_ok=True)
    with pytest.raises((Refusal, NoVerdict), match="further code"):
        lab.run(side(folder))


def test_a_damaged_or_pickled_adapter_is_refused_by_its_file(lab, adapter, tmp_path):
    weights = Path(edited(adapter, tmp_path / "copy")) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises((Refusal, NoVerdict), match="adapter_model.safetensors"):
        lab.run(side(str(weights.parent)))
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises((Refusal, NoVerdict), match="never opened"):
        lab.run(side(str(weights.parent)))
