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
_SCORES = ("a softmax over all experts", "a sigmoid", "a softmax over the chosen experts")
_BIAS = ("only to choose the experts", "nowhere", "in the weights too")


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
    for router in [
        module for _, module in culprit.parts() if is_routing(module) and not hasattr(module, "experts")
    ]:
        if logits is None or len(logits.given.values) != len(culprit.positions):
            return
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
            Routing(*way)
            for way in itertools.product(
                _SCORES, _BIAS[: 3 if biases else 1], (True, False), (True, False)[: 1 + (factor != 1)]
            )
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

    def routed(way: Routing) -> tuple[torch.Tensor, torch.Tensor]:
        scores = {_SCORES[0]: logits.softmax(-1), _SCORES[1]: logits.sigmoid(), _SCORES[2]: logits}[
            way.scores
        ]
        choice = (scores + bias * (way.bias != _BIAS[1])).topk(chosen.shape[1]).indices
        if way.bias == _BIAS[0] and keeps_choice:
            choice = chosen
        shares = (scores + bias * (way.bias == _BIAS[2])).gather(1, choice)
        shares = shares.softmax(-1) if way.scores == _SCORES[2] else shares
        shares = shares / shares.sum(-1, keepdim=True) if way.normalised else shares
        return choice, shares * (factor if way.scaled else 1.0)

    keeps_choice = True  # the reference's own, which may be limited to groups of experts
    rights = [
        way for way in ways if way.bias == _BIAS[0] and torch.allclose(routed(way)[1], weights, 1e-3, 1e-6)
    ]
    if not rights:
        return

    def replaced(way: Routing) -> Any:
        values = list(own[0])
        for place, new in zip(places, routed(way)):
            values[place] = new.reshape(values[place].shape)
        return with_output(router, lambda *_: tuple(values))

    others = sorted(
        (way for way in ways if way not in rights), key=lambda way: len(way.differences(rights[0]))
    )
    for way, keeps_choice in itertools.product(others, (True, False)):
        if keeps_choice or way.bias == _BIAS[0]:
            yield from culprit.test(
                replaced(way), "routing", ", and ".join(way.differences(rights[0])), _ADVICE
            )


def _choice_and_weights(output: Any) -> tuple[int, int] | None:
    tensors = (
        {n: t for n, t in enumerate(output) if isinstance(t, torch.Tensor)} if type(output) is tuple else {}
    )
    for choice, indices in tensors.items():
        alike = [n for n, t in tensors.items() if t.is_floating_point() and t.shape == indices.shape]
        if alike and not indices.is_floating_point():
            return choice, alike[-1]
    return None
