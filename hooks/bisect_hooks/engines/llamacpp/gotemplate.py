"""The part of Go's text/template that chat templates use. Anything else is refused, never guessed."""

from __future__ import annotations

import datetime
import functools
import json
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from bisect_hooks.core.errors import Refusal

_STRING = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(
    rf"(?:\s*\{{\{{-\s|\{{\{{)(\s*/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(?:\s-\}}\}}\s*|\}}\}})", re.S
)
_WORD = re.compile(rf"{_STRING}|:=|\)[.\w]*|[(|,=]|[^\s()|,=:]+")
_CONSTANTS = {"true": True, "false": False, "nil": None}
_MOST_STEPS = 1_000_000


@dataclass
class _Action:
    words: list[str]
    body: list[str | _Action] = field(default_factory=list)
    otherwise: list[str | _Action] = field(default_factory=list)


class _Jump(Exception):
    """`break`, `continue`, or the field at which the text is to end."""


def _text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return "<no value>" if value is None else str(value)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "eq": lambda first, *others: first in others,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "not": operator.not_,
    "len": lambda value: len(value.encode() if isinstance(value, str) else value),
    "index": lambda value, *keys: functools.reduce(operator.getitem, keys, value),
    "slice": lambda value, start=0, stop=None: value[start:stop],
    "currentDate": lambda *_: str(datetime.date.today()),
    "yesterdayDate": lambda *_: str(datetime.date.today() - datetime.timedelta(1)),
}


class GoTemplate:
    def __init__(self, source: str) -> None:
        parts = _ACTION.split(source)
        self._parts = [_WORD.findall(part) if number % 2 else part for number, part in enumerate(parts)]
        self._output: list[str] = []
        self._last_field: str | None = None
        self._steps = 0

    def mentions(self, name: str) -> bool:
        return any(name in word.split(".") for words in self._parts[1::2] for word in words)

    def render(self, values: Mapping[str, Any], last_field: str | None = None) -> str:
        """With `last_field`, the text ends where that field is first written."""
        self._output, self._last_field, self._steps = [], last_field, 0
        try:
            self._run(_parse(iter(self._parts))[0], values, ChainMap({"$": values}))
        except _Jump:
            pass
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise Refusal(
                f"Ollama's template for this model cannot be rendered here ({error!s:.80}). "
                "Give the text that it makes, without --chat."
            ) from None
        return "".join(self._output)

    def _run(self, nodes: list[str | _Action], dot: Any, variables: ChainMap[str, Any]) -> None:
        for node in nodes:
            if isinstance(node, str):
                self._output.append(node)
                continue
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise ValueError("it does not end")
            keyword, *rest = node.words
            if keyword in ("break", "continue"):
                raise _Jump(keyword)
            if keyword == "range":
                self._range(node, dot, variables)
            elif keyword in ("if", "with"):
                inner = variables.new_child()
                value = _assign(rest, dot, inner)
                inside = value if value and keyword == "with" else dot
                self._run(node.body if value else node.otherwise, inside, inner)
            else:
                value = _assign(node.words, dot, variables)
                if not {":=", "="} & set(rest):
                    self._output.append(_text(value))
                if keyword == self._last_field:
                    raise _Jump(keyword)

    def _range(self, node: _Action, dot: Any, variables: ChainMap[str, Any]) -> None:
        words = node.words[1:]
        start = words.index(":=") + 1 if ":=" in words else 0
        names = [word for word in words[:start] if word.startswith("$")]
        items = _evaluate(words[start:], dot, variables) or []
        if not items:
            self._run(node.otherwise, dot, variables.new_child())
        for key, item in sorted(items.items()) if isinstance(items, dict) else enumerate(items):
            try:
                self._run(node.body, item, variables.new_child(dict(zip(reversed(names), (item, key)))))
            except _Jump as jump:
                if jump.args == ("break",):
                    break
                if jump.args != ("continue",):
                    raise


def _parse(parts: Iterator[Any]) -> tuple[list[str | _Action], list[str]]:
    """The nodes up to the next `else` or `end`, and that action's words."""
    nodes: list[str | _Action] = []
    for part in parts:
        if isinstance(part, str):
            nodes.append(part)
        elif part[0] in ("else", "end"):
            return nodes, part
        elif not part[0].startswith("/*"):
            nodes.append(_block(part, parts) if part[0] in ("if", "with", "range") else _Action(part))
    return nodes, []


def _block(words: list[str], parts: Iterator[Any]) -> _Action:
    body, ending = _parse(parts)
    if not ending:
        raise ValueError(f"its {words[0]} has no end")
    if ending[0] == "end":
        return _Action(words, body)
    return _Action(words, body, [_block(ending[1:], parts)] if ending[1:] else _parse(parts)[0])


def _assign(words: list[str], dot: Any, variables: ChainMap[str, Any]) -> Any:
    """The value of a pipeline, which may also be given to a variable."""
    if words[1:2] not in ([":="], ["="]):
        return _evaluate(words, dot, variables)
    declared = (scope for scope in variables.maps if words[1] == "=" and words[0] in scope)
    value = _evaluate(words[2:], dot, variables)
    next(declared, variables)[words[0]] = value
    return value


def _evaluate(words: list[str], dot: Any, variables: ChainMap[str, Any]) -> Any:
    terms = _terms(words)
    if ["|"] in terms:  # what comes before is the last argument of what comes after
        last = len(terms) - 1 - terms[::-1].index(["|"])
        terms = [*terms[last + 1 :], ["(", *(word for term in terms[:last] for word in term), ")"]]
    name, arguments = terms[0][0], (_operand(term, dot, variables) for term in terms[1:])
    if name in ("and", "or"):
        value = None
        for value in arguments:
            if bool(value) == (name == "or"):
                break
        return value
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*arguments)
    if terms[1:]:
        raise ValueError(f"it calls {name}")
    return _operand(terms[0], dot, variables)


def _terms(words: list[str]) -> list[list[str]]:
    """Each word by itself, but for those within brackets."""
    terms: list[list[str]] = []
    depth = 0
    for word in words:
        if depth:
            terms[-1].append(word)
        else:
            terms.append([word])
        depth += (word == "(") - word.startswith(")")
    return terms


def _operand(term: list[str], dot: Any, variables: ChainMap[str, Any]) -> Any:
    word = term[-1]
    if word[0] == "`":
        return word[1:-1]
    if word[0] not in ").$":
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)
    start, *fields = word.split(".")
    if start == ")":
        value = _evaluate(term[1:-1], dot, variables)
    elif start:
        value = variables[start]
    else:
        value = dot
    for name in filter(None, fields):
        value = value.get(name) if isinstance(value, Mapping) else value[name]
    return value
