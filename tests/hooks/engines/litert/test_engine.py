from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from bisect_cli.case.types import Prompt
from bisect_hooks.core.formats import round_to, widen
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.decoder.rope import frequencies
from bisect_hooks.engines.litert.engine import load
from bisect_hooks.engines.litert.model import length_of
from tests.conformance import check_engine
from tests.tflites import GEMMA, GEMMA3, INT4, INT8, LLAMA, MISTAKES, Copy, mistaken, side, source


@pytest.mark.parametrize("file", [GEMMA, LLAMA], ids=["gemma", "llama"])
def test_the_engine_conforms_and_leaves_the_file_alone(pool, file):
    before = file.read_bytes()
    report = check_engine(side(file), source(file)["model"], pool=pool, watched_atol=1e-5)
    assert report.coverage.weights == 21
    assert file.read_bytes() == before


@pytest.mark.parametrize("file", [GEMMA, LLAMA, GEMMA3], ids=["gemma", "llama", "gemma3"])
def test_the_spec_read_off_the_graph_is_the_checkpoints(file):
    own, true = load(side(file)).spec(), Checkpoint(Path(source(file)["model"])).spec
    assert own.embed_scale == pytest.approx(true.embed_scale)
    unknowable = {key: getattr(true, key) for key in ("family", "context", "tied", "embed_scale")}
    assert replace(own, **unknowable) == true


def test_a_separate_embedder_is_run_and_its_table_is_compared(compare):
    report = compare(source(GEMMA3), side(GEMMA3), Prompt(token_ids=tuple(range(5, 30))))
    assert report.verdict == "agree", report.summary
    table = Checkpoint(Path(source(GEMMA3)["model"])).weights(None)["embed"].values
    np.testing.assert_array_equal(load(side(GEMMA3)).weights(None)["embed"].values, widen(table))


def test_scaled_frequencies_are_reproduced_whatever_made_them(tmp_path):
    copy, scaled = Copy(LLAMA), 5e4 ** -(np.arange(8) / 8) / [1, 1, 1, 1.7, 5, 8, 8, 8]
    for stored in copy.constants([1, 5e4**-0.125]):
        stored[:] = scaled
    rope = load(side(copy.save(tmp_path / "scaled.tflite"))).spec().layers[0].rope
    np.testing.assert_allclose(frequencies(rope, 10), scaled, rtol=1e-6)


def test_an_operator_that_we_do_not_know_is_listed_and_not_guessed(tmp_path):
    copy = Copy(LLAMA)
    for code in copy.model.parsed.operatorCodes:
        if code.builtinCode == schema.BuiltinOperator.LOGISTIC:
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.TANH
    assert load(side(copy.save(tmp_path / "odd.tflite"))).spec().unsupported == ("this activation function",)


@pytest.mark.parametrize(
    ("count", "lengths"),
    [(0, []), (3, [4]), (5, [16]), (19, [16, 4]), (40, [16, 16, 16]), (47, [16, 16, 16])],
)
def test_a_prompt_takes_the_shortest_signatures_that_hold_it(count, lengths):
    assert [length_of(signature) for signature, _, _ in Copy(GEMMA).model.prefill_plan(count)] == lengths


def test_padding_is_never_written_past_the_caches_end():
    model = Copy(GEMMA).model
    model.slots = 38
    assert [length_of(signature) for signature, _, _ in model.prefill_plan(37)] == [16, 16, 4, 1]


def test_a_prompt_over_several_signatures_agrees_with_its_cache(compare):
    report = compare(source(GEMMA), side(GEMMA), Prompt(token_ids=tuple(range(5, 41))))
    assert report.verdict == "agree", report.summary
    assert report.coverage.cache


def test_with_no_checkpoint_the_referee_works_from_the_graph(compare):
    report = compare(side(LLAMA), side(LLAMA, inline_composites=True))
    assert report.verdict == "agree", report.summary
    assert report.coverage.referee == "the built-in decoder"
    assert any("odml.rms_norm" in note.message for note in report.not_checked if note.kind == "inlined")


def test_forced_float16_on_the_cpu_rounds_and_agrees(compare):
    report = compare(source(GEMMA), side(GEMMA, precision="float16"), Prompt(token_ids=tuple(range(5, 41))))
    assert report.verdict == "agree", report.summary
    assert report.impact.kl > 1e-10  # float32 gives 1e-13


@pytest.mark.parametrize(("file", "format"), [(INT8, "int8/row"), (INT4, "int4/32")], ids=["int8", "int4"])
def test_quantised_kernels_are_held_to_their_own_weights_and_input_grid(compare, file, format):
    up = load(side(file)).weights(0)["up"]
    assert (up.format, up.input_format) == (format, "uint8/row")
    report = compare(source(file), side(file))
    assert report.verdict == "agree", report.summary


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("blocks across rows", "weights whose scales are neither by row nor by blocks of a row"),
        ("several axes", "weights whose scales are neither by row nor by blocks of a row"),
        ("no data", "weights that are outside the file or computed"),
    ],
)
def test_a_weight_that_cannot_be_read_is_named_and_the_others_are_given(tmp_path, change, reason):
    copy = Copy(INT4)
    tensor = copy.model.decode.graph.tensors[copy.model.decode.linears[0, "up"].inputs[1]]
    grid = tensor.quantization
    if change == "blocks across rows":
        grid.details.blockShape = [2, 16]
    elif change == "several axes":
        grid.details = schema.MultiAxisQuantizationT(grid.details.scales, -1, 32, [0, 1])
        grid.detailsType = schema.QuantizationDetails.MultiAxisQuantization
    else:
        tensor.buffer = 0
    engine, whole = load(side(copy.save(tmp_path / "odd.tflite"))), load(side(INT4)).weights(0)
    assert engine.spec().unsupported == (reason,)
    assert whole.keys() - engine.weights(0).keys() == {"up"}
    np.testing.assert_array_equal(engine.weights(0)["gate"].values, whole["gate"].values)


def test_a_grid_with_a_zero_point_spans_the_row_and_zero():
    rows = np.array([[-1, 0.4, 254], [2.2, 100.9, 510]], np.float32)
    assert round_to(rows, "uint8/row").tolist() == [[-1, 0, 254], [2, 100, 510]]


@pytest.mark.parametrize("name", ["nibbles swapped", "1 not added", "RoPE base"])
def test_a_converters_mistake_is_placed_and_named(compare, tmp_path, name):
    file, _, place = MISTAKES[name]
    report = compare(source(file), side(mistaken(name, tmp_path)))
    assert (report.first.stage, report.first.layer, report.first.tensor) == place
    assert report.causes
