import contextlib
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bisect_hooks import Refusal, Site, record, tap
from bisect_hooks.core.trace import Trace

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_the_package_is_light_to_import():
    code = (
        "import sys, bisect_hooks; print('numpy' in sys.modules); from bisect_hooks import *; "
        "print(sorted({'jax', 'torch', 'bisect_cli'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "[]"]


def test_requests_interleave_and_a_failed_step_leaves_nothing(tmp_path):
    with record(tmp_path / "t") as recording:
        first, _, second = (recording.request(prompt) for prompt in ([1, 2], [9], np.array([3])))
        for request, token in ((first, 1), (second, 2), (first, None), (first, 3)):
            with contextlib.suppress(KeyError), request.step() as step:
                tap("logits", np.eye(4)[{1: 1, 2: 2, 3: 3}[token]])
                step.chose(token)
    trace = Trace(tmp_path / "t")
    assert [(r.sequences, trace.fed(r.index, 0)) for r in trace.manifest.requests] == [
        (((1, 2),), (1, 3)),
        (((3,),), (2,)),
    ]
    assert trace.read(Site(0, 0, 1, None, "logits")).positions.tolist() == [2]
    assert trace.output(0, 0).logprobs[0] == pytest.approx(1 - np.log(np.e + 3))


def test_a_sampled_token_is_fed_and_the_likeliest_is_told(tmp_path):
    with record(tmp_path / "t") as recording, recording.request([1]).step() as step:
        tap("logits", np.eye(4)[2])
        step.chose(0, sampled=True)
    trace = Trace(tmp_path / "t")
    assert (trace.fed(0, 0), trace.output(0, 0).tokens) == ((0,), (2,))


def test_padding_chunks_and_spare_slots_are_undone(caught):
    def run():
        tap("out", X, 0)
        tap("k_cache", X, 0)
        for position in (1, 0):
            tap("q", X[:, position : position + 1], 0, positions=[position])

    found = caught(run, [(1, 2), (1,)], positions=[[-1, 0, 1], [-1, -1, 0]])
    for name, expected in {"out": (X[0, 1:], X[1, 2:]), "k_cache": (X[0, :2], X[1, :1])}.items():
        for rows, wanted in zip(found[0, name], expected):
            assert_array_equal(rows, wanted)
    assert_array_equal(found[0, "q"][0], X[0, :2])


def test_another_threads_taps_are_not_heard(caught):
    def run():
        other = threading.Thread(target=tap, args=("out", X[1], 0))
        other.start()
        other.join()
        tap("out", X[0], 0)

    assert_array_equal(caught(run)[0, "out"], X[:1])


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: tap("out", X, 0), r"shape \(2, 3, 4\)"),
        (lambda: tap("out", X[0, :2], 0), "2 rows where the sequence has 3 tokens"),
        (lambda: tap("out", X[0]), "belongs to a layer"),
        (lambda: tap("out", X[0], -1), "Layers count from 0"),
        (lambda: tap("out", (X, None), 0), "needs an array"),
        (lambda: tap("out", X[0], 0, positions=[0]), "one for each row"),
        (lambda: tap("out", X[0], 0, format="half"), "format half"),
    ],
)
def test_a_tap_that_cannot_be_placed_is_refused(caught, run, message):
    with pytest.raises(Refusal, match=message):
        caught(run)


def test_a_recording_that_fails_leaves_the_old_trace_and_no_litter(tmp_path):
    path = tmp_path / "t"
    for token in (5, 6):
        with record(path) as recording, recording.request([1]).step() as step:
            step.chose(token)
    with pytest.raises(Refusal, match="step.chose"), record(path) as recording, recording.request([1]).step():
        pass
    with pytest.raises(Refusal, match="No step"), record(path):
        pass
    with pytest.raises(Refusal, match="token ids"), record(path) as recording:
        recording.request("Hello")
    assert Trace(path).fed(0, 0) == (6,) and list(tmp_path.iterdir()) == [path]


def test_a_folder_that_is_no_trace_is_left_alone(tmp_path):
    for name in ("manifest.json", "index.html"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(Refusal, match="left alone"), record(tmp_path):
        pass
    assert (tmp_path / "manifest.json").read_text() == "mine"
