import pytest

from benchmarks.fuzz import Samples


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BISECT_CLI_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield Samples(tmp_path_factory.mktemp("samples"))
