"""Architectures that the built-in decoder lacks, against their checkpoints, with the reference as the referee."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import bisect_cli
from benchmarks.accuracy.architectures import make_architecture
from benchmarks.accuracy.context import case, trusted
from benchmarks.accuracy.local import LocalPool
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_hooks.core.formats import roundoff
from bisect_hooks.engines.reference.points import MARGIN
from examples.llamacpp.make_gguf import Conversion, permute, write
from tests import ggufs

pytestmark = pytest.mark.environment
HEAD = 32  # channels: a quantised cache needs a whole block
SIZES = {"block_count": 4, "embedding_length": 64, "context_length": 256, "vocab_size": 128}
# By type: what its config is given, and its file's metadata.
MODELS = {
    "granite": (
        {
            "attention_multiplier": 0.25,
            "rms_norm_eps": 1e-5,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
        {"feed_forward_length": 96, "attention.head_count": 2, "attention.head_count_kv": 1}
        | {"attention.scale": 0.25, "logit_scale": 1.0},
    ),
    "mamba": (
        {"intermediate_size": 128},
        {"feed_forward_length": 0, "attention.head_count": 0, "ssm.conv_kernel": 4}
        | {"ssm.inner_size": 128, "ssm.state_size": 8, "ssm.time_step_rank": 16},
    ),
    "bloom": (
        {"n_head": 1},  # then q, k and v lie in the same order in both files
        {"feed_forward_length": 256, "attention.head_count": 1, "attention.layer_norm_epsilon": 1e-5},
    ),
    "llama4_text": (
        {"attention_chunk_size": 8192, "no_rope_layers": [1, 1, 1, 0]}
        | {"layer_types": [*["chunked_attention"] * 3, "full_attention"]},
        {"feed_forward_length": 96, "attention.head_count": 4, "attention.head_count_kv": 2}
        | {"rope.freq_base": 5e5, "expert_count": 8, "expert_used_count": 2}
        | {"interleave_moe_layer_step": 1, "expert_feed_forward_length": 96},
    ),
}


def with_experts_apart(weights):
    for path, values in weights.items():
        holder, _, name = path.rpartition(".")
        if not holder.endswith("experts"):
            yield path, values
            continue
        parts = name.removesuffix("_proj").split("_")
        for part, matrices in zip(parts, np.split(values.swapaxes(1, 2), len(parts), axis=1)):
            yield f"{holder}.{part}_proj.weight", np.ascontiguousarray(matrices)


def converted(folder, kind):
    architecture = kind.removesuffix("_text")
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 4), {}
    for path, values in with_experts_apart(load_file(folder / "model.safetensors")):
        path = path.removeprefix("transformer.")
        if kind == "granite" and path.endswith(("q_proj.weight", "k_proj.weight")):
            values = permute(values, len(values) // HEAD)
        values = -np.exp(values) if path.endswith("A_log") else values.squeeze()
        tensors[names.get_name(path, (".weight", ".bias"))] = values
    own = SIZES | MODELS[kind][1] | {"attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"{architecture}.{key}": value for key, value in own.items()} | {
        "tokenizer.ggml.model": "none"
    }
    return Conversion(architecture, metadata, tensors)


def scaled(name, factor=1.5, rows=slice(None)):
    def change(tensors):
        tensors[name] = tensors[name].copy()
        tensors[name][rows] *= np.float32(factor)

    return change


def fuse(tensors):
    for layer in range(4):
        parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight") for part in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(parts)


@pytest.fixture(scope="module")
def against_checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    folders = {kind: make_architecture(root / kind, kind, **config) for kind, (config, _) in MODELS.items()}

    def run(kind, type="F32", change=None, recorded=False, **settings):
        conversion, folder = converted(folders[kind], kind), tmp_path_factory.mktemp(kind)
        if change:
            change(conversion.tensors)
        file = write(conversion, folder / "model.gguf", "F32")
        if type != "F32":
            file = ggufs.quantize_file(file, folder / "quantised.gguf", type)
        pool.begin(None)
        ids, b = tuple(range(5, 17)), ggufs.side(file, **settings)
        both = case(trusted(str(folders[kind])), b, [Prompt(token_ids=ids)], 2)
        if recorded:
            bisect_cli.record(b, folder / "b.trace", prompts=[list(ids)], steps=2)
            both = Case(both.a, Side("b", {}, folder / "b.trace"), (), Options())
        return compare_in(pool, both)

    with LocalPool() as pool:
        yield run


def test_a_recurrent_model_agrees_down_to_its_projections_and_state(against_checkpoint):
    report = against_checkpoint("mamba", n_ubatch=8)
    assert report.verdict == "agree", report.summary
    assert {"mixer.in_proj", "mixer.out_proj:input", "conv_state", "recurrent_state"} <= set(
        report.coverage.tensors
    )


def test_a_float16_file_is_allowed_the_rounding_of_its_weights_as_well_as_of_their_inputs(against_checkpoint):
    report = against_checkpoint("mamba", "F16")
    allowed = [
        t.threshold for layer in report.map.layers for t in layer.tensors if t.tensor == "mixer.in_proj"
    ]
    assert report.verdict == "agree", report.summary
    # One operand that is moved by up to u moves a product by u / sqrt(3), and two by sqrt(2) times that.
    assert np.mean(allowed) == pytest.approx(MARGIN * roundoff("float16") * (2 / 3) ** 0.5, rel=0.15)


def test_a_norm_before_the_layers_is_allowed_the_rounding_of_the_table(against_checkpoint):
    report = against_checkpoint("bloom", "F16")
    assert report.verdict == "agree", report.summary
    assert "transformer.word_embeddings_layernorm" in report.coverage.tensors


def test_experts_that_are_one_batched_product_are_allowed_the_rounding_of_their_inputs(against_checkpoint):
    report = against_checkpoint("llama4_text", "Q8_0")
    assert report.verdict == "agree", report.summary
    assert max(layer.worst for layer in report.map.layers) < 0.7


def test_a_wrong_decay_is_found_in_the_weight_that_the_checkpoint_stores_as_a_logarithm(against_checkpoint):
    first = against_checkpoint("mamba", change=scaled("blk.2.ssm_a")).first
    assert (first.layer, first.module) == (2, "backbone.layers.2.mixer")


def test_a_quantised_file_with_permuted_queries_and_keys_agrees(against_checkpoint):
    report = against_checkpoint("granite", "Q4_0")
    assert report.verdict == "agree", report.summary
    assert {"q", "k_rope", "attn", "up"} <= set(report.coverage.tensors)


def test_a_cache_of_four_bits_agrees_and_a_wrong_scale_under_it_does_not(against_checkpoint):
    cache = {"cache_type_k": "q4_0", "cache_type_v": "q4_0", "flash_attn": True}
    report = against_checkpoint("granite", **cache)
    assert report.verdict == "agree", report.summary
    first = against_checkpoint("granite", **cache, **{"config.attention.scale": 1.0}).first
    assert (first.layer, first.tensor) == (0, "attn")


def test_a_fault_far_smaller_than_the_weights_rounding_is_found(against_checkpoint):
    report = against_checkpoint("granite", "Q4_0", **{"config.attention.scale": 0.255})
    assert [(found.stage, found.layer, found.tensor) for found in report.findings] == [("prefill", 0, "attn")]


def test_the_reference_does_not_inherit_a_wrong_quantised_weight(against_checkpoint):
    first = against_checkpoint("granite", "Q8_0", change=scaled("blk.1.ffn_up.weight")).first
    assert (first.stage, first.layer, first.tensor) == ("weights", 1, "up")


@pytest.mark.parametrize(("factor", "rows"), [(0, slice(3, 4)), (2.2, slice(3, 4)), (1.15, slice(None))])
def test_a_wrong_row_or_factor_is_not_taken_for_another_way_of_storing(against_checkpoint, factor, rows):
    report = against_checkpoint("granite", "Q4_0", scaled("blk.1.attn_output.weight", factor, rows))
    assert [(found.stage, found.layer, found.tensor) for found in report.findings] == [
        ("weights", 1, "attn_out")
    ]


@pytest.mark.parametrize(("factor", "rows"), [(0.6, slice(4)), (1.15, slice(None))])
def test_a_wrong_part_of_a_fused_matrix_is_found_at_the_next_tensor_that_is_shown(
    against_checkpoint, factor, rows
):
    def change(tensors):
        scaled("blk.1.attn_v.weight", factor, rows)(tensors)
        fuse(tensors)

    report = against_checkpoint("granite", "Q4_0", change)
    assert [(found.layer, found.tensor) for found in report.findings] == [(1, "attn")]


def test_a_fused_matrix_agrees(against_checkpoint):
    report = against_checkpoint("granite", "Q4_0", fuse)
    assert report.verdict == "agree", report.summary


@pytest.mark.parametrize("kind", ["granite", "bloom"])
def test_a_recording_of_a_quantised_file_agrees(against_checkpoint, kind):
    report = against_checkpoint(kind, "Q4_0", recorded=True)
    assert report.verdict == "agree", report.summary


def test_a_fault_in_a_quantised_recording_is_not_taken_for_a_convention(against_checkpoint):
    report = against_checkpoint("granite", "Q4_0", recorded=True, **{"config.attention.scale": 0.3})
    assert [(found.layer, found.tensor) for found in report.findings] == [(0, "attn")]
