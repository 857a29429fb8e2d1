import hashlib
import json

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from bisect_hooks.core import trace_writer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import bfloat16_bits, round_to
from bisect_hooks.core.history import History
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.tap import Recorder
from bisect_hooks.core.tensorfile import write_tensors
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Output, Request, Shard, Site, Watch

REQUESTS = (Request(0, ((1, 2, 3, 4, 5, 6),), 3), Request(7, ((1, 2), (3, 4, 5)), 3))
X = np.random.default_rng(0).standard_normal((8, 4), np.float32)
OUT, PART = Site(0, 0, 0, 1, "out"), "rank-0-part-0.safetensors"


def write(folder, offers, watch=None, rank=0, ranks=1):
    writer, watch = TraceWriter(folder, rank, ranks), watch or Watch()
    recorder = Recorder(writer, REQUESTS, watch)
    for site, positions, values, *more in offers:
        recorder(site, np.array(positions), values, **(more[0] if more else {}))
    outputs = tuple(tuple(Output((r.index, n, 9)) for n in range(len(r.sequences))) for r in REQUESTS)
    writer.finish(Manifest(Description("test"), REQUESTS, outputs, watch=watch, rank=rank))
    return folder


def test_only_chosen_rows_are_kept_and_the_sketch_is_as_the_manual_says(tmp_path):
    offers = [(OUT._replace(tensor=name), range(6), X[:6]) for name in ("v", "out")]
    trace = Trace(write(tmp_path, offers, Watch(positions=(2,), sketch=("out",))))
    assert trace.read(OUT).positions.tolist() == [2, 5]
    assert_array_equal(trace.read(OUT).values, X[[2, 5]])
    assert_array_equal(trace.read(OUT._replace(tensor="v")).values, X[:6])
    bits = "".join(f"{byte:08b}" for byte in hashlib.shake_128(b"bisect-cli").digest(8))
    matrix = np.array([0.25 if bit == "1" else -0.25 for bit in bits]).reshape(4, 16)
    assert_allclose(trace.read(OUT, sketch=True).values, X[:6] @ matrix, atol=1e-6)


def test_a_second_request_and_its_batch_keep_their_own_rows(tmp_path):
    second = Site(7, 1, 2, None, "a/name with.anything")
    trace = Trace(write(tmp_path, [(OUT, [0], X[:1]), (second, [4], X[1:2])]))
    assert_array_equal(trace.read(second).values, X[1:2])
    assert trace.read(second._replace(sequence=0)) is None and trace.fed(7, 1) == (7, 1, 9)


def test_chunks_in_any_order_and_in_several_parts_are_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_writer, "PART_BYTES", 1)
    trace = Trace(write(tmp_path, [(OUT, [4, 5], X[4:6]), (OUT, range(4), X[:4])]))
    assert len(trace.manifest.parts) == 2
    assert_array_equal(trace.read(OUT).values, X[:6])


def test_the_shards_of_all_ranks_are_joined_and_a_missing_rank_is_named(tmp_path):
    for rank in (0, 1):
        shard = {"shard": Shard(rank, 2 * rank, 4)}
        write(tmp_path, [(OUT, range(6), X[:6, 2 * rank : 2 * rank + 2], shard)], rank=rank, ranks=2)
    assert_array_equal(Trace(tmp_path).read(OUT).values, X[:6])
    (tmp_path / "manifest-1.json").unlink()
    with pytest.raises(Refusal, match="rank 1 of 2"):
        Trace(tmp_path)


def test_bfloat16_and_a_narrower_format_survive(tmp_path):
    q = OUT._replace(tensor="q")
    trace = Trace(write(tmp_path, [(OUT, [0], bfloat16_bits(X[:1])), (q, [0], X[:1], {"format": "int8/4"})]))
    assert (trace.read(OUT).format, trace.read(q).format) == ("bfloat16", "int8/4")
    assert_array_equal(trace.read(OUT).values, round_to(X[:1], "bfloat16"))


def test_a_part_is_a_true_safetensors_file(tmp_path):
    arrays = safetensors.numpy.load_file(write(tmp_path, [(OUT, [0], X[:1].astype(np.float16))]) / PART)
    assert_array_equal(arrays["0/0/0/1/0/values/out"], X[:1].astype(np.float16))


def test_a_cache_is_stored_only_where_it_changed(tmp_path):
    later = X[:7].copy()
    later[3] *= -1
    key, cache = OUT._replace(tensor="k_rope"), OUT._replace(tensor="k_cache")
    offers = [(key, range(6), X[:6]), (cache, range(6), X[:6])]
    offers += [(key._replace(step=1), [6], X[6:7]), (cache._replace(step=1), range(2, 7), later[2:])]
    trace = Trace(write(tmp_path, offers))
    first, second = (trace.read(cache._replace(step=step)) for step in (0, 1))
    assert (first.positions.tolist(), second.positions.tolist()) == ([], [3])
    assert second.held.tolist() == [2, 3, 4, 5, 6]
    history = History.read(trace, 0, 0, 1, "k_rope", "k_cache")
    assert_array_equal(history.at(0)[:6], X[:6])
    assert_array_equal(history.at(1)[:7], later)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"format": "other"}, '"format"'),
        ({"parts": ["../elsewhere"]}, "outside its folder"),
        ({"parts": ["gone"]}, "gone is missing"),
        ({"outputs": []}, "one list of outputs"),
        ({"requests": "none"}, "requests has a value of the wrong type"),
        ({"description": {"engine": "x", "dtype": "half"}}, "no number format"),
        ({"description": {"engine": "x", "attention_inputs": "half"}}, "no number format"),
        ({"description": {"engine": "x", "split_sums": -1}}, "split_sums is not between"),
        ({"description": {"engine": "x", "approximation": 1.0}}, "approximation is not between"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, change, message):
    path = write(tmp_path, [(OUT, [0], X[:1])]) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Refusal, match=message):
        Trace(tmp_path)


@pytest.mark.parametrize("name", ["manifest.json", PART])
@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_file_cut_short_is_refused(tmp_path, name, kept):
    path = write(tmp_path, [(OUT, [0], X[:1])]) / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(Refusal, match="damaged"):
        Trace(tmp_path)


@pytest.mark.parametrize(
    ("at", "values", "positions"),
    [
        ("0/0/0/1/0", X[:2], [0]),
        ("0/0/0/1/0", X[0], [0, 1, 2, 3]),
        ("0/0/0/1/0", X[:1], [99]),
        ("0/0/0/1/0", X[:1].astype(np.int8), [0]),
        ("0/0/3/1/0", X[:1], [0]),
        ("1/0/0/1/0", X[:1], [0]),
    ],
)
def test_arrays_that_do_not_fit_are_refused(tmp_path, at, values, positions):
    arrays = {f"{at}/values/out": values, f"{at}/positions/out": np.array(positions, np.int32)}
    write_tensors(write(tmp_path, [(OUT, [0], X[:1])]) / PART, arrays, {})
    with pytest.raises(Refusal, match="damaged"):
        Trace(tmp_path).read(OUT)
