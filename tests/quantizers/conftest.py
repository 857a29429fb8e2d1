from pathlib import Path

from tests.batched_engines import wait_for_switch


def pytest_collection_modifyitems(config, items):
    wait_for_switch("BISECT_TEST_QUANTIZERS", Path(__file__).parent, config, items)
