"""Traces of several ranks, made here from whole recordings. `test_launches.py` has the real processes."""

import dataclasses
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.recording.one_side import _record_rank
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Output, Request, Rows, Shard, Site
from bisect_hooks.engines.jax.engine import load

REQUEST = Request(0, ((5, 17, 33, 9, 64, 21),), 3, ((7, 8, 9),))
SHARDED = ("q", "k", "v", "q_rope", "k_rope", "k_cache", "v_cache", "attn", "gate", "up", "act")


@pytest.fixture(scope="module")
def healthy(lab, tmp_path_factory):
    settings, folder = lab.side("a", {}).settings, tmp_path_factory.mktemp("healthy")
    record(load(settings), Job((REQUEST,), settings=settings), folder)
    return Trace(folder)


def spread(whole, folder, ranks, tensor=None, factors=None, launch="one", settings=None):
    """`factors` multiply, by rank, what it holds of layer 2's `tensor`."""
    for rank in range(ranks):
        writer = TraceWriter(folder, rank, ranks, launch)
        for site in whole.sites():
            for rows in whole.pieces(site):
                values, shard = rows.values, None
                if site.tensor in SHARDED:
                    width = values.shape[1]
                    shard = Shard(rank, rank * width // ranks, width)
                    values = values[:, shard.start : (rank + 1) * width // ranks]
                factor = factors.get(rank, 1) if site[3:] == (2, tensor) else 1
                writer.add(dataclasses.replace(rows, values=values * factor, shard=shard))
        writer.finish(dataclasses.replace(whole.manifest, settings=settings or whole.manifest.settings))
    return folder


def blamed(report):
    return report.first.layer, report.first.tensor, report.first.side, report.first.rank


def test_healthy_ranks_agree(lab, healthy, tmp_path):
    assert lab.run(healthy.path, spread(healthy, tmp_path, 4), prompts=(), steps=3).verdict == "agree"


@pytest.mark.parametrize(
    ("ranks", "factors", "wrong"),
    [(2, {1: 1.1}, 1), (2, {0: 1.1}, 0), (4, {2: float("nan")}, 2), (2, {0: 0.6, 1: 1.5}, None)],
)
def test_a_replica_that_departs_is_the_one_finding(lab, healthy, tmp_path, ranks, factors, wrong):
    report = lab.run(healthy.path, spread(healthy, tmp_path, ranks, "mlp_norm", factors), prompts=(), steps=3)
    assert (blamed(report), len(report.findings)) == ((2, "mlp_norm", "b", wrong), 1)
    assert report.first.causes[0].kind == "replicas"


def test_causes_are_tested_on_the_wrong_replica_of_either_side(lab, healthy, tmp_path):
    report = lab.run(spread(healthy, tmp_path, 2, "attn_out", {1: 1.1}), healthy.path, prompts=(), steps=3)
    assert blamed(report) == (2, "attn_out", "a", 1)
    assert [cause.kind for cause in report.first.causes] == ["replicas", "scale"]


def test_a_healthy_replica_is_not_carried_into_a_model_as_if_it_were_the_fault(lab, healthy, tmp_path):
    b = spread(healthy, tmp_path, 2, "attn_out", {1: 1.1})
    report = lab.run(None, b, prompts=(), steps=3, confirming=True)
    assert (report.first.rank, report.confirmation) == (1, [])


def test_without_a_referee_the_other_side_tells_which_replica_is_wrong(lab, healthy, tmp_path):
    away = {"model": str(tmp_path / "elsewhere")}
    a = spread(healthy, tmp_path / "a", 1, settings=away)
    b = spread(healthy, tmp_path / "b", 2, "out", {0: 1.1}, settings=away)
    report = lab.run(a, b, prompts=(), steps=3)
    assert (blamed(report), len(report.findings)) == ((2, "out", "b", 0), 1)


@pytest.mark.parametrize(("channels", "wrong"), [("72:", 3), (":24", 0), (":48", None)])
def test_a_wrong_shard_names_its_rank_only_when_it_is_the_only_one(lab, healthy, tmp_path, channels, wrong):
    patch = lab.tap(
        ("name == 'layers.2.up'", f"np.array(x) * (1 + np.isin(range(96), range(96)[{channels}]))")
    )
    record(load(lab.side("b", {"patch": patch}).settings), Job((REQUEST,)), tmp_path / "whole")
    report = lab.run(healthy.path, spread(Trace(tmp_path / "whole"), tmp_path / "b", 4), prompts=(), steps=3)
    assert blamed(report) == (2, "up", "b", wrong)


@pytest.mark.parametrize("name", ["manifest-1.json", "rank-1-part-0.safetensors"])
def test_a_file_of_an_earlier_launch_is_refused(healthy, tmp_path, name):
    old, new = (spread(healthy, tmp_path / launch, 2, launch=launch) for launch in ("old", "new"))
    shutil.copy(old / name, new)
    with pytest.raises(Refusal, match="from another run"):
        Trace(new)


def test_the_first_rank_is_missed_like_any_other(healthy, tmp_path):
    (spread(healthy, tmp_path, 2) / "manifest.json").unlink()
    with pytest.raises(Refusal, match="lacks the part of rank 0"):
        Trace(tmp_path)


class Rank:
    """Stands for a rank's runner, in a thread."""

    def __init__(self, rank, words, barrier, fails):
        self.rank, self.words, self.barrier, self.fails = rank, words, barrier, fails

    def exchange(self, word):
        self.words[self.rank] = word
        self.barrier.wait()
        words = list(self.words)
        self.barrier.wait()
        return words

    def record_into(self, job, folder):
        writer = TraceWriter(folder, self.rank, len(self.words), job.launch)
        rows = Rows(Site(0, 0, 0, None, "embed"), np.arange(2), np.ones((2, 4), np.float32))
        writer.add(rows)
        self.barrier.wait()
        if self.fails:
            raise NoVerdict("crashed")
        writer.finish(Manifest(Description("test"), job.requests, ((Output((1, 2, 3)),),)))


def launch(out, ranks, failing=None, requests=None):
    """What each rank raised."""
    words, barrier = [""] * ranks, threading.Barrier(ranks, timeout=60)

    def run(rank):
        job = Job((requests[rank] if requests else REQUEST,))
        with tempfile.TemporaryDirectory(dir=out.parent) as beside:
            try:
                _record_rank(Rank(rank, words, barrier, rank == failing), job, out, Path(beside))
            except NoVerdict:
                barrier.abort()
                raise

    with ThreadPoolExecutor(ranks) as threads:
        return [future.exception() for future in [threads.submit(run, rank) for rank in range(ranks)]]


def test_a_launch_replaces_the_whole_of_an_earlier_one(tmp_path):
    assert launch(tmp_path / "b", 3) + launch(tmp_path / "b", 2) == [None] * 5
    assert Trace(tmp_path / "b").manifest.ranks == 2
    assert len(list(tmp_path.rglob("*"))) == 5  # the folder, and each rank's manifest and part


def test_a_launch_in_which_one_rank_fails_leaves_the_earlier_trace_as_it_was(tmp_path):
    launch(tmp_path / "b", 2)
    before = {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")}
    assert all(launch(tmp_path / "b", 2, failing=1))
    assert {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_ranks_that_were_given_different_prompts_all_refuse(tmp_path):
    errors = launch(tmp_path / "b", 2, requests=[REQUEST, dataclasses.replace(REQUEST, sequences=((1, 2),))])
    assert [type(error) for error in errors] == [CaseError] * 2
    assert not list(tmp_path.iterdir())
