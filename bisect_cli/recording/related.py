"""Two different models differ everywhere, and naming the first place would only mislead."""

from __future__ import annotations

import statistics

from bisect_cli.errors import NoVerdict, refused
from bisect_cli.judge.weights import compare_fingerprints
from bisect_hooks.core.formats import integer_format
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description

UNRELATED = 0.5  # two independent weights are 1.4 apart


def require_same_size(a: Spec | None, b: Spec | None) -> None:
    sizes = [f"{len(spec.layers)} layers of width {spec.hidden}" for spec in (a, b) if spec]
    if len(set(sizes)) > 1:
        raise _different(" against ".join(sizes))


def require_known_tokens(spec: Spec, trace: Trace) -> None:
    """The decoder looks each token up, and with learned positions each position too."""
    for request in trace.manifest.requests:
        for sequence, prompt in enumerate(request.sequences):
            fed = prompt + trace.fed(request.index, sequence)
            if max(fed) >= spec.vocab:
                why = f"the token id {max(fed)}, and the referee's vocabulary ends at {spec.vocab - 1}"
            elif spec.learned_positions and len(fed) - 1 > (spec.context or 0):
                why = f"{len(fed) - 1} positions, and the referee's model has {spec.context}"
            else:
                continue
            raise refused(f"{trace.path} has {why}. Name its own model with --referee.")


def require_whole_checkpoint(a: Description) -> None:
    """Only weights that B alone leaves unloaded are a finding."""
    if a.unloaded:
        more = f" and {len(a.unloaded) - 1} more" if a.unloaded[1:] else ""
        raise refused(
            f"A's checkpoint lacks the weight {a.unloaded[0]}{more}, which transformers would fill at random. "
            "Use a whole checkpoint, with its own config."
        )


def require_common_weights(a: Manifest, b: Manifest) -> None:
    """A conversion can ruin every quantised weight, or most others, and still be the same model."""
    pairs = [(p, b.weights[name]) for name, p in a.weights.items() if name in b.weights and len(p.shape) > 1]
    if len(pairs) < 3 or b.description.unloaded:
        return
    matrices = min(sum(len(p.shape) > 1 for p in side.weights.values()) for side in (a, b))
    if (a.description.operations or b.description.operations) and 2 * len(pairs) < matrices:
        return  # most are yet to be matched
    errors = [compare_fingerprints(*both).error for both in pairs]
    quantized = any(integer_format(p.format) for both in pairs for p in both)
    specs = a.description.spec, b.description.spec
    shapes = {(s.norm, s.gated, s.post_norms, s.qk_norm, s.mlp_width, s.top_k > 0) for s in specs if s}
    if (min(errors) > UNRELATED and not quantized) or (
        statistics.median(errors) > UNRELATED and len(shapes) > 1
    ):
        raise _different("their weights have next to nothing in common")


def _different(why: str) -> NoVerdict:
    advice = "Compare two configurations or conversions of one model."
    return refused(f"A and B are different models: {why}. {advice}")
