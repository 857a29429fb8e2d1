import onnx
import pytest

from benchmarks.accuracy import exports, graph_faults
from benchmarks.accuracy.local import LocalPool
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from tests.checkpoints import make_checkpoint

SHORT = (Prompt(token_ids=(5, 17, 33, 9, 64, 21)),)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def llama_graph(llama, tmp_path_factory):
    return exports.export_decoder(llama, tmp_path_factory.mktemp("graphs") / "llama.onnx")


@pytest.fixture(scope="session")
def compare(tmp_path_factory):
    """In this process. A side is a path, or its settings."""

    def run(a, b, prompts=SHORT, **of_b):
        pool.begin(None)
        sides = Side("a", _settings(a)), Side("b", _settings(b) | of_b)
        return compare_in(pool, Case(*sides, tuple(prompts), Options(steps=3)), confirming=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BISECT_CLI_CACHE", str(tmp_path_factory.mktemp("cache")))
        with LocalPool() as pool:
            yield run


@pytest.fixture
def plant(tmp_path):
    def run(graph, fault, word=""):
        """In the last node that could have the fault, and has this word in its name."""
        node = [name for name, _ in graph_faults.places(graph, fault) if word in name][-1]
        return graph_faults.planted(graph, fault, node, tmp_path / "faulty.onnx")

    return run


@pytest.fixture
def of_fixed_size(tmp_path):
    def run(graph, batch, length):
        model = onnx.load(graph)
        for given in model.graph.input:
            for axis, size in zip(given.type.tensor_type.shape.dim, (batch, length)):
                axis.dim_value = size
        onnx.save(model, tmp_path / "fixed.onnx")
        return tmp_path / "fixed.onnx"

    return run


def _settings(side):
    if isinstance(side, dict):
        return side
    engine = {".onnx": "onnx", ".xml": "openvino"}.get(side.suffix, "torch")
    return {"engine": engine, "model": str(side), **({"dtype": "float32"} if engine == "torch" else {})}
