"""Templates that do their harm inside one call, where the sandbox does not look."""

import sys

import pytest

from bisect_hooks.core.errors import Refusal
from bisect_hooks.text import chat

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    "call",
    [
        "'x' | center(2000000000)",
        "messages[0].content.ljust(2000000000)",
        "'%2000000000d' % 1",
        "messages | tojson(indent=2000000000)",
    ],
)
def test_one_huge_call_is_refused(call):
    with pytest.raises(Refusal, match="too much memory"):
        chat.render_chat(f"{{{{ ({call}) | length }}}}", MESSAGES, {})


@pytest.mark.parametrize("call", ["lipsum(10000000)", "[1] | slice(1000000000) | max"])
def test_a_long_loop_inside_jinja_is_ended(call, monkeypatch):
    monkeypatch.setattr(chat, "MAX_SECONDS", 0.1)
    with pytest.raises(Refusal, match="seconds"):
        chat.render_chat(f"{{{{ {call} }}}}", MESSAGES, {})
