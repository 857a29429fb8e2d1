import gc
import weakref

import numpy as np

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Request, Weight

JOB = Job((Request(0, ((1, 2),), 1),))


class Counting(Engine):
    reads = 0

    def describe(self):
        return Description("mine")

    def run(self, requests, watch, tap):
        return [[(3,)]]

    def weights(self, layer):
        self.reads += 1
        return {"embed": Weight(np.ones((4, 4), np.float32))}


def test_weights_are_read_once_for_several_recordings(tmp_path):
    engine = Counting()
    for name in ("first", "second"):
        record(engine, JOB, tmp_path / name)
        assert list(Trace(tmp_path / name).manifest.weights) == ["embed"]
    assert engine.reads == 1


def test_a_recording_does_not_keep_its_model_in_memory(tmp_path):
    engine = Counting()
    record(engine, JOB, tmp_path / "trace")
    held = weakref.ref(engine)
    del engine
    gc.collect()
    assert held() is None
