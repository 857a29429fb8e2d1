import functools
import itertools

import pytest

from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.trace import Trace
from tests.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's checkpoint, made once."""
    return functools.cache(lambda family: make_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def load_torch():
    from bisect_hooks.engines.torch.engine import load

    return lambda model, **settings: load({"model": str(model), "dtype": "float32", **settings})


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def run(engine, *requests, **job):
        folder = tmp_path / f"trace{next(numbers)}"
        record(engine, Job(requests, **job), folder)
        return Trace(folder)

    return run
