import itertools

import pytest

import bisect_hooks
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Site


@pytest.fixture
def caught(tmp_path):
    """Records one prefill, and gives its tensors by (layer, name) as [sequence][position, channel]."""
    numbers = itertools.count()

    def caught(run, prompts=((1, 2, 3),), positions=None, **options):
        path = tmp_path / f"trace{next(numbers)}"
        with (
            bisect_hooks.record(path, **options) as recording,
            recording.request(prompts).step(positions) as step,
        ):
            run()
            step.chose([0] * len(prompts))
        trace = caught.trace = Trace(path)
        return {
            site[3:]: [trace.read(Site(0, n, *site[2:])).values for n in range(len(prompts))]
            for site in trace.sites()
        }

    return caught
