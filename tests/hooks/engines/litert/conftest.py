import pytest

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.workers.pool import Pool

SHORT = Prompt(token_ids=tuple(range(5, 12)))


@pytest.fixture(scope="module")
def pool():
    with Pool(cache=False) as pool:
        yield pool


@pytest.fixture
def compare(pool):
    def run(a, b, prompt=SHORT, steps=3):
        return compare_in(pool, Case(Side("a", a), Side("b", b), (prompt,), Options(steps=steps)))

    return run
