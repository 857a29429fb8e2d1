import subprocess
import sys
from pathlib import Path

import pytest

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.recording import watch
from bisect_cli.workers.pool import Pool
from bisect_hooks import Refusal
from bisect_hooks.core.recording import Job, record
from bisect_hooks.core.types import Request
from bisect_hooks.engines.python.engine import load
from tests.checkpoints import make_checkpoint
from tests.conformance import check_engine
from tests.manual import ROOT, python_block

MODELS = Path(__file__).with_name("models.py")
PROMPT = Prompt(token_ids=(5, 17, 33, 9, 41, 21))


@pytest.fixture(scope="module")
def pool():
    with Pool(cache=False) as pool:
        yield pool


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def against_jax(pool, checkpoint):
    def compare(entry, prompt=PROMPT, **arguments):
        trusted = Side("a", {"engine": "jax", "model": str(checkpoint)})
        suspect = Side("b", settings(entry, **arguments) | {"model": str(checkpoint)})
        return compare_in(pool, Case(trusted, suspect, (prompt,), Options(steps=3)), confirming=False)

    return compare


def settings(entry, **arguments):
    return {"engine": "python", "entry": f"{MODELS}:{entry}"} | {
        f"engine_args.{k}": v for k, v in arguments.items()
    }


def place(report):
    assert report.verdict == "diverge", report.summary
    return report.first.step, report.first.layer, report.first.tensor, report.first.method


def test_the_numpy_example_keeps_every_promise(pool, checkpoint):
    entry = f"{ROOT / 'examples' / 'numpy_llama.py'}:load"
    check_engine({"engine": "python", "entry": entry, "model": str(checkpoint)}, checkpoint, pool=pool)


def test_a_plain_function_keeps_every_promise(pool, checkpoint):
    report = check_engine(settings("plain") | {"model": str(checkpoint)}, checkpoint, ("out", "logits"), pool)
    assert "decode" in [note.kind for note in report.not_checked]


def test_the_manuals_engine_keeps_every_promise(pool, checkpoint, tmp_path):
    (tmp_path / "mine.py").write_text(python_block("adding-an-engine.md"), encoding="utf-8")
    side = {"engine": "python", "entry": f"{tmp_path / 'mine.py'}:load", "model": str(checkpoint)}
    check_engine(side, checkpoint, ("attn_norm", "attn_out", "mlp_out", "out", "logits"), pool)


def test_a_bare_torch_module_is_refereed_under_our_names(pool, checkpoint, tmp_path):
    at = "model.layers.{layer}"
    names = {at: "out", f"{at}.self_attn.o_proj.input": "attn", f"{at}.mlp": "mlp_out"}
    engine = load(settings("hugging_face") | {"model": str(checkpoint), "names": names, "dtype": "bfloat16"})
    record(engine, Job((Request(0, (PROMPT.token_ids,), 3),)), tmp_path)
    report = compare_in(
        pool, Case(Side("a", {"engine": "jax", "model": str(checkpoint)}), Side("b", trace=tmp_path))
    )
    assert report.verdict == "agree", report.summary
    assert {"attn", "mlp_out", "out"} <= set(report.coverage.tensors)


def test_a_fault_in_a_plain_function_is_placed_in_its_layer(against_jax):
    assert place(against_jax("plain", fault=2)) == (0, 2, "out", "replay")


def test_a_long_prompt_is_replayed_though_no_keys_are_tapped(against_jax, monkeypatch):
    monkeypatch.setattr(watch, "VALUE_BUDGET", 0)
    prompt = Prompt(token_ids=tuple(range(3, 83)))
    assert against_jax("plain", prompt).verdict == "agree"
    assert place(against_jax("plain", prompt, fault=2)) == (0, 2, "out", "replay")


def test_a_fault_in_decode_is_placed_at_its_step(against_jax):
    assert place(against_jax("stuck")) == (1, 0, "q_rope", "replay")


def test_a_model_without_taps_gives_no_verdict(against_jax):
    assert against_jax("plain", taps="").verdict == "inconclusive"


def test_two_models_without_a_checkpoint_are_compared_by_drift(pool):
    def compare(**arguments):
        sides = Side("a", settings("unknown")), Side("b", settings("unknown", **arguments))
        return compare_in(pool, Case(*sides, (PROMPT,), Options(steps=3)))

    assert compare().verdict == "agree"
    assert place(compare(fault=1)) == (0, 1, "mixed", "drift")


def test_the_example_scripts_trace_works_as_either_side(pool, tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "record_my_script.py", tmp_path / "t"], check=True)
    live = {"engine": "jax", "model": str(ROOT / "examples" / "tiny-model")}
    for sides in (
        (Side("a", live), Side("b", trace=tmp_path / "t")),
        (Side("a", trace=tmp_path / "t"), Side("b", live)),
    ):
        report = compare_in(pool, Case(*sides))
        assert report.verdict == "agree", report.summary
        assert report.coverage.cache and report.coverage.referee and len(report.requests) == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs entry=FILE.py:FUNC"),
        (settings("nothing"), "returned a NoneType"),
        (settings("text"), "must return logits"),
        (settings("text") | {"dtype": "float16"}, "dtype would do nothing"),
    ],
)
def test_a_wrong_entry_is_refused(given, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        record(load(given), Job((Request(0, ((1,),), 1),)), tmp_path)
