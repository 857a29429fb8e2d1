"""Two real processes of each engine, on the loopback interface. A prompt's length chooses its request's fault."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from bisect_cli.errors import NoVerdict
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Shard, Site
from tests.environments import environment
from tests.torchrun import ON_LOOPBACK, TORCHRUN

pytestmark = pytest.mark.environment

TORCH_FAULTS = """
import torch
rank, layers = torch.distributed.get_rank(), model.model.layers
def spoil(module, length, where):
    module.register_forward_hook(lambda _, __, x: x * 1.2 if x.shape[1] == length and rank == where else x)
spoil(layers[0].post_attention_layernorm, 3, 1)
spoil(layers[1].input_layernorm, 4, 0)
spoil(layers[1].self_attn.v_proj, 5, 1)
if rank == 1:
    layers[1].mlp.down_proj.weight.to_local().mul_(1.2)
"""
JAX_FAULTS = """
import jax
places = {3: ("layers.0.mlp_norm", 1), 4: ("layers.1.attn_norm", 0), 5: ("layers.1.v", 1)}
def tap(name, x):
    where, rank = places[name.positions.max() + 1] if name.step == 0 else (None, None)
    return x * (1.2 if jax.process_index() == rank else 1.0) if name == where else x
down = model.weights[1]["mlp_out"]
model.weights[1]["mlp_out"] = down * (1.2 if jax.process_index() == 1 else 1.0)
return tap
"""
NAMED = {(0, "mlp_norm", 1), (1, "attn_norm", 0), (1, "v", 1), (1, "mlp_out", 1)}


@pytest.fixture
def model(lab):
    return lab.model(num_hidden_layers=2)


@pytest.fixture
def record(model, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"token_ids": [5, 17, 33, 9, 64][:n]}) + "\n" for n in (3, 4, 5)))
    return ["-m", "bisect_cli", "record", model, "--prompts", prompts, "--steps", "2", "--timeout", "240"]


def launch(*commands, **variables):
    variables = os.environ | {"OMP_NUM_THREADS": "1", **variables}
    children = [
        subprocess.Popen([sys.executable, *command], env=variables, stderr=subprocess.PIPE, text=True)
        for command in commands
    ]
    errors = [child.communicate()[1] for child in children]
    assert not any(child.returncode for child in children), "\n".join(errors)


def judge(lab, model, trace, **settings):
    return lab.run({"model": model, **settings}, trace, prompts=(), steps=2)


def named(report):
    return {(found.layer, found.tensor, found.rank) for found in report.findings}


def check_healthy(lab, model, trace):
    report = judge(lab, model, trace)
    assert (report.verdict, report.findings) == ("agree", [])
    for tensor, width in (("q_rope", 64), ("k_rope", 32), ("act", 96)):
        shards = [piece.shard for piece in Trace(trace).pieces(Site(0, 0, 0, 1, tensor))]
        assert shards == [Shard(0, 0, width), Shard(1, width // 2, width)]
    assert [m.weights["layers.0.q"].shape for m in Trace(trace).manifests] == [(64, 64)] * 2


def test_under_torchrun_a_healthy_model_agrees_and_each_fault_is_put_on_its_rank(
    lab, model, record, tmp_path
):
    out = tmp_path / "b.trace"
    command = ["-c", TORCHRUN, *record, "-s", "engine=torch", "-s", "dtype=float32", "-o", out]
    variables = {"PYTHONPATH": str(environment("accelerate") / "packages"), **ON_LOOPBACK}
    launch(command, **variables)
    check_healthy(lab, model, out)
    assert judge(lab, model, out, engine="reference").verdict == "agree"
    launch([*command, "-s", f"patch={lab.patch(TORCH_FAULTS)}"], **variables)
    assert named(judge(lab, model, out)) == NAMED
    assert named(judge(lab, model, out, engine="reference")) == NAMED
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b.trace", "prompts.jsonl"]


def test_jax_processes_with_no_common_folder_do_the_same(lab, model, record, tmp_path):
    def recorded(name, *settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        shared = [*record, "-s", "tensor_parallel=2", *settings]
        commands = ([*shared, "-s", f"rank={rank}", "-o", tmp_path / f"{name}{rank}"] for rank in (0, 1))
        launch(*commands, JAX_COORDINATOR_ADDRESS=address, JAX_NUM_PROCESSES="2")
        with pytest.raises((Refusal, NoVerdict), match="lacks the part of rank 1 of 2"):
            judge(lab, model, tmp_path / f"{name}0")
        return shutil.copytree(tmp_path / f"{name}1", tmp_path / f"{name}0", dirs_exist_ok=True)

    check_healthy(lab, model, recorded("good"))
    assert named(judge(lab, model, recorded("bad", "-s", f"patch={lab.patch(JAX_FAULTS)}"))) == NAMED
