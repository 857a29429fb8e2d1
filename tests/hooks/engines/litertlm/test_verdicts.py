import shlex
import subprocess
import sys

import pytest

from benchmarks.accuracy.local import LocalPool
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from tests.tflites import GEMMA3, INT4, INT8, LLAMA, Copy, bundled, mistaken, on_gpu, side, source

TEXT = Prompt(text="Hello there, world")
CHAT = Prompt(messages=({"role": "user", "content": "h"},))
SHORT = Prompt(text="Hello, all")  # with its answer it fits one chunk of the prefill
ODD_FIRST_ANSWER = """
import itertools
import litert_lm.session

decode, tries = litert_lm.session.Session.run_decode_async, itertools.count()
litert_lm.session.Session.run_decode_async = lambda self: list(decode(self))[:: 1 if next(tries) else -1]
"""


@pytest.fixture(scope="module")
def compare():
    with LocalPool() as pool:

        def run(a, b, prompt=TEXT, steps=8):
            pool.begin(None)
            return compare_in(pool, Case(Side("a", a), Side("b", b), (prompt,), Options(steps=steps)))

        yield run


def runtime(file, **settings):
    return {"engine": "litertlm", "model": str(file), **settings}


def handed_over(report):
    [note] = [note for note in report.not_checked if note.kind == "layers"]
    return shlex.split(note.message.partition("bisect-cli ")[2])


@pytest.mark.parametrize("prompt", [TEXT, CHAT], ids=["text", "chat"])
def test_a_healthy_bundle_agrees_on_log_probabilities_and_says_so(compare, prompt):
    report = compare(source(GEMMA3), runtime(GEMMA3), prompt)
    assert report.summary.startswith(
        "AGREES on log-probabilities: A (jax in float32) and B (litertlm in float32)"
    )
    assert report.coverage.depth == "logprobs"
    assert report.requests[0].a.tokens == report.requests[0].b.tokens
    assert report.impact.kl < 1e-9
    assert "server" not in report.model_dump_json(exclude={"sides": {"a": {"settings"}, "b": {"settings"}}})


@pytest.mark.parametrize("file", [INT8, INT4], ids=["int8", "int4"])
def test_quantised_weights_are_no_fault(compare, tmp_path, file):
    report = compare(source(LLAMA), runtime(bundled(tmp_path, file)))
    assert report.verdict == "agree", report.summary


def on_the_gpu():
    driver = {key: value for key, value in on_gpu().items() if key.startswith("env.")}
    return runtime(GEMMA3, backend="gpu", **driver)


@pytest.mark.environment
def test_float16_on_the_gpu_agrees_and_is_handed_over_with_its_settings(compare):
    """The runtime's race needs three decode steps or prefill chunks in a row. The prompt is scored in pairs."""
    report = compare(source(GEMMA3), on_the_gpu(), SHORT, steps=2)
    assert report.verdict == "agree", report.summary
    assert {"accelerator=gpu", "precision=float16"} <= set(handed_over(report))


@pytest.mark.environment
def test_an_answer_that_changes_when_it_is_repeated_on_the_gpu_is_flaky(compare, tmp_path):
    """The race cannot be brought on at will, so the library's first answer is turned round."""
    (tmp_path / "sitecustomize.py").write_text(ODD_FIRST_ANSWER)
    report = compare(source(GEMMA3), on_the_gpu() | {"env.PYTHONPATH": str(tmp_path)}, SHORT, steps=2)
    assert report.summary == "DIVERGES at step 0: LiteRT-LM does not always give the same answer"
    assert [cause.kind for finding in report.findings for cause in finding.causes] == ["flaky"]
    assert report.requests[0].a.tokens == report.requests[0].b.tokens


def test_a_template_that_cannot_take_parts_is_a_fault_of_the_tokens(compare):
    report = compare(source(LLAMA), runtime(LLAMA), CHAT)
    assert (report.first.stage, report.causes[0].kind) == ("tokens", "tokenizer")
    assert "LiteRT-LM's \"[{" in report.causes[0].evidence


def test_a_wrong_stop_token_is_a_fault_of_sampling(compare, tmp_path):
    said = compare(source(GEMMA3), runtime(GEMMA3)).requests[0].a.text
    file = bundled(tmp_path, Copy(GEMMA3).save(tmp_path / "m.tflite"), GEMMA3, stops=("<eos>", said[3]))
    report = compare(source(GEMMA3), runtime(file))
    assert (report.first.stage, report.first.step) == ("sampling", said.index(said[3]))


def test_a_wrong_rope_base_is_named_and_the_printed_command_finds_its_layer(compare, tmp_path, monkeypatch):
    report = compare(source(LLAMA), runtime(bundled(tmp_path, mistaken("RoPE base", tmp_path))))
    assert [cause.kind for cause in report.causes] == ["rope"]
    monkeypatch.setenv("BISECT_CLI_CACHE", str(tmp_path / "cache"))
    pasted = subprocess.run(
        [sys.executable, "-m", "bisect_cli", *handed_over(report)], capture_output=True, text=True
    )
    assert pasted.returncode == 1
    assert "layer 0, q_rope" in pasted.stdout


@pytest.mark.parametrize(
    ("a", "b"),
    [(side(GEMMA3), runtime(GEMMA3)), (runtime(GEMMA3), source(GEMMA3)), (runtime(GEMMA3), runtime(GEMMA3))],
    ids=["its own graph", "as A", "alone"],
)
def test_it_can_stand_beside_any_side(compare, a, b):
    report = compare(a, b)
    assert (report.verdict, report.coverage.depth) == ("agree", "logprobs"), report.summary
    assert "engine=litertlm" not in handed_over(report)
