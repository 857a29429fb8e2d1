import shutil

import onnx
import pytest

from benchmarks.accuracy import exports
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.errors import NoVerdict
from tests.checkpoints import make_checkpoint


def test_a_graph_or_its_folder_chooses_the_engine(llama, llama_graph, tmp_path):
    shutil.copy(llama_graph, tmp_path)
    shutil.copy(llama / "config.json", tmp_path)
    for model, engine in (
        (llama_graph, "onnx"),
        (tmp_path, "onnx"),
        (exports.as_openvino(llama_graph), "openvino"),
    ):
        assert build_case(Arguments(llama, model)).b.settings["engine"] == engine


@pytest.mark.parametrize("convert", [exports.with_external_data, exports.as_openvino])
def test_weights_that_are_links_as_in_the_hubs_cache_are_read(compare, llama, llama_graph, tmp_path, convert):
    graph = convert(llama_graph)
    for file in graph.parent.glob(f"{graph.stem}.*"):
        (tmp_path / file.name).symlink_to(file)
    assert compare(llama, tmp_path / graph.name, dtype="float32").verdict == "agree"


def test_a_borrowed_config_does_not_hide_another_model(compare, llama_graph, tmp_path):
    with pytest.raises(NoVerdict, match="3 layers of width 64 against 2"):
        compare(make_checkpoint(tmp_path / "deeper", num_hidden_layers=3), llama_graph)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"provider": "abacus"}, "no provider abacus"),
        ({"dtype": "float16"}, "computes in float32"),
        ({"engine": "openvino", "device": "abacus"}, "no device ABACUS"),
        ({"engine": "openvino", "properties.ABACUS": 1}, "cannot compile.*ABACUS"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(compare, llama, llama_graph, settings, words):
    with pytest.raises(NoVerdict, match=words):
        compare(llama, llama_graph, **settings)


def test_a_file_that_is_cut_short_is_refused(compare, llama, llama_graph, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(llama_graph.read_bytes()[:5000])
    with pytest.raises(NoVerdict, match="cut short"):
        compare(llama, tmp_path / "cut.onnx")


@pytest.mark.parametrize("convert", [exports.with_external_data, exports.as_openvino])
def test_a_graph_without_its_weights_is_refused(compare, llama, llama_graph, tmp_path, convert):
    graph = convert(llama_graph)
    with pytest.raises(NoVerdict, match="beside it"):
        compare(llama, shutil.copy(graph, tmp_path / graph.name))


def test_weights_outside_the_graphs_folder_are_not_read(compare, llama, llama_graph, tmp_path):
    model = onnx.load(exports.with_external_data(llama_graph), load_external_data=False)
    next(tensor for tensor in model.graph.initializer if tensor.external_data).external_data[
        0
    ].value = "../other"
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(NoVerdict, match="outside its own folder"):
        compare(llama, tmp_path / "model.onnx")


def test_an_input_that_is_not_known_is_named(compare, llama, llama_graph, tmp_path):
    model = onnx.load(llama_graph)
    model.graph.input.append(onnx.helper.make_tensor_value_info("speaker", onnx.TensorProto.FLOAT, [1]))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(NoVerdict, match="cannot fill: speaker"):
        compare(llama, tmp_path / "model.onnx")
