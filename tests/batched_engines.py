"""What the tests of the vllm and sglang engines share."""

import os

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import Request, Site, Watch

LLAMA = {"num_hidden_layers": 2, "head_dim": 32, "architectures": ["LlamaForCausalLM"]}


def wait_for_switch(variable, folder, config, items):
    """Their environments take 2 GB each and are slow to start, so those tests run only with `variable` set to 1."""
    if os.environ.get(variable) != "1":
        waiting = [
            item for item in items if item.path.parent == folder and item.get_closest_marker("environment")
        ]
        config.hook.pytest_deselected(items=waiting)
        items[:] = [item for item in items if item not in waiting]


def prompt(length, first=3, **place):
    return Prompt(token_ids=(first, *(5 + 7 * n % 113 for n in range(length - 1))), **place)


def compare(pool, settings, *prompts, trusted="jax"):
    a = Side("a", {"engine": trusted, "model": settings["model"], "dtype": "float32"})
    return compare_in(pool, Case(a, Side("b", settings), prompts, Options(steps=4)))


def agrees(report):
    assert report.verdict == "agree", report.summary
    assert report.coverage.cache and report.coverage.weights
    assert not report.coverage.unpaired and not report.warnings


def check_prefix_reuse(pool, settings, reused):
    """Of 70 tokens sent twice in a series, the first `reused` are not run again. A new run reuses none."""
    ids = prompt(70).token_ids
    job = Job(tuple(Request(index, (ids,), 1, series="one") for index in range(2)), Watch())
    for _ in range(2):
        trace = pool.runner(Side("b", settings)).record(job)
        assert [trace.read(Site(index, 0, 0, 0, "out")).positions[0] for index in range(2)] == [0, reused]
        assert trace.read(Site(1, 0, 0, 0, "k_cache")).held.tolist() == list(range(70))
    agrees(compare(pool, settings, prompt(70, series="one"), prompt(75, series="one")))


def where(report):
    assert report.verdict == "diverge", report.summary
    first = report.first
    return first.request, first.step, first.layer, first.tensor, first.position
