"""Another way to get from a router's logits to the experts and their weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from bisect_hooks.core.measured import Reproduction
from bisect_hooks.engines.reference.causes.culprit import Culprit, with_output

_ADVICE = "Compare the router's code and settings with those of transformers."
# How the logits become scores, and where the bias is used, in the report's words.
_SOFTMAX = "a softmax over all experts"
_SIGMOID = "a sigmoid"
_SOFTMAX_OF_CHOSEN = "a softmax over the chosen experts"
_TO_CHOOSE = "only to choose the experts"
_NOWHERE = "nowhere"
_IN_WEIGHTS = "in the weights too"


@dataclass(frozen=True)
class Routing:
    scores: str
    bias: str
    normalised: bool
    scaled: bool

    def differences(self, right: Routing) -> list[str]:
        found = []
        if self.scores != right.scores:
            found.append(f"weighs the experts by {self.scores}, not {right.scores}")
        if self.bias != right.bias:
            found.append(f"uses the router's bias {self.bias}")
        if self.normalised != right.normalised:
            found.append(
                f"{'normalises' if self.normalised else 'does not normalise'} the chosen experts' weights"
            )
        if self.scaled != right.scaled:
            found.append("leaves out the factor on the routed experts")
        return found


def is_routing(module: torch.nn.Module) -> bool:
    return hasattr(module, "experts") or any(
        word in type(module).__name__.lower() for word in ("router", "gating")
    )


def causes(culprit: Culprit) -> Iterator[Reproduction]:
    """For a router that returns its choice and weights, as in transformers 5."""
    logits = culprit.run.points.get((culprit.point.key[0], "router"))
    block = culprit.call.unit.module
    if logits is None or len(logits.given.values) != len(culprit.positions):
        return
    routers = [
        module for _, module in culprit.parts() if is_routing(module) and not hasattr(module, "experts")
    ]
    for router in routers:
        owners = [router, *(module for module in block.modules() if router in module.children())]
        given = torch.tensor(logits.given.values)
        arrays = [
            pair
            for owner in owners
            for pair in (*owner.named_buffers(), *owner.named_parameters(recurse=owner is router))
        ]
        biases = [array for name, array in arrays if "_bias" in name and array.numel() == given.shape[1]]
        factor = next((f for owner in owners if (f := getattr(owner, "routed_scaling_factor", None))), 1.0)
        ways = [
            Routing(scores, use, normalised, scaled)
            for scores in (_SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN)
            for use in ([_TO_CHOOSE, _NOWHERE, _IN_WEIGHTS] if biases else [_TO_CHOOSE])
            for normalised in (True, False)
            for scaled in ([True] if factor == 1 else [True, False])
        ]
        bias = biases[0].flatten().float() if biases else torch.zeros(given.shape[1])
        yield from _other_ways(culprit, router, ways, given, bias, factor)


def _other_ways(
    culprit: Culprit,
    router: torch.nn.Module,
    ways: list[Routing],
    logits: torch.Tensor,
    bias: torch.Tensor,
    factor: float,
) -> Iterator[Reproduction]:
    own: list[Any] = []
    culprit.values_with(with_output(router, lambda _, output: own.append(output)))
    places = _choice_and_weights(own[0]) if own else None
    if places is None:
        return
    chosen, weights = (own[0][place].reshape(len(logits), -1) for place in places)

    all_scores = {_SOFTMAX: logits.softmax(-1), _SIGMOID: logits.sigmoid(), _SOFTMAX_OF_CHOSEN: logits}

    def routed(way: Routing, keeps_choice: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """`keeps_choice` takes the reference's own experts, which may be limited to groups."""
        scores = all_scores[way.scores]
        if way.bias == _TO_CHOOSE and keeps_choice:
            choice = chosen
        else:
            choice = (scores if way.bias == _NOWHERE else scores + bias).topk(chosen.shape[1]).indices
        shares = (scores + bias if way.bias == _IN_WEIGHTS else scores).gather(1, choice)
        shares = shares.softmax(-1) if way.scores == _SOFTMAX_OF_CHOSEN else shares
        shares = shares / shares.sum(-1, keepdim=True) if way.normalised else shares
        return choice, shares * (factor if way.scaled else 1.0)

    def is_right(way: Routing) -> bool:
        _, shares = routed(way, keeps_choice=True)
        return way.bias == _TO_CHOOSE and torch.allclose(shares, weights, rtol=1e-3, atol=1e-6)

    rights = [way for way in ways if is_right(way)]
    if not rights:
        return

    def replaced(way: Routing, keeps_choice: bool) -> Any:
        values = list(own[0])
        for place, new in zip(places, routed(way, keeps_choice)):
            values[place] = new.reshape(values[place].shape)
        return with_output(router, lambda *_: tuple(values))

    others = sorted(
        (way for way in ways if way not in rights), key=lambda way: len(way.differences(rights[0]))
    )
    for way, keeps_choice in itertools.product(others, (True, False)):
        if keeps_choice or way.bias == _TO_CHOOSE:
            claim = ", and ".join(way.differences(rights[0]))
            yield from culprit.test(replaced(way, keeps_choice), "routing", claim, _ADVICE)


def _choice_and_weights(output: Any) -> tuple[int, int] | None:
    tensors = (
        {n: t for n, t in enumerate(output) if isinstance(t, torch.Tensor)} if type(output) is tuple else {}
    )
    for choice, indices in tensors.items():
        alike = [n for n, t in tensors.items() if t.is_floating_point() and t.shape == indices.shape]
        if alike and not indices.is_floating_point():
            return choice, alike[-1]
    return None
