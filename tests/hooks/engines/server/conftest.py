import pytest

from benchmarks.accuracy.local import LocalPool
from bisect_cli.case.build import Arguments, build_case
from bisect_cli.compare import compare_in
from tests import ggufs, servers


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return servers.talking_model(tmp_path_factory.mktemp("talking"))


@pytest.fixture(scope="session")
def q8(model):
    return ggufs.make_gguf(model, model / "q8.gguf", "Q8_0")


@pytest.fixture(scope="session")
def pool():
    with LocalPool() as pool:
        yield pool


@pytest.fixture
def run(pool):
    """As the command does it, but with A in this process."""

    def run(a, b=None, prompts=("The capital of France is",), only_a=(), only_b=(), shared=(), **options):
        pool.begin(None)
        arguments = Arguments(str(a), b and str(b), shared, only_a, only_b, list(prompts), options=options)
        return compare_in(pool, build_case(arguments))

    return run
