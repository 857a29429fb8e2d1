"""The promises of every engine, checked by value. Each engine's tests call `check_engine` on the real library."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.errors import NoVerdict
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import UNWATCHED, Request, Site, Watch
from tests.chat_models import edit

PROMPTS = ((5, 17, 33, 9, 64, 21), (40, 7, 7, 90, 12, 3))
STEPS = 4
LLAMA_TENSORS = (
    *("embed", "attn_norm", "q", "k", "v", "q_rope", "k_rope", "k_cache", "v_cache", "attn", "attn_out"),
    *("mlp_norm", "gate", "up", "act", "mlp_out", "out", "final_norm", "logits"),
)


def check_engine(settings, checkpoint, tensors=LLAMA_TENSORS, pool=None, prompts=PROMPTS, watched_atol=0.0):
    """`settings` run the model of `checkpoint`, and must give `tensors`. Returns the report against the decoder.

    `watched_atol` is for an engine that watching recompiles. Pass a `pool` to keep its worker for other tests.
    """
    if pool is None:
        with Pool(cache=False) as pool:
            return check_engine(settings, checkpoint, tensors, pool, prompts, watched_atol)
    side, trusted = Side("b", settings), Side("a", {"engine": "jax", "model": str(checkpoint)})
    case = Case(trusted, side, tuple(Prompt(token_ids=ids) for ids in prompts), Options(steps=STEPS))
    report = _every_tensor_and_cache_row_matches_the_referee(pool, case, tensors)

    runner = pool.runner(side)
    forced = Request(0, (prompts[0],), STEPS, (tuple(range(20, 20 + STEPS)),))
    watched, unwatched = (runner.record(Job((forced,), watch)) for watch in (Watch(), UNWATCHED))
    _watching_leaves_the_logits_alone(watched, unwatched, watched_atol)
    _forced_tokens_are_fed_and_the_own_choice_is_told(pool, trusted, watched, forced)
    _chosen_rows_are_the_same_rows(runner, watched, forced)
    _hooks_that_never_fire_give_no_verdict(pool, case, unwatched)
    _nothing_is_dropped_in_silence(pool, case, checkpoint, report.requests[0].a.tokens[0])
    return report


def _logits(trace):
    return np.concatenate([trace.read(Site(0, 0, step, None, "logits")).values for step in range(STEPS)])


def _every_tensor_and_cache_row_matches_the_referee(pool, case, tensors):
    report = compare_in(pool, case)
    assert report.verdict == "agree", report.summary
    assert [note for note in report.warnings if note.kind != "experts"] == []
    assert report.coverage.referee == "the built-in decoder"
    assert set(tensors) <= set(report.coverage.tensors)
    assert not [note for note in report.not_checked if note.kind == "folded"], (
        "the engine must undo its folds"
    )
    return report


def _watching_leaves_the_logits_alone(watched, unwatched, atol):
    assert watched.layers() and not unwatched.layers()
    np.testing.assert_allclose(_logits(watched), _logits(unwatched), rtol=0, atol=atol)


def _forced_tokens_are_fed_and_the_own_choice_is_told(pool, trusted, watched, forced):
    logits = _logits(watched)
    chosen = logits[np.arange(STEPS), watched.output(0, 0).tokens]
    np.testing.assert_array_equal(chosen, logits.max(-1))
    followed = _logits(pool.runner(trusted).record(Job((forced,), UNWATCHED)))
    free = _logits(pool.runner(trusted).record(Job((replace(forced, forced=None),), UNWATCHED)))
    assert np.linalg.norm(logits - followed) < np.linalg.norm(logits - free) / 2


def _chosen_rows_are_the_same_rows(runner, watched, forced):
    sparse = runner.record(Job((forced,), Watch(positions=(1,), sketch=("out",))))
    site, length = Site(0, 0, 0, 0, "out"), len(forced.sequences[0])
    assert sparse.read(site).positions.tolist() == [1, length - 1]
    np.testing.assert_array_equal(sparse.read(site).values, watched.read(site).values[[1, length - 1]])
    assert sparse.read(site, sketch=True).positions.tolist() == list(range(length))


def _hooks_that_never_fire_give_no_verdict(pool, case, unwatched):
    report = compare_in(pool, Case(case.a, Side("b", trace=unwatched.path)))
    assert report.verdict == "inconclusive", report.summary


def _nothing_is_dropped_in_silence(pool, case, checkpoint, first_token):
    """An unknown setting, a file of the model and its generation config are each obeyed, refused or reported."""
    folder = shutil.copytree(checkpoint, pool.scratch() / "model")
    edit(folder, "generation_config.json", suppress_tokens=[first_token])
    edit(folder, "extra_config.json", scale=2)
    runs_the_folder = Path(case.b.settings["model"]) == Path(checkpoint)
    settings = {**case.b.settings, **({"model": str(folder)} if runs_the_folder else {})}

    def compared(**more):
        a = Side("a", {**case.a.settings, "model": str(folder)})
        return compare_in(pool, Case(a, Side("b", settings | more), case.prompts[:1], case.options))

    def said_of_b(report):
        return " ".join(note.message for note in report.not_checked if note.message.startswith("B"))

    try:
        report = compared(unheard_of=1)
        assert "unheard_of" in said_of_b(report)
    except NoVerdict as error:
        assert error.refused and "unheard_of" in str(error)
        report = compared()
    assert "extra_config.json" in said_of_b(report) or not runs_the_folder
    if report.requests[0].b.tokens[0] == first_token:
        assert (report.first.stage, report.first.side) == ("sampling", "b"), report.summary
    else:
        assert report.verdict == "agree", report.summary
