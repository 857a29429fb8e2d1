import pytest

import bisect_hooks.engines
from tests.workers.toys import ENGINES


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache for each test, and the toy engine here and in every process started from here."""
    root = tmp_path_factory.mktemp("my cache")
    monkeypatch.setenv("BISECT_CLI_CACHE", str(root))
    monkeypatch.setenv("PYTHONPATH", str(ENGINES))
    monkeypatch.setattr(bisect_hooks.engines, "__path__", [*bisect_hooks.engines.__path__, str(ENGINES)])
    return root
