"""The reference as side A. The checkpoints are just wide enough for their weights to stay on disk."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from benchmarks.speed.no_side_a import make_random
from bisect_cli.cache_root import RESULTS, cache_root
from bisect_cli.case.types import Side
from bisect_cli.errors import CaseError
from bisect_cli.recording.sources import Sources
from bisect_hooks.core import journal, mapping, products
from bisect_hooks.core.recording import Job
from bisect_hooks.core.stacked import Stacked
from bisect_hooks.core.types import UNWATCHED, Request
from bisect_hooks.decoder import referee
from bisect_hooks.engines.reference import deferred
from tests.torchrun import ON_LOOPBACK, TORCHRUN

SIZES = {
    "num_hidden_layers": 3,
    "vocab_size": 512,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 320,
    "num_experts": 8,
    "num_experts_per_tok": 1,
}
# The built-in decoder referees the first, and transformers the second.
MIXTURES = {"qwen3_moe": {"moe_intermediate_size": 320}, "olmoe": {}}
REFERENCE = {"engine": "reference"}
TORCH = {"engine": "torch", "dtype": "float32"}


@pytest.fixture(scope="module", params=MIXTURES)
def model(request, lab):
    folder = lab.folder / f"on-disk-{request.param}"
    return {"model": str(make_random(folder, request.param, SIZES | MIXTURES[request.param]))}


@pytest.fixture
def reads(monkeypatch):
    """Where each block of a weight lies that a product has read."""
    places = []

    def note(values):
        places.extend(filter(None, [mapping.place_of(values)]))
        mapping.release(values)

    for module in (referee, deferred):
        monkeypatch.setattr(module, "release", note)
    return places


def wrong_mlp(lab):
    return {
        "patch": lab.patch("model.model.layers[1].mlp.register_forward_hook(lambda m, i, out: out * 1.5)")
    }


def recorded(lab, settings, prompt=(5, 17, 33)):
    lab.pool.begin(None)
    job = Job((Request(0, (prompt,), 2),))
    return Sources(lab.pool).add(Side("recorded", settings)).record(job).path


def test_a_healthy_recording_agrees_and_no_layers_experts_are_ever_joined(lab, model, monkeypatch):
    def join(*args, **kwargs):
        raise AssertionError("the experts were joined")

    def read_one_matrix(self, read=deferred.Deferred.read):
        assert self.ndim < 3
        return read(self)

    trace = recorded(lab, model | {"engine": "torch", "dtype": "bfloat16"})
    monkeypatch.setattr(Stacked, "__array__", join)
    monkeypatch.setattr(deferred.Deferred, "read", read_one_matrix)
    report = lab.run(model | REFERENCE, trace, prompts=(), steps=None)
    assert report.verdict == "agree"
    assert "replay" not in [note.kind for note in report.not_checked]
    assert not report.coverage.unpaired


def test_the_reference_follows_a_live_side_and_finds_its_fault(lab, model):
    report = lab.run(REFERENCE, TORCH | wrong_mlp(lab), model)
    assert (report.first.layer, report.first.side, report.first.method) == (1, "b", "replay")
    assert [step.token for step in report.requests[0].steps] == report.requests[0].b.tokens


def test_a_wrong_expert_is_found_in_the_weights(lab, model):
    patch = lab.patch("model.model.layers[2].mlp.experts.down_proj[5].mul_(2)")
    report = lab.run(REFERENCE, TORCH | {"patch": patch}, model)
    assert (report.first.stage, report.first.layer, report.first.side) == ("weights", 2, "b")


def test_one_token_reads_one_expert_in_each_layer(lab, model, reads):
    lab.pool.begin(None)
    Sources(lab.pool).add(Side("b", model | REFERENCE)).record(Job((Request(0, ((5,),), 1),), UNWATCHED))
    of_experts = {place for place in reads if "320" in place.partition("(")[2]}
    assert len(of_experts) == 3 * SIZES["num_hidden_layers"]  # gate, up and down


def test_an_interrupted_run_reads_no_weight_again_that_it_had_finished_with(lab, model, reads, monkeypatch):
    trace = recorded(lab, model | TORCH)

    def run():
        reads.clear()
        lab.pool.kept.clear()
        return lab.run(model | REFERENCE, trace, prompts=(), steps=None)

    whole, count = run(), len(reads)

    def interrupt(*args):
        if len(reads) >= count * 3 // 4:
            raise KeyboardInterrupt
        return journal.remembered(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(products, "remembered", interrupt)
        run()
    resumed = run()
    assert 0 < len(reads) < count / 2
    assert (resumed.verdict, resumed.impact, resumed.map) == ("agree", whole.impact, whole.map)
    assert not list((cache_root() / RESULTS).glob("journal-*"))


def test_float32_weights_under_old_names_among_bfloat16_ones_stay_exact(lab):
    sizes = SIZES | {"tie_word_embeddings": False}
    folder = make_random(lab.folder / "mixed", "olmo2", sizes)
    weights = {
        key.removeprefix("model."): w.clone() for key, w in load_file(folder / "model.safetensors").items()
    }
    weights["norm.weight"] = weights["norm.weight"].float() + 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    lab.pool.begin(None)
    held = Sources(lab.pool).add(Side("a", {"model": str(folder), **REFERENCE}))
    outside = held.weights(None, ["embed", "final_norm"])
    assert (outside["embed"].format, outside["final_norm"].format) == ("bfloat16", "float32")
    assert mapping.place_of(outside["embed"].values)
    np.testing.assert_array_equal(outside["final_norm"].values, weights["norm.weight"].numpy())


def test_a_live_side_under_torchrun_is_refused(lab, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CaseError, match="without torchrun"):
        lab.run(REFERENCE, TORCH)


# With the built-in decoder, both the command's process and the reference's have products to divide.
@pytest.mark.parametrize("model", ["qwen3_moe"], indirect=True)
def test_two_ranks_divide_the_work_and_write_the_report_of_one_process_once(lab, model):
    trace = recorded(lab, model | TORCH | wrong_mlp(lab))
    alone = lab.run(model | REFERENCE, trace, prompts=(), steps=None)
    command = ["-m", "bisect_cli", "run", model["model"], trace, "-a", "engine=reference", "--json", "-"]
    launch = subprocess.run(
        [sys.executable, "-c", TORCHRUN, *command, "--timeout", "240"],
        env=os.environ | ON_LOOPBACK,
        capture_output=True,
        text=True,
    )
    assert launch.stderr.count("DIVERGES") == 1, launch.stderr
    assert re.search(r"Rank 1 did its share of \d{3} products", launch.stderr)
    report = json.loads(launch.stdout)
    [found] = report["findings"]
    assert (found["layer"], found["tensor"], found["side"]) == (1, "mlp_out", "b")
    assert found["error"] == pytest.approx(alone.first.error, rel=1e-4)
    assert report["impact"]["kl"] == pytest.approx(alone.impact.kl, rel=1e-2)
    assert report["coverage"] == alone.coverage.model_dump(mode="json")
