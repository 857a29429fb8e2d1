import numpy as np
import pytest
import torch
import transformers

from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import CACHES, IN_LAYER, OUTSIDE
from bisect_hooks.core.sketch import projection
from bisect_hooks.core.types import UNWATCHED, Request, Site, Watch
from tests.checkpoints import FAMILIES, make_checkpoint
from tests.hooks.engines.torch.recompute import errors

# Four tokens and four heads make the axes ambiguous, and seven steps cross the window of 8.
UNEVEN = Request(0, ((5, 6, 7, 8), (9, 3)), 7)
SHORT = Request(0, ((5, 6, 7, 8, 9),), 3, forced=((11, 2, 13),))
SIZES = {
    **{"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}


def logits(trace, request=0):
    steps = range(trace.request(request).steps)
    return np.concatenate([trace.read(Site(request, 0, step, None, "logits")).values for step in steps])


def save(folder, kind, seed=0, **config):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **config)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def assert_recomputes(engine, trace):
    for sequence in range(len(trace.request(0).sequences)):
        found = errors(engine, trace, 0, sequence)
        assert {key: error for key, error in found.items() if not error < 5e-5} == {}
        recorded = {(s.step, s.layer, s.tensor) for s in trace.sites() if s.sequence == sequence}
        assert len(found) == len({site for site in recorded if site[2] in (*IN_LAYER, *OUTSIDE)})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_follows_from_those_recorded_before_it(family, tiny, load_torch, run):
    engine = load_torch(tiny(family), attention="eager")
    trace = run(engine, UNEVEN)
    assert_recomputes(engine, trace)
    assert {*CACHES, "attn", "out"} <= set(trace.tensors(0, 1, 0)) <= set(IN_LAYER)
    assert all(f"layers.0.{name}" in engine.describe().origins for name in trace.tensors(0, 1, 0))


def test_a_static_sliding_cache_is_read_by_position(tiny, load_torch, run):
    engine = load_torch(tiny("gemma3"), cache="static")
    trace = run(engine, UNEVEN)
    assert_recomputes(engine, trace)
    assert list(trace.pieces(Site(0, 0, 6, 0, "k_cache"))[0].held) == list(range(2, 10))
    assert list(trace.pieces(Site(0, 1, 6, 1, "k_cache"))[0].held) == list(range(8))


def test_without_a_cache_each_step_recomputes_every_position(tiny, load_torch, run):
    engine = load_torch(tiny("llama"), cache="none")
    trace = run(engine, UNEVEN)
    assert_recomputes(engine, trace)
    assert list(trace.read(Site(0, 1, 3, 2, "out")).positions) == list(range(5))
    assert not set(CACHES) & set(trace.tensors(0, 0, 0))


def test_a_prefill_in_chunks_has_its_true_positions(tmp_path, load_torch, run):
    folder = make_checkpoint(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"prefill_chunk_size": 2}')
    engine = load_torch(folder)
    trace = run(engine, SHORT)
    assert len(trace.pieces(Site(0, 0, 0, 0, "q"))) == 3
    assert_recomputes(engine, trace)


@pytest.mark.parametrize("family", ["gemma3", "mixtral"])
def test_watching_leaves_the_logits_bit_identical(family, tiny, load_torch, run):
    engine = load_torch(tiny(family), dtype="bfloat16")
    request = Request(0, SHORT.sequences, 3)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(family), dtype=torch.bfloat16)
    plain = model.generate(
        torch.tensor(request.sequences), max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    watched, blind = run(engine, request), run(engine, request, watch=UNWATCHED)
    assert np.array_equal(logits(watched), torch.cat(plain.logits).numpy())
    assert np.array_equal(logits(blind), logits(watched))
    assert {site.tensor for site in blind.sites()} == {"logits"}
    assert watched.read(Site(0, 0, 0, 0, "q")).format == "bfloat16"


def test_the_own_choice_follows_the_generation_config_while_forced_tokens_are_fed(tmp_path, load_torch, run):
    folder = make_checkpoint(tmp_path / "model")
    best = logits(run(load_torch(folder), SHORT)).argmax(-1).tolist()
    (folder / "generation_config.json").write_text(f'{{"suppress_tokens": {best}, "eos_token_id": [11, 2]}}')
    engine = load_torch(folder)
    trace = run(engine, SHORT)
    assert logits(trace).argmax(-1).tolist() == best
    assert not set(trace.output(0, 0).tokens) & set(best)
    assert engine.describe().stop_ids == (11, 2)
    assert_recomputes(engine, trace)


def test_chosen_rows_and_sketches_are_those_of_the_whole_tensor(tiny, load_torch, run):
    engine, site = load_torch(tiny("llama"), dtype="bfloat16"), Site(0, 0, 0, 1, "out")
    whole, sparse = run(engine, SHORT), run(engine, SHORT, watch=Watch(positions=(1,), sketch=("out",)))
    assert np.array_equal(sparse.read(site).values, whole.read(site).values[[1, 4]])
    expected = whole.read(site).values @ projection(64)
    np.testing.assert_allclose(sparse.read(site, sketch=True).values, expected, atol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "gpt2", "phi3", "mixtral"])
def test_swapped_rows_flow_on_to_the_next_tensor_and_the_cache(family, tmp_path, tiny, load_torch, run):
    request = Request(0, UNEVEN.sequences, 3, forced=((1, 2, 3), (4, 5, 6)))
    given = run(load_torch(make_checkpoint(tmp_path / "other", family, seed=1)), request)
    engine = load_torch(tiny(family), attention="eager")
    swapped = run(engine, request, swap=str(given.path))
    # Without weights of their own, these come out as the other model's only if all their inputs were swapped.
    for site in swapped.sites():
        if site.tensor in ("q_rope", "k_rope", "attn", "act", "out"):
            np.testing.assert_allclose(swapped.read(site).values, given.read(site).values, atol=1e-4)
        elif site.tensor == "v_cache":
            assert np.array_equal(swapped.read(site).values, given.read(site._replace(tensor="v")).values)


def test_swapped_router_logits_choose_the_experts(tmp_path, tiny, load_torch, run):
    given = run(load_torch(make_checkpoint(tmp_path / "other", "mixtral", seed=1)), SHORT)
    engine, site = load_torch(tiny("mixtral")), Site(0, 0, 0, 0, "mlp_out")
    swapped = run(engine, SHORT, swap=str(given.path), swap_labels=("layers.0.router",))
    assert not np.allclose(swapped.read(site).values, run(engine, SHORT).read(site).values, atol=1e-2)


def test_a_series_shares_the_model_and_every_call_starts_afresh(tmp_path, load_torch, run):
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    engine = load_torch(make_checkpoint(tmp_path / "model", max_position_embeddings=8, rope_scaling=scaling))
    long, short = (
        Request(0, (tuple(range(40)),), 1, series="s"),
        Request(1, (tuple(range(12)),), 1, series="s"),
    )
    fresh = logits(run(engine, short), 1)
    assert not np.allclose(logits(run(engine, long, short), 1), fresh, atol=1e-3)
    assert np.array_equal(logits(run(engine, short), 1), fresh)


def test_autocast_narrows_the_products_and_says_so(tiny, load_torch, run):
    engine = load_torch(tiny("llama"), autocast="bfloat16")
    trace = run(engine, SHORT, watch=Watch(sketch=("out",)))
    assert [trace.read(Site(0, 0, 0, 0, name)).format for name in ("q", "out")] == ["bfloat16", "float32"]
    assert trace.read(Site(0, 0, 0, 0, "out"), sketch=True).values.shape == (5, 16)
    assert engine.describe().matmul == engine.weights(0)["q"].input_format == "bfloat16"


def test_the_text_model_of_a_multimodal_checkpoint_is_recorded(tmp_path, load_torch, run):
    text = {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    folder = save(tmp_path / "model", "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    engine = load_torch(folder, **{"config.sliding_window": 4})
    assert engine.spec().layers[0].window == 4
    assert set(engine.weights(None)) == {"embed", "final_norm", "logits"}
    assert_recomputes(engine, run(engine, UNEVEN))


def test_norms_after_each_block_are_named_by_their_place(tmp_path, load_torch, run):
    engine = load_torch(save(tmp_path / "model", "olmo2", **SIZES, rms_norm_eps=1e-6))
    trace = run(engine, UNEVEN)
    assert "post_attn_norm" in trace.tensors(0, 0, 0) and "mlp_norm" not in trace.tensors(0, 0, 0)
    assert_recomputes(engine, trace)


def test_a_partial_rotation_is_read_as_it_enters_the_cache(tmp_path, load_torch, run):
    trace = run(load_torch(save(tmp_path / "model", "stablelm", **SIZES, num_key_value_heads=4)), SHORT)
    k, rotated, cached = (trace.read(Site(0, 0, 0, 0, name)).values for name in ("k", "k_rope", "k_cache"))
    assert len(cached) == 0  # only entries that differ from what was written are stored
    assert list(trace.pieces(Site(0, 0, 0, 0, "k_cache"))[0].held) == list(range(5))
    assert np.array_equal(rotated[:, 4:16], k[:, 4:16]) and not np.allclose(rotated[:, :4], k[:, :4])


def test_an_unknown_module_keeps_its_name_unless_the_user_gives_one(tmp_path, load_torch, run):
    folder, own = save(tmp_path / "model", "gpt_neox", **SIZES), "attention.query_key_value"
    engine = load_torch(folder)
    trace, weights = run(engine, SHORT), engine.weights(1)
    expected = trace.read(Site(0, 0, 0, 1, "attn_norm")).values @ widen(weights[f"{own}.weight"].values).T
    np.testing.assert_allclose(trace.read(Site(0, 0, 0, 1, own)).values, expected, atol=1e-5)
    renamed = run(load_torch(folder, names={"gpt_neox.layers.{layer}." + own: "fused"}), SHORT)
    np.testing.assert_allclose(renamed.read(Site(0, 0, 0, 1, "fused")).values, expected, atol=1e-5)


def test_a_model_without_attention_still_has_its_layers_recorded(tmp_path, load_torch, run):
    folder = save(tmp_path / "model", "mamba", vocab_size=128, hidden_size=16, num_hidden_layers=2)
    trace = run(load_torch(folder), SHORT)
    embed, mixed, out = (
        trace.read(Site(0, 0, 1, *place)).values
        for place in ((None, "embed"), (0, "mixer.out_proj"), (0, "out"))
    )
    np.testing.assert_allclose(out, embed + mixed, atol=1e-6)
