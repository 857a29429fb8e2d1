import json
import socket
import subprocess
import sys
import time

import pytest

import bisect_cli
from bisect_cli.errors import NoVerdict
from bisect_hooks.engines.server import connection
from tests.hooks.engines.server.loopback import Plain, answering

KEY = "a-key-for-this-test-alone"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(connection, "LONGEST_WAIT", 0.01)
    monkeypatch.setattr(connection, "MOST_BYTES", 1 << 20)


def endless(request):
    request.send(b"[")
    while True:
        request.wfile.write(b"1," * 4096)


def dripping(request):
    request.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
    for _ in range(100):
        request.wfile.write(b"a")
        time.sleep(0.05)


def after_the_list(body):
    return lambda request: request.send(
        {"data": [{"id": "m", "owned_by": "us"}]} if "models" in request.path else body
    )


BROKEN = {
    "no end": endless,
    "did not finish a reply in 0.5 seconds": dripping,
    "rate-limited": lambda request: request.send({"error": "slow down"}, 429, Retry_After="86400"),
    "status 503": lambda request: request.send(b"loading", 503),
    "status 404": lambda request: request.send(b"", 404),
    "api_key_env": lambda request: request.send({}, 401),
    "not JSON": lambda request: request.send(b"<html>"),
    "broke off": lambda request: request.send(b'{"data"', Content_Length="500"),
    "more than 3 times": lambda request: request.send(b"", 307, Location="/again"),
    "KeyError": after_the_list({}),
    "IndexError": after_the_list({"choices": []}),
    "ValueError": after_the_list(
        {"choices": [{"text": "", "logprobs": {"content": [{"token": "a", "logprob": "x"}]}}]}
    ),
}


@pytest.mark.parametrize("words", BROKEN)
def test_a_broken_server_gives_one_sentence_with_its_address_after_a_few_tries(run, words):
    with answering(BROKEN[words]) as server, pytest.raises(NoVerdict) as refusal:
        run(server.url, timeout=0.5)
    message = str(refusal.value)
    assert message.startswith(f"The server at {server.url} ") and words in message and "\n" not in message
    assert len(server.seen) <= 8


def test_a_server_that_is_gone_gives_125_and_the_json():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        ran = subprocess.run(
            [sys.executable, "-m", "bisect_cli", "run", url, "--json", "-"], capture_output=True
        )
    report = json.loads(ran.stdout)
    assert ran.returncode == 125
    assert report["verdict"] == "inconclusive" and f"{url} could not be reached" in report["error"]["message"]


def test_a_passing_rate_limit_is_waited_out(run, model):
    plain = Plain(model)

    def answer(request):
        return request.send({}, 429) if len(request.server.seen) % 2 else plain(request)

    with answering(answer) as server:
        assert run(server.url, steps=2, concurrency=1).verdict == "agree"


def test_no_other_address_is_contacted_through_a_redirect_or_a_proxy(run, monkeypatch):
    with answering(lambda request: request.send({})) as other:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with (
            answering(lambda request: request.send(b"", 307, Location=other.url + request.path)) as server,
            pytest.raises(NoVerdict, match=f"redirects to {other.url}, which is not followed"),
        ):
            run(server.url)
    assert server.seen and not other.seen


def test_a_key_is_sent_only_when_it_is_named_and_reaches_no_report(model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    plain, named = Plain(model), {"api_key_env": "OPENAI_API_KEY"}

    def echoing(request):
        card = {"id": str(request.headers["Authorization"]), "owned_by": "us"}
        return request.send({"data": [card]}) if "models" in request.path else plain(request)

    with answering(echoing) as server:
        bisect_cli.run(server.url, prompts="Hi", steps=2)
        assert not any(request.headers["Authorization"] for request in server.seen)
        report = bisect_cli.run(server.url, prompts="Hi", steps=2, settings=named)
        assert server.seen[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY not in report.model_dump_json() and "-s api_key_env=OPENAI_API_KEY" in report.command

    with (
        answering(lambda r: r.send(f"bad {r.headers['Authorization']}", 401)) as server,
        pytest.raises(NoVerdict) as refusal,
    ):
        bisect_cli.run(server.url, settings=named)
    assert KEY not in str(refusal.value) and "check the key" in str(refusal.value)


@pytest.mark.parametrize("spelt", [r"first\/second\u003D", "first%2Fsecond%3d"])
def test_a_key_that_the_server_repeats_with_escapes_is_hidden_too(run, monkeypatch, spelt):
    monkeypatch.setenv("SOME_KEY", "first/second=")
    with (
        answering(lambda request: request.send(f'{{"error": "bad {spelt}"}}'.encode(), 401)) as server,
        pytest.raises(NoVerdict, match="bad <redacted>") as refusal,
    ):
        run(server.url, shared=["api_key_env=SOME_KEY"])
    assert "second" not in str(refusal.value)
