import json
import shutil

import pytest
import torch
import transformers

from benchmarks.accuracy import exports
from benchmarks.accuracy.architectures import make_architecture
from bisect_cli.case.types import Prompt
from bisect_hooks.engines.onnx.engine import OnnxRuntime

BATCH = (Prompt(token_ids=(5, 17, 33, 9, 64, 21), batch="one"), Prompt(token_ids=(40, 7, 90), batch="one"))
EXACT = {"engine": "openvino", "dtype": "float32"}
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


def make_bert(folder, kind, **config):
    torch.manual_seed(0)
    model = kind(transformers.BertConfig(**SIZES, num_attention_heads=4, initializer_range=0.12, **config))
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """An embedding model that takes the mean."""
    folder = make_bert(tmp_path_factory.mktemp("bert"), transformers.BertModel)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    (folder / "modules.json").write_text(json.dumps([{"type": "models.Pooling", "path": "1_Pooling"}]))
    return folder


@pytest.fixture(scope="module")
def graph(bert, tmp_path_factory):
    return exports.export_encoder(bert, tmp_path_factory.mktemp("graphs") / "bert.onnx")


@pytest.mark.parametrize(
    ("convert", "settings"),
    [
        (exports.anonymous, {}),
        (exports.in_float16, {}),
        (exports.in_int8, {}),
        (lambda path: exports.fused(path, "bert", 4, 64), {}),
        (exports.as_openvino, EXACT),
    ],
)
def test_a_healthy_graph_agrees_and_every_weight_finds_its_module(compare, bert, graph, convert, settings):
    report = compare(bert, convert(graph), BATCH, **settings)
    assert (report.verdict, report.output) == ("agree", "embedding"), report.summary
    assert report.coverage.weights == 37
    assert any(note.kind == "borrowed" and "pooling" in note.message for note in report.not_checked)


@pytest.mark.parametrize(
    ("fault", "word", "module"),
    [
        ("a norm's epsilon", "attention", "attention.output.LayerNorm"),
        ("another activation", "", "intermediate.intermediate_act_fn"),
        ("the mask left out", "", "attention.self"),
        ("a matrix transposed", "key", "attention.self.key"),
    ],
)
def test_a_wrong_node_is_found_with_no_names_to_go_by(compare, plant, bert, graph, fault, word, module):
    report = compare(bert, exports.anonymous(plant(graph, fault, word)), BATCH)
    assert [(found.module, found.side) for found in report.findings] == [(f"encoder.layer.1.{module}", "b")]


@pytest.mark.parametrize("batch", [1, 3])
def test_an_encoder_of_a_fixed_size_agrees(compare, bert, graph, of_fixed_size, batch):
    report = compare(bert, of_fixed_size(graph, batch, 12), BATCH)
    assert report.verdict == "agree", report.summary
    assert ("batch" in [note.kind for note in report.not_checked]) == (batch == 1)


def test_a_graph_on_fixed_grids_is_judged_coarsely_and_says_so(compare, plant, bert, graph):
    report = compare(bert, exports.on_fixed_grids(plant(graph, "a matrix transposed", "key")))
    assert report.first.module == "encoder.layer.1.attention.self.key"
    assert "activations" in [note.kind for note in report.not_checked]


def test_two_graphs_are_refereed_by_their_checkpoint(compare, plant, bert, graph):
    a = {"engine": "onnx", "model": str(graph), "checkpoint": str(bert)}
    first = compare(a, plant(graph, "a norm's epsilon")).first
    assert first.module == "encoder.layer.1.output.LayerNorm"
    assert first.names.b == "/model/encoder/layer.1/output/LayerNorm/LayerNormalization"


def test_a_fault_that_exposing_hides_is_no_agreement(compare, plant, bert, graph, tmp_path, monkeypatch):
    """The untouched file is run by its path, so another file there stands for a fusion that goes wrong."""
    faulty, path = plant(graph, "another activation"), shutil.copy(graph, tmp_path / "model.onnx")
    load = OnnxRuntime.__init__

    def load_then_replace(self, settings):
        load(self, settings)
        shutil.copy(faulty, path)

    monkeypatch.setattr(OnnxRuntime, "__init__", load_then_replace)
    report = compare(bert, path)
    assert (report.verdict, [note.kind for note in report.warnings]) == ("diverge", ["watching"])


def test_a_reranker_gets_the_types_of_a_pair(compare, tmp_path):
    folder = make_bert(tmp_path / "ranker", transformers.BertForSequenceClassification, num_labels=1)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "where", "is", "it", "here"]
    transformers.BertTokenizer({word: id for id, word in enumerate(words)}).save_pretrained(folder)
    graph = exports.export_encoder(folder, tmp_path / "ranker.onnx")
    report = compare(folder, graph, [Prompt(text="where is it", pair="it is here")])
    assert (report.verdict, report.output) == ("agree", "score"), report.summary
    assert report.requests[0].a.text[:10] == report.requests[0].b.text[:10]


def test_a_classifier_whose_logits_cancel_agrees_in_float16(compare, tmp_path):

    ids = (5, 17, 33, 9)
    folder = make_architecture(tmp_path / "model", "roberta", auto_class="AutoModelForSequenceClassification")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        head = model.classifier.out_proj
        inputs = []
        head.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0][0]))
        logits = model(torch.tensor([ids])).logits[0]
        head.weight -= torch.outer(logits - 0.005, inputs[0] / inputs[0].square().sum())
    model.save_pretrained(folder)
    graph = exports.in_float16(exports.export_encoder(folder, tmp_path / "roberta.onnx"))
    report = compare(folder, graph, [Prompt(token_ids=ids)])
    assert report.verdict == "agree", report.summary
