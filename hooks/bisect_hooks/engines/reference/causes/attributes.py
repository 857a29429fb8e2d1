"""A number or a flag of the module: as the side has it, or else as it would have to be."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from bisect_hooks.core.measured import Reproduction
from bisect_hooks.engines.reference.causes.culprit import Change, Culprit, with_attribute
from bisect_hooks.engines.reference.causes.routing import is_routing
from bisect_hooks.engines.torch.attributes import CONFIG, plain_attributes

# The kind of cause, by a word in the attribute's name.
_KINDS = {
    r"window|causal|index_": "mask",
    r"top_?k|route|expert": "routing",
    r"cap": "softcap",
    r"eps": "norm",
    r"scal|multipl|factor": "scale",
    r"rope|rotary": "rope",
    r"^act|_act": "activation",
}
_COUNTS = re.compile(r"top_?k|window|group")
_ADVICE = "Find where that value comes from: a setting, a patch, or how this release reads the config."


def differing(culprit: Culprit) -> list[Reproduction]:
    """The side's own value of an attribute, alone and then all of them together."""
    found = []
    for name, owner, own, theirs in _attributes(culprit):
        key = name.rpartition(".")[2]
        if key in theirs and theirs[key] != own:
            found.append((name, owner, own, theirs[key]))
    for group in [[one] for one in found[:12]] + ([found] if len(found) > 1 else []):
        words = "; ".join(
            f"{name} as {_shown(theirs)}, not {_shown(own)}" for name, _, own, theirs in group[:3]
        )
        for cause in culprit.test(_all_of(group), "config", f"was set up with {words}", _ADVICE):
            owners = {name.rpartition(".")[0] for name, *_ in group} - {CONFIG}
            if len(owners) == 1 and "" not in owners:  # a child that could not be judged by its own output
                cause = replace(cause, module=f"{culprit.path}.{owners.pop()}")
            kind = _kind_of(group[0][0], culprit) if len(group) == 1 else "config"
            if kind == "config":
                return [cause]
            name, _, _, theirs = group[0]
            return [replace(cause, kind=kind, claim=f"computes with {name} = {_shown(theirs)}"), cause]
    return []


def changed(culprit: Culprit) -> Iterator[Reproduction]:
    """For a side whose attributes are not known, or whose code does not follow them."""
    for name, owner, own, _ in _attributes(culprit):
        if name.startswith(f"{CONFIG}.") or ("." in name and not _is_used_inside(culprit, name)):
            continue
        change_to = partial(with_attribute, owner, name.rpartition(".")[2])
        values: list[Any] = []
        if isinstance(own, bool):
            values = [not own]
        elif isinstance(own, int) and _COUNTS.search(name):
            values = [own - 1, own + 1]
        elif isinstance(own, float) and own and (fitted := culprit.fit(change_to, own)):
            values = [fitted]
        for value in values:
            claim = f"computes as if {name} were {_shown(value)}, not {_shown(own)}"
            yield from culprit.test(change_to(value), _kind_of(name, culprit), claim, _ADVICE)
    if culprit.point.key[1] == "attn" and (factor := culprit.fit(partial(_scaled_scores, culprit), 1.0)):
        claim = f"multiplies the attention scores by {factor:.4g} times the right scale"
        yield from culprit.test(_scaled_scores(culprit, factor), "scale", claim, "Check the attention scale.")


def _attributes(culprit: Culprit) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each one's name from the blamed module, its owner, its value, and all of the side's for that owner."""
    for inside, module in culprit.parts():
        theirs = culprit.side_attributes.get(f"{culprit.path}.{inside}".strip("."), {})
        for key, value in plain_attributes(module).items():
            yield f"{inside}.{key}".lstrip("."), module, value, theirs
    if (config := getattr(culprit.module, "config", None)) is not None:
        for key, value in plain_attributes(config).items():
            yield f"{CONFIG}.{key}", config, value, culprit.side_attributes.get(CONFIG, {})


def _is_used_inside(culprit: Culprit, name: str) -> bool:
    """A child whose output the side recorded has been judged already."""
    owner = f"{culprit.path}.{name}".rpartition(".")[0]
    return owner not in culprit.run.modules.values()


def _kind_of(name: str, culprit: Culprit) -> str:
    if is_routing(culprit.module):
        return "routing"
    key = name.rpartition(".")[2]
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, key)), "config")


@contextmanager
def _all_of(group: list[tuple[str, Any, Any, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, owner, _, value in group:
            stack.enter_context(with_attribute(owner, name.rpartition(".")[2], value))
        yield


def _scaled_scores(culprit: Culprit, factor: float) -> Change:
    def attend(kernel: Callable[..., Any], module: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(module, query * factor, *args, **kwargs)

    return with_attribute(culprit.watcher, "around_kernel", attend)


def _shown(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value).lower()[:40]
