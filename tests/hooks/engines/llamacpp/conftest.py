import pytest

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.workers.pool import Pool
from tests import ggufs

SHORT = Prompt(token_ids=tuple(range(5, 19)))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return ggufs.checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def healthy(llama):
    return ggufs.make_gguf(llama, llama / "model.gguf")


@pytest.fixture(scope="module")
def pool():
    with Pool(cache=False) as pool:
        yield pool


@pytest.fixture
def compare(pool):
    """A is a GGUF too, or else a checkpoint on the built-in decoder."""

    def run(a, b, prompts=(SHORT,), **settings):
        first = ggufs.side(a) if a.is_file() else {"engine": "jax", "model": str(a)}
        case = Case(Side("a", first), Side("b", ggufs.side(b, **settings)), tuple(prompts), Options(steps=3))
        return compare_in(pool, case)

    return run
