"""A model that accelerate spreads, with a part of it on disk."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from benchmarks.accuracy.context import Context
from bisect_cli.errors import NoVerdict
from bisect_hooks.core.settings import SCRATCH

A = {"engine": "torch", "dtype": "float32"}
ALL_ON_DISK = {"engine_args.device_map.model": "disk", "engine_args.device_map.lm_head": "disk"}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv(SCRATCH, str(tmp_path))


def with_one_layer_on_disk(layers):
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places |= {f"model.layers.{layer}": "disk" if layer == 1 else "cpu" for layer in range(layers)}
    return {f"engine_args.device_map.{name}": place for name, place in places.items()}


@pytest.mark.parametrize(
    "b",
    [
        {"engine_args.device_map": "auto"},
        with_one_layer_on_disk(4),
        ALL_ON_DISK,
        ALL_ON_DISK | {"dtype": "bfloat16", "keep_float32": "*.mlp"},
    ],
    ids=["auto", "one layer", "all", "narrowed"],
)
def test_a_healthy_map_agrees_and_all_its_weights_are_compared(lab, b):
    report, plain = lab.run(b=b, both=A), lab.run(b={"attention": "eager"}, both=A)
    assert report.verdict == "agree", report.summary
    assert report.coverage.weights == plain.coverage.weights > 0


@pytest.mark.parametrize("model_type", ["qwen3_moe", "lfm2"])
def test_other_architectures_agree_from_disk(lab, model_type):
    report = lab.run(b=ALL_ON_DISK, both=A | {"model": Context(lab.folder).architecture(model_type)})
    assert report.verdict == "agree" and report.coverage.referee, report.summary


@pytest.mark.parametrize(
    ("name", "place"),
    [("model.layers.1.mlp.up_proj.weight", (1, "up")), ("model.norm.weight", (None, "final_norm"))],
)
def test_a_wrong_weight_on_disk_is_named(lab, tmp_path, name, place):
    folder = shutil.copytree(lab.model(), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {name: weights[name] * 1.5}, folder / "model.safetensors", {"format": "pt"})
    report = lab.run(b=ALL_ON_DISK | {"model": str(folder)}, both=A)
    assert lab.place(report)[:3] == ("weights", *place)


def test_a_fault_in_a_layer_on_disk_is_placed_and_confirmed(lab):
    patch = lab.patch("model.model.layers[1].self_attn.scaling *= 1.2")
    report = lab.run(b=ALL_ON_DISK | {"patch": patch}, both=A, confirming=True)
    assert lab.place(report)[1:3] == (1, "attn") and report.confirmation[0].confirmed


def test_sides_that_name_one_offload_folder_keep_their_own_weights(lab, tmp_path):
    """transformers stacks a mixture's experts as it loads them, and writes them there."""
    both = (
        A | ALL_ON_DISK | {"model": lab.model("mixtral"), "engine_args.offload_folder": str(tmp_path / "one")}
    )
    report = lab.run(b={"dtype": "float16"}, both=both)
    assert report.verdict == "agree", report.summary
    assert [any(folder.iterdir()) for folder in tmp_path.iterdir()] == [True, True]


def test_a_device_beside_a_map_is_refused(lab):
    with pytest.raises(NoVerdict, match="Leave one out"):
        lab.run(b=ALL_ON_DISK | {"device": "cpu"}, both=A)
