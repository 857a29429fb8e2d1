from pathlib import Path

import pytest

from bisect_cli.workers.pool import Pool
from tests.batched_engines import wait_for_switch


def pytest_collection_modifyitems(config, items):
    wait_for_switch("BISECT_TEST_SGLANG", Path(__file__).parent, config, items)


@pytest.fixture(scope="class")
def pool():
    with Pool(cache=False) as pool:
        yield pool
