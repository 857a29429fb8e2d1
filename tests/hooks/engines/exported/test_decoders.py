import pytest

from benchmarks.accuracy import exports
from benchmarks.accuracy.architectures import make_architecture
from bisect_cli.case.types import Prompt
from bisect_cli.errors import NoVerdict
from tests.checkpoints import make_checkpoint
from tests.conformance import LLAMA_TENSORS, check_engine
from tests.fused_graphs import fused_llama

EXACT = {"engine": "openvino", "dtype": "float32"}  # some CPUs would choose bfloat16
BATCH = (Prompt(token_ids=(5, 17, 33, 9, 64, 21), batch="one"), Prompt(token_ids=(40, 7, 90), batch="one"))


def test_onnx_runtime_keeps_every_promise(llama, llama_graph):
    check_engine({"engine": "onnx", "model": str(llama_graph)}, llama, watched_atol=1e-4)


def test_openvino_keeps_every_promise_on_a_stateful_model(llama, llama_graph):
    settings = {**EXACT, "model": str(exports.as_stateful(llama_graph)), "cache_dtype": "float32"}
    check_engine(settings, llama, watched_atol=1e-4)


@pytest.mark.parametrize(
    ("convert", "settings"),
    [
        (exports.anonymous, {"optimization": "none"}),
        (exports.with_external_data, {}),
        (exports.with_external_data, EXACT),
        (exports.in_float16, {}),
        (exports.in_int8, {}),
        (lambda path: exports.as_openvino(path, float16=True), EXACT),
    ],
)
def test_a_healthy_conversion_agrees_at_every_tensor(compare, llama, llama_graph, convert, settings):
    report = compare(llama, convert(llama_graph), BATCH, **settings)
    assert report.verdict == "agree", report.summary
    assert set(LLAMA_TENSORS) <= set(report.coverage.tensors)
    assert report.coverage.weights == 21


@pytest.mark.parametrize(("int4", "settings"), [(False, {}), (True, {}), (False, EXACT)])
def test_a_graph_of_fused_operators_agrees(compare, llama, tmp_path, int4, settings):
    report = compare(llama, fused_llama(llama, tmp_path / "model.onnx", int4), BATCH, **settings)
    assert report.first is None, report.summary
    assert set(LLAMA_TENSORS) - {"q_rope"} <= set(report.coverage.tensors)
    assert any("one by one" in note.message for note in report.not_checked)


@pytest.mark.parametrize(
    ("attributes", "tensor"), [({"rotary_interleaved": 1}, "k_rope"), ({"local_window_size": 3}, "attn")]
)
def test_a_wrong_attribute_of_a_fused_attention_is_found(compare, llama, tmp_path, attributes, tensor):
    first = compare(llama, fused_llama(llama, tmp_path / "model.onnx", **attributes)).first
    assert (first.layer, first.tensor, first.module) == (1, tensor, "model.layers.1.self_attn")
    assert first.names.b == "attention1"


@pytest.mark.parametrize(
    ("fault", "word", "stage", "tensor", "module"),
    [
        ("a norm's root left out", "input", "prefill", "attn_norm", "input_layernorm"),
        ("another activation", "", "prefill", "act", "mlp"),
        ("the cache's order", "", "decode", "v_cache", "self_attn"),
        ("a matrix transposed", "q_proj", "weights", "q", "self_attn.q_proj"),
    ],
)
def test_a_wrong_node_is_found_with_no_names_to_go_by(
    compare, plant, llama, llama_graph, fault, word, stage, tensor, module
):
    first = compare(llama, exports.anonymous(plant(llama_graph, fault, word))).first
    assert (first.stage, first.layer, first.tensor, first.side) == (stage, 1, tensor, "b")
    assert first.module == f"model.layers.1.{module}"


def test_a_finding_names_the_node(compare, plant, llama, llama_graph):
    first = compare(llama, exports.as_openvino(plant(llama_graph, "another activation")), **EXACT).first
    assert (first.names.b, first.module) == ("/model/model/layers.1/mlp/Mul", "model.layers.1.mlp")


def test_a_decoder_with_no_cache_and_a_fused_projection_agrees(compare, tmp_path):
    gpt2 = make_checkpoint(tmp_path / "gpt2", "gpt2", n_layer=2)
    graph = exports.in_int8(exports.export_decoder(gpt2, tmp_path / "gpt2.onnx", cache=False))
    report = compare(gpt2, graph)
    assert report.verdict == "agree", report.summary
    assert {"q", "k", "v", "attn", "act"} <= set(report.coverage.tensors)


@pytest.fixture(scope="module")
def uncached(llama, tmp_path_factory):
    return exports.export_decoder(llama, tmp_path_factory.mktemp("graphs") / "uncached.onnx", cache=False)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_decoder_of_a_fixed_size_agrees(compare, llama, uncached, of_fixed_size, batch):
    report = compare(llama, of_fixed_size(uncached, batch, 12), BATCH)
    assert report.verdict == "agree", report.summary
    assert {"q_rope", "attn", "out", "logits"} <= set(report.coverage.tensors)


def test_a_prompt_past_a_fixed_length_is_refused(compare, llama, uncached, of_fixed_size):
    with pytest.raises(NoVerdict, match="do not fit the 4 positions"):
        compare(llama, of_fixed_size(uncached, 1, 4))


def test_one_graph_is_compared_with_itself_at_another_level(compare, llama, llama_graph):
    a = {"engine": "onnx", "model": str(llama_graph), "optimization": "none", "checkpoint": str(llama)}
    report = compare(a, llama_graph)
    assert (report.verdict, report.coverage.referee) == ("agree", "the built-in decoder")


@pytest.fixture(scope="module")
def without_first_norm(tmp_path_factory):
    """In int8, its first projections multiply the whole numbers of the table itself."""
    folder = tmp_path_factory.mktemp("olmo2")
    model = make_architecture(folder / "model", "olmo2")
    return model, exports.in_int8(exports.export_decoder(model, folder / "olmo2.onnx"))


def test_a_product_of_a_tables_whole_numbers_is_judged(compare, without_first_norm):
    report = compare(*without_first_norm)
    assert report.verdict == "agree", report.summary
    assert {"q", "k", "v", "out"} <= set(report.coverage.tensors)


def test_a_quantised_graph_whose_layers_are_not_made_out_is_not_blamed(
    compare, without_first_norm, monkeypatch
):
    monkeypatch.setattr("bisect_hooks.engines.exported.decoding.find_layers", lambda *arguments: [])
    report = compare(*without_first_norm, optimization="none")
    assert report.verdict == "inconclusive", report.summary
    assert any("layers were not made out" in note.message for note in report.not_checked)
