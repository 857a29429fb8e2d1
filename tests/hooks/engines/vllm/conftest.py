import os
from pathlib import Path


def pytest_collection_modifyitems(config, items):
    """vLLM's only CPU build is a community one, 2 GB and slow to start, so its tests wait for BISECT_TEST_VLLM=1."""
    if os.environ.get("BISECT_TEST_VLLM") != "1":
        here = Path(__file__).parent
        waiting = [
            item for item in items if item.path.parent == here and item.get_closest_marker("environment")
        ]
        config.hook.pytest_deselected(items=waiting)
        items[:] = [item for item in items if item not in waiting]
