import numpy as np
import pytest

from bisect_cli.errors import CaseError
from bisect_cli.report.views.trace_view import print_trace
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Output, Request, Rows, Site
from tests.report.samples import drawn


@pytest.fixture
def shown(tmp_path):
    writer = TraceWriter(tmp_path)
    for layer in (0, 1):
        for tensor in ("out", "q"):
            prefill = np.array([[3, -3], [3, 3]], np.float32) * (layer + 1)
            writer.add(Rows(Site(0, 0, 0, layer, tensor), np.array([0, 1]), prefill))
    writer.add(Rows(Site(0, 0, 1, 1, "q"), np.array([2]), np.array([[np.nan, 6]], np.float32)))
    outputs = ((Output((8, 9), text="yes\x1b[2J"),),)
    writer.finish(
        Manifest(Description("mine", versions={"lib": "1.2"}), (Request(0, ((5, 6),), 2),), outputs)
    )
    return lambda *where: " ".join(drawn(print_trace, Trace(tmp_path), *where).split())


def test_the_overview_says_what_was_run_and_recorded(shown):
    facts = [
        "TRACE of mine in float32",
        "lib 1.2",
        "Prompt 5 6",
        r"Output yes\x1b[2J",
        "Layers 0-1",
        "Tensors q, out",
    ]
    assert [fact for fact in facts if fact not in shown()] == []


def test_a_layer_lists_its_tensors_in_order_with_their_sizes(shown):
    assert "1 q float32 3 2 6 6 1 1 out float32 2 2 6 6 0" in shown(1)


def test_one_tensor_is_shown_in_each_layer_or_row_by_row(shown):
    assert "0 out float32 2 2 3 3 0 1 out float32 2 2 6 6 0" in shown(None, "out")
    assert "0 0 6 6 0 6 -6 0 1 6 6 0 6 6 1 2 6 6 1 nan 6" in shown(1, "q")


@pytest.mark.parametrize(("where", "said"), [((5,), "layers 0-1"), ((0, "k"), "it has q, out")])
def test_asking_for_what_was_not_recorded_says_what_was(shown, where, said):
    with pytest.raises(CaseError, match=said):
        shown(*where)


def test_a_rerankers_trace_shows_its_texts_its_score_and_its_tensors(tmp_path):
    writer = TraceWriter(tmp_path)
    for name in ("tower:pooler", "tower:output"):
        writer.add(Rows(Site(0, 0, 0, None, name), np.array([0]), np.array([[8.5]], np.float32)))
    request = Request(0, ((5, 6),), 1, texts=({"text": "how many", "pair": "a few\x1b[2J"},))
    outputs = ((Output((0,), text="[PAD]"),),)
    writer.finish(Manifest(Description("mine", gives="score"), (request,), outputs))
    text = " ".join(drawn(print_trace, Trace(tmp_path)).split())
    assert r"Prompt how many | a few\x1b[2J Output score 8.5 Towers 2 tensors: pooler, output" in text
    assert "none" not in text
