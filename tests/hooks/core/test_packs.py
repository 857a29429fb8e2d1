import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bisect_hooks.core import trace_writer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.history import History, joinable_steps
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.renaming import Renaming
from bisect_hooks.core.tensorfile import TensorFile, write_tensors
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Output, Request, Rows, Shard, Site

STEPS, PART = 200, "rank-0-part-0.safetensors"
X = np.random.default_rng(0).standard_normal((STEPS + 1, 4), np.float32)


def piece(step, tensor="out", positions=None, **more):
    positions = np.array([step] if positions is None else positions, np.int64)
    return Rows(Site(0, 0, step, 1, tensor), positions, X[positions] + step, **more)


def write(folder, pieces):
    writer = TraceWriter(folder)
    for rows in pieces:
        writer.add(rows)
    writer.finish(Manifest(Description("test"), (Request(0, ((1,),), STEPS),), ((Output((2,) * STEPS),),)))
    return Trace(folder)


def irregular():
    for step in range(STEPS):
        if step != 50:
            yield piece(step, format="bfloat16" if step == 90 else "float32")
        if step == 120:
            yield piece(step, positions=[7, step - 1])
        yield piece(step, "q", [step, 0] if step == 70 else None)
        for rank in (0, 1):
            yield piece(step, "k", shard=Shard(rank, 4 * rank, 8))
        held = np.array([0, 2, step]) if step == 100 else np.arange(max(step - 9, 0), step + 1)
        yield piece(step, "k_cache", [step - 1] if step == 60 else [], held=held)


def as_lists(rows):
    held = None if rows.held is None else rows.held.tolist()
    return rows.site, rows.positions.tolist(), rows.values.tolist(), rows.format, rows.shard, held


@pytest.mark.parametrize("part_bytes", [1 << 20, 3000])
def test_every_piece_comes_back_as_it_was_written(tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(trace_writer, "PART_BYTES", part_bytes)
    trace, by_site = write(tmp_path, irregular()), {}
    for rows in irregular():
        by_site.setdefault(rows.site, []).append(as_lists(rows))
    assert {site: list(map(as_lists, trace.pieces(site))) for site in trace.sites()} == by_site
    assert trace.steps(0, 0, 1, "out") == [step for step in range(STEPS) if step != 50]


@pytest.mark.parametrize("tensor", ["out", "q", "k"])
@pytest.mark.parametrize(("start", "stop"), [(0, STEPS), (40, 130), (120, 121)])
def test_many_steps_read_at_once_are_as_read_one_by_one(tmp_path, tensor, start, stop):
    trace = write(tmp_path, irregular())
    each = list(filter(None, (trace.read(Site(0, 0, step, 1, tensor)) for step in range(start, stop))))
    steps, parts = zip(*trace.read_steps(Site(0, 0, start, 1, tensor), stop))
    assert np.concatenate(steps).tolist() == [rows.site.step for rows in each for _ in rows.positions]
    assert_array_equal(*(np.concatenate([rows.positions for rows in found]) for found in (parts, each)))
    assert_array_equal(*(np.concatenate([rows.values for rows in found]) for found in (parts, each)))


def test_only_a_long_generation_has_packs_and_the_later_version(tmp_path):
    short, long = (write(tmp_path / str(steps), map(piece, range(steps))) for steps in (32, STEPS))
    assert (short.manifest.version, long.manifest.version) == (1, 2)
    assert len(TensorFile(long.path / PART).shapes) == len(TensorFile(short.path / PART).shapes) + 3


def test_a_pack_is_read_under_its_new_name(tmp_path):
    trace = write(tmp_path, map(piece, range(STEPS))).rename(Renaming({"layers.1.out": "attn"}))
    assert trace.names() == {(1, "attn")}
    assert_array_equal(trace.read(Site(0, 0, 150, 1, "attn")).values, X[[150]] + 150)


@pytest.mark.parametrize(
    ("counts", "held"),
    [
        ([1, 2], None),
        ([3, -1], None),
        ([[1, 1]], None),
        ([], None),
        ([1, 1, *[0] * STEPS], None),
        ([1, 1], [[0, 1]]),
        ([1, 1], [[0, 1], [0, 999]]),
        ([1, 1], [[0, 1], [2, 1]]),
    ],
)
def test_a_pack_that_does_not_fit_is_refused(tmp_path, counts, held):
    write(tmp_path, [piece(0)])
    arrays = {"positions": [5, 6], "counts": counts} | ({"held": held} if held else {})
    arrays = {"values": X[:2], **{role: np.array(values, np.int32) for role, values in arrays.items()}}
    write_tensors(tmp_path / PART, {f"0/0/5/1/0/{role}/out": array for role, array in arrays.items()}, {})
    with pytest.raises(Refusal, match="damaged"):
        Trace(tmp_path).read(Site(0, 0, 5, 1, "out"))


def test_steps_that_attend_together_each_see_the_cache_as_it_then_was():
    steps, changed = np.arange(STEPS), [piece(100, "k_cache", [3]), piece(130, "k_cache")]
    history = History(STEPS, [piece(step, "k_rope") for step in range(STEPS)], changed)
    joined = joinable_steps([history], steps, steps)
    together = [
        (rows, state.copy()) for rows, state in history.contexts(steps, steps, X[:STEPS], True, joined)
    ]
    seen = {row: state for rows, state in together for row in rows}
    assert len(together) < 10
    for (row,), state in history.contexts(steps, steps, X[:STEPS]):
        assert_array_equal(seen[row][: row + 1], state[: row + 1])
