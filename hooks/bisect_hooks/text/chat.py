"""Renders a chat template. It may come from a stranger, so it runs in a sandbox with bounds on its work."""

from __future__ import annotations

import functools
import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from bisect_hooks.core.engine import Messages
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.memory import capped
from bisect_hooks.text.libraries import need

MAX_ADDED = 1_000_000  # characters beyond the messages' own; real templates add a few thousand
MAX_SECONDS = 5.0  # of CPU; real templates take milliseconds
MAX_BYTES = 256 << 20  # of memory, beyond what the messages need
_CUT = "BISECT_CLI_CONTINUES_HERE "
_WAY_OUT = "Change the messages, or leave out --chat and give the prompt as plain text."

Templates = str | Mapping[str, str]  # one, or by name: `default`, and `tool_use` for a chat with tools


class _TooSlow(BaseException):
    """Not an Exception, which Jinja swallows while it works out constants."""


def render_chat(
    templates: Templates,
    messages: Messages,
    special: Mapping[str, str],
    template_args: Mapping[str, Any] | None = None,
) -> str:
    conversation = [dict(message) for message in messages]
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **special}
    variables.update(template_args or {})
    template = _choose(templates, bool(variables["tools"]))
    continues = variables.pop("continue_final_message", False)
    _environment()  # its imports are not the template's work
    parts, length = [], 0
    with bounded(messages, template_args) as limit:
        if continues:
            conversation[-1]["content"] += _CUT
        for part in _compiled(template).generate({**variables, "messages": conversation}):
            parts.append(part)
            _check_size(length := length + len(part), limit)
        return _before_cut("".join(parts)) if continues else "".join(parts)


def _choose(templates: Templates, has_tools: bool) -> str:
    if not isinstance(templates, Mapping):
        return templates
    template = (has_tools and templates.get("tool_use")) or templates.get("default")
    if not template:
        raise Refusal(f"The model has no default chat template. {_WAY_OUT}")
    return template


def _before_cut(text: str) -> str:
    """The text up to the last message's end. The mark ends in a space, to tell if the template trims it."""
    before, mark, after = text.rpartition(_CUT.strip())
    if not mark:
        raise ValueError("it leaves out the last message, which was to be continued")
    return before if after.startswith(" ") else before.rstrip()


@contextmanager
def bounded(messages: Messages, template_args: Mapping[str, Any] | None = None) -> Iterator[int]:
    """For any library's rendering of `messages`: a failure is a Refusal. Yields the most characters allowed."""
    limit = MAX_ADDED + 4 * (len(str(messages)) + len(str(template_args or "")))
    try:
        with capped(MAX_BYTES + 8 * limit), _watched(limit):
            yield limit
    except Refusal:
        raise
    except (Exception, _TooSlow) as error:  # a template can raise whatever Python can
        reason = (
            "it needs too much memory" if isinstance(error, MemoryError) else str(error)[:200].rstrip(".")
        )
        raise Refusal(
            f"The model's chat template failed: {reason or type(error).__name__}. {_WAY_OUT}"
        ) from None


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> Any:
    return _environment().from_string(template)


def _check_size(size: int, limit: int = MAX_ADDED) -> None:
    if size > limit:
        raise ValueError(f"it makes more than {limit:,} characters")


@contextmanager
def _watched(limit: int) -> Iterator[None]:
    """Jinja's sandbox bounds neither time nor memory, so look at both as the template's own lines run."""
    deadline = time.thread_time() + MAX_SECONDS

    def on_line(frame: Any, event: str, argument: object) -> Any:
        if time.thread_time() > deadline:
            raise _TooSlow(f"it runs for more than {MAX_SECONDS:g} seconds")
        if frame.f_code.co_filename != "<template>":
            return None
        for value in frame.f_locals.values():
            if isinstance(value, (str, list)):
                _check_size(len(value), limit)
        return on_line

    before = sys.gettrace()
    sys.settrace(on_line)
    try:
        yield
    finally:
        sys.settrace(before)


@functools.cache
def _environment() -> Any:
    """The dialect that transformers gives templates."""
    sandbox = need("jinja2.sandbox", "jinja2>=3.1.6")
    extensions = need("jinja2.ext", "jinja2>=3.1.6")

    class Generation(extensions.Extension):  # type: ignore[name-defined]
        """`{% generation %}` marks the assistant's text for training, and changes no output."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Sandbox(sandbox.ImmutableSandboxedEnvironment):  # type: ignore[name-defined]
        intercepted_binops = frozenset({"*", "**"})

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            for one, count in ((left, right), (right, left)):
                if isinstance(count, int) and isinstance(one, (str, list, tuple)):
                    _check_size(len(one) * count)
            if isinstance(left, int) and isinstance(right, int):
                _check_size(left.bit_length() * (right if operator == "**" else 1))
            return super().call_binop(context, operator, left, right)

        def getattr(self, owner: Any, name: str) -> Any:
            value = super().getattr(owner, name)
            if isinstance(value, (str, list)):  # a namespace's values are not among a frame's locals
                _check_size(len(value), 64 * MAX_ADDED)
            return value

    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, extensions.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _raise(message: str) -> None:
    raise ValueError(message)
