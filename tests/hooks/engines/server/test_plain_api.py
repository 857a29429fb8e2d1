"""Against a server of our own that speaks only the OpenAI API, and has faults that no flag of a real one gives."""

import itertools
import json
import shutil
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import bisect_cli
from bisect_hooks.decoder.checkpoint import Checkpoint
from tests.hooks.engines.server.loopback import Plain, answering

CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
NOISE = np.random.default_rng(0).normal(0, 1, 288)


def kinds(report):
    return [cause.kind for cause in report.causes]


@pytest.mark.parametrize("prompt", ["Hello there", CHAT, {"token_ids": [40, 50, 60]}, {"length": 12}])
def test_a_healthy_server_agrees_on_log_probabilities(run, model, prompt):
    with answering(Plain(model)) as server:
        report = run(model, server.url + "/v1/", [prompt], steps=4)
    assert (report.verdict, report.coverage.depth) == ("agree", "logprobs")
    assert "on log-probabilities" in report.summary and report.impact.kl < 1e-8
    assert report.requests[0].a.tokens == report.requests[0].b.tokens


def test_what_the_model_left_unused_is_said_beside_a_server(run, model, tmp_path):
    own = shutil.copytree(model, tmp_path / "own")
    (own / "custom_layers.py").write_text("")
    with answering(Plain(model)) as server:
        reports = {"A": run(own, server.url, steps=2), "B": run(server.url, own, steps=2)}
    for letter, report in reports.items():
        [message] = [note.message for note in report.not_checked if note.kind == "files"]
        assert message.startswith(f"{letter}: ") and "custom_layers.py" in message


def test_equal_tokens_alone_never_agree_but_unlikely_ones_diverge(run, model):
    with answering(Plain(model, logprobs=False)) as server:
        report = run(model, server.url, steps=4)
        assert (report.verdict, report.coverage.depth) == ("inconclusive", "tokens")
        assert report.requests[0].a.text == report.requests[0].b.text
        assert run(server.url, steps=4).verdict == "inconclusive"
    with answering(
        Plain(model, lambda logits, ids, step: -logits - 9 * (logits == 0) if step == 2 else logits, False)
    ) as server:
        report = run(model, server.url, steps=4)
    assert (report.verdict, report.first.step) == ("diverge", 2)


def test_a_window_is_named_with_its_size_and_first_position(run, model):
    spec = Checkpoint(model).spec
    windowed = replace(spec, layers=tuple(replace(layer, window=11) for layer in spec.layers))
    with answering(Plain(model, spec=windowed)) as server:
        report = run(model, server.url, ["Hi there"], steps=8)
    assert kinds(report) == ["mask"] and "a window of 11" in report.causes[0].evidence
    assert (report.first.stage, report.first.position) == ("decode", 11)


@pytest.mark.parametrize(("index", "words"), [(0, "16 in its even layers"), (1, "16 in its odd layers")])
def test_a_window_in_some_layers_is_named(run, model, index, words):
    spec = Checkpoint(model).spec
    layers = [replace(layer, window=16 if n % 2 == index else None) for n, layer in enumerate(spec.layers)]
    with answering(Plain(model, spec=replace(spec, layers=tuple(layers)))) as server:
        report = run(model, server.url, steps=4)
    assert kinds(report) == ["mask"] and words in report.causes[0].evidence


def test_search_narrows_the_input_of_a_fault_and_moves_no_setting(model):
    with answering(Plain(model, lambda logits, ids, step: logits + NOISE * (step > 0))) as server:
        report = bisect_cli.search(server.url, prompts="Hi", steps=3, concurrency=1)
    assert report.verdict == "diverge" and report.search.runs > 1 and "url" not in report.search.settings


def test_an_unknown_fault_gets_no_cause_and_without_a_format_perhaps_no_verdict(run, model):
    with answering(Plain(model, lambda logits, ids, step: logits + 0.3 * NOISE)) as server:
        told, untold = (run(model, server.url, steps=4, only_b=b) for b in (["format=bf16"], []))
    assert (told.verdict, told.causes) == ("diverge", [])
    assert untold.verdict == "inconclusive" and "int6 or a coarser one would explain" in untold.summary


def test_an_extra_start_token_is_found_from_its_count_and_its_effect(run, model):
    with answering(Plain(model, encode=lambda ids, chat: [259, *ids])) as server:
        report = run(model, server.url, [CHAT], steps=4)
    assert kinds(report) == ["tokenizer"] and "259 at the start twice" in report.causes[0].evidence
    assert len(report.findings) == 1


def test_a_hidden_template_of_the_same_length_is_found(run, model):
    with answering(Plain(model, encode=lambda ids, chat: [*ids[:-3], 70, 71, 72] if chat else ids)) as server:
        report = run(model, server.url, [CHAT], steps=4)
    assert (report.first.stage, kinds(report)) == ("tokens", ["tokenizer"])


def test_a_penalty_that_is_already_in_the_log_probabilities_is_sampling(run, model):
    def penalised(logits, ids, step):
        return logits - 0.5 * np.isin(np.arange(len(logits)), ids)

    with answering(Plain(model, penalised)) as server:
        report = run(model, server.url, steps=6)
    assert (report.first.stage, kinds(report)) == ("sampling", ["sampling"])


def test_log_probabilities_that_are_not_finite_diverge(run, model):
    with answering(Plain(model, lambda logits, ids, step: logits * np.nan if step else logits)) as server:
        report = run(model, server.url, steps=2)
    assert (report.verdict, report.first.step, report.first.error) == ("diverge", 1, None)


def test_a_decode_that_differs_from_prefill_is_found_with_no_model(run, model):
    with answering(Plain(model, lambda logits, ids, step: logits + 0.5 * NOISE * (step > 0))) as server:
        report = run(server.url, steps=4, concurrency=1)
    assert (report.first.stage, report.first.step, kinds(report)) == ("decode", 1, ["cache"])


def test_repeat_finds_a_fault_that_comes_now_and_then_and_says_how_often(run, model):
    asked = itertools.count()

    def sometimes(logits, ids, step):
        return logits + NOISE if len(ids) == 2 and next(asked) % 5 == 0 else logits

    with answering(Plain(model, sometimes)) as server:
        report = run(model, server.url, ["Hi"], steps=1, repeat=10)
    assert kinds(report) == ["flaky"] and "2 of 19 sent again alone" in report.causes[0].evidence
    assert len(report.findings) == 1  # the first reply was a wrong one, and the model was not held to it


def test_concurrency_finds_a_fault_that_only_load_brings_on(run, model):
    running = set()
    plain = Plain(model, lambda logits, ids, step: logits + NOISE * (len(running) > 2))

    def answer(request):
        running.add(threading.get_ident())
        time.sleep(0.03)
        send, request.send = (
            request.send,
            lambda *reply: (running.discard(threading.get_ident()), send(*reply)),
        )
        plain(request)

    with answering(answer) as server:
        assert run(model, server.url, ["Hi"], steps=1).verdict == "agree"
        report = run(model, server.url, ["Hi"], steps=1, concurrency=8)
    assert kinds(report) == ["flaky"] and "Only requests among others" in report.causes[0].advice


def test_tools_and_a_templates_variables_reach_the_server(run, model):
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
    with answering(Plain(model)) as server:
        run(model, server.url, [{**CHAT, "tools": tools, "chat_template_kwargs": {"brief": True}}], steps=1)
    body = next(request.body for request in server.seen if "chat" in request.path)
    assert (body["tools"], body["chat_template_kwargs"]) == (tools, {"brief": True})


def test_the_other_side_may_come_first_or_be_a_server_or_a_trace(run, model, tmp_path):
    trace = bisect_cli.record(model, tmp_path / "a.trace", prompts="Hello", steps=3)
    with (
        answering(Plain(model)) as good,
        answering(Plain(model, lambda logits, *_: logits + NOISE * (logits != 0))) as bad,
    ):
        assert run(good.url, model, steps=2).sides.a.settings == {"engine": "server", "url": good.url}
        assert run(bad.url, model, steps=2, only_a=["format=f16"]).first.side == "a"
        assert [
            run(good.url, b, steps=2, shared=["format=f16"]).verdict for b in (good.url + "/v1", bad.url)
        ] == [
            "agree",
            "diverge",
        ]
        assert [run(trace, b, (), only_b=["format=f16"]).verdict for b in (good.url, bad.url)] == [
            "agree",
            "diverge",
        ]


def test_a_model_that_the_decoder_lacks_is_rounded_and_mistaken_by_torch(run, model, tmp_path):
    # Granite with no multipliers computes what Llama does.
    granite = shutil.copytree(model, tmp_path / "granite")
    config = json.loads((model / "config.json").read_text()) | {
        "model_type": "granite",
        "attention_multiplier": 0.25,
    }
    (granite / "config.json").write_text(json.dumps(config))
    spec = Checkpoint(model).spec
    wrong = replace(
        spec, layers=tuple(replace(layer, rope=replace(layer.rope, base=5e5)) for layer in spec.layers)
    )
    torch = {"only_a": ["engine=torch", "dtype=float32"], "only_b": ["format=Q8_0"], "steps": 4}
    with answering(Plain(model)) as good, answering(Plain(model, spec=wrong)) as bad:
        healthy, faulty = run(granite, good.url, **torch), run(granite, bad.url, **torch)
    assert healthy.verdict == "agree" and "the model rounded to Q8_0" in healthy.coverage.replies[0]
    assert kinds(faulty) == ["rope"] and "500,000" in faulty.causes[0].evidence
