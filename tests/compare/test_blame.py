"""Who may be named, and what is said of a fault that both sides have."""

import dataclasses
import shutil

import numpy as np
import pytest

from bisect_hooks.core.recording import Job
from bisect_hooks.core.trace_writer import write_manifest
from bisect_hooks.core.types import Request
from tests.chat_models import edit
from tests.checkpoints import make_checkpoint
from tests.compare.conftest import IDS
from tests.compare.test_round_the_layers import TORCH, rewrite_weights

UP = ("name == 'layers.1.up'", "x * 1.01")


def golden(lab, folder, identity=True, **settings):
    side = lab.side("a", {"model": str(folder), **settings})
    trace = lab.pool.runner(side).record(Job((Request(0, (IDS,), 4),)))
    if not identity:  # as the first release wrote it
        description = dataclasses.replace(trace.manifest.description, files=None, generation=None)
        write_manifest(trace.path, dataclasses.replace(trace.manifest, description=description))
    return trace.path


def break_config(folder):
    edit(folder, "config.json", rope_theta=500.0)


def break_weight(folder):
    key = "model.layers.1.mlp.up_proj.weight"
    rewrite_weights(folder, lambda arrays: arrays | {key: np.ascontiguousarray(arrays[key][::-1])})


@pytest.mark.parametrize("identity", [True, False])
@pytest.mark.parametrize("damage", [break_config, break_weight])
def test_a_good_trace_is_not_blamed_for_later_edits_to_its_model(lab, tmp_path, damage, identity):
    folder = make_checkpoint(tmp_path / "model")
    trace = golden(lab, folder, identity)
    healthy = shutil.copytree(folder, tmp_path / "healthy")
    damage(folder)
    report = lab.run(trace, {"model": str(folder), **TORCH}, prompts=())
    assert report.verdict == "diverge"
    assert {found.side for found in report.findings} <= {None, "b"}
    assert "witness" in [note.kind for note in report.warnings]
    if identity:
        assert lab.run(trace, {"model": str(healthy)}, prompts=()).summary.startswith("AGREES: ")


@pytest.mark.parametrize("fault", ["operation", "weight"])
def test_a_faulty_trace_is_blamed_while_its_model_is_untouched(lab, tmp_path, fault):
    folder = make_checkpoint(tmp_path)
    patch = lab.tap(UP) if fault == "operation" else lab.patch("model.weights[1]['up'] *= 2")
    assert lab.run(golden(lab, folder, patch=patch), {"model": str(folder)}, prompts=()).first.side == "a"


def test_a_fault_that_both_sides_share_is_in_the_headline(lab):
    for b, words in (({"cache_length": 64}, "A and B make the same error"), ({}, "this configuration makes")):
        report = lab.run(b=b, both={"patch": lab.tap(UP)})
        assert (report.verdict, report.first, report.shared_fault.tensor) == ("agree", None, "up")
        assert words in report.summary and "layer 1, up" in report.summary


def test_values_that_both_sides_lose_are_placed(lab):
    lost = lab.tap(("name == 'layers.1.gate' and name.step == 1", "x * np.nan"))
    report = lab.run(b={"cache_length": 64}, both={"patch": lost})
    assert (report.verdict, lab.place(report), report.first.side) == (
        "diverge",
        ("decode", 1, "gate", 6),
        "both",
    )


def test_a_checkpoint_that_holds_nan_is_placed(lab, tmp_path):
    key = "model.layers.2.mlp.up_proj.weight"
    folder = rewrite_weights(make_checkpoint(tmp_path), lambda arrays: arrays | {key: arrays[key] | 0x7FC0})
    report = lab.run(b=TORCH, both={"model": str(folder)})
    assert (report.first.layer, report.first.tensor, report.first.side) == (2, "up", "both")


def test_the_reference_is_no_witness_against_a_trace_either(lab, tmp_path):
    import transformers

    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.GPTNeoXConfig(**sizes, num_hidden_layers=2)
    transformers.GPTNeoXForCausalLM(config).save_pretrained(tmp_path)
    trace = golden(lab, tmp_path, **TORCH)
    edit(tmp_path, "config.json", layer_norm_eps=0.1)
    report = lab.run(trace, {"model": str(tmp_path), **TORCH, "attention": "eager"}, prompts=())
    assert report.verdict == "diverge" and report.first.side != "a"
    assert "witness" in [note.kind for note in report.warnings]
