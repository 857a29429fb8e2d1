import numpy as np
import pytest

from bisect_cli.bundle.traces import trimmed
from bisect_cli.case.types import Case, Side
from bisect_cli.judge.recorded import Line
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.trace_writer import TraceWriter
from bisect_hooks.core.types import Description, Origin, Output, Request, Rows, Site
from tests.searching.fakes import fault


@pytest.mark.parametrize(("room", "whole"), [(11_000_000, False), (16_000_000, True), (1_000_000, False)])
def test_a_long_trace_is_cut_to_its_room_and_keeps_the_culprits_row(tmp_path, room, whole):
    """The shapes are those of a model of 30 layers and 192 key channels, at 4,096 tokens."""
    prompt, writer = (1,) * 4096, TraceWriter(tmp_path / "whole")
    for layer in range(30):
        for tensor, width in (("out", 16), *((("k_rope", 192), ("v", 192)) if layer in (6, 7) else ())):
            values = np.ones((4096, width), np.float32)
            writer.add(Rows(Site(0, 0, 0, layer, tensor), np.arange(4096), values, sketch=tensor == "out"))
    origins = {
        "embed": Origin("embed", "/home/someone/model.py:1"),
        "logits": Origin("", r"C:\Users\someone\m.py"),
    }
    request = Request(0, (prompt,), 1, texts=("ls /home/someone",))
    writer.finish(Manifest(Description("jax", origins=origins), (request,), ((Output((2,)),),)))

    culprit, case = fault(layer=7, position=3000), Case(Side("a"), Side("b"))
    files = trimmed(Trace(tmp_path / "whole"), Line(0, 0, 0, prompt), culprit, case, room)
    assert sum(map(len, files.values())) < room and b"someone" not in files["manifest.json"]
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    trace = Trace(tmp_path)
    assert trace.request(0).texts == (None,)  # not another text than its tokens came from
    positions = trace.read(Site(0, 0, 0, 7, "v")).positions
    assert trace.layers() == [7] and len(trace.sites(sketch=True)) == 30
    assert 3000 in positions and (len(positions) == 4096) == whole
