"""An exported ViT, on the model's own processor."""

import pytest
import torch
import transformers

from benchmarks.accuracy import exports
from bisect_cli.case.types import Prompt
from bisect_cli.errors import NoVerdict
from tests.media import image_at


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **sizes, image_size=32, patch_size=8, num_labels=5, initializer_range=0.12
    )
    model = transformers.ViTForImageClassification(config)
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def graph(vit, tmp_path_factory):
    return exports.export_image_encoder(vit, tmp_path_factory.mktemp("graphs") / "vit.onnx")


@pytest.fixture
def asked(tmp_path):
    return [Prompt(text="", media=(image_at(tmp_path / "picture.png"),))]


@pytest.mark.parametrize(
    ("convert", "settings"),
    [(exports.anonymous, {}), (exports.in_float16, {}), (exports.as_openvino, {"dtype": "float32"})],
)
def test_a_healthy_graph_agrees_in_every_layer(compare, vit, graph, asked, convert, settings):
    report = compare(vit, convert(graph), asked, **settings)
    assert report.summary.startswith("AGREES: "), report.summary
    assert list(report.coverage.towers.values()) == [2]


def test_a_wrong_node_is_put_on_its_layer(compare, vit, graph, asked, plant):
    first = compare(vit, plant(graph, "another activation"), asked).first
    assert (first.side, first.layer) == ("b", 1)


def test_a_text_is_refused(compare, graph):
    with pytest.raises(NoVerdict, match="Give it --image"):
        compare(graph, graph, [Prompt(token_ids=(1, 2))], optimization="none")
