"""Whether a manifest, whose fields have the right types, also makes sense. What passes needs no guard later."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from bisect_hooks.core.arithmetic import MOST_APPROXIMATION, MOST_SPLIT_SUMS
from bisect_hooks.core.formats import is_format
from bisect_hooks.core.manifest import Manifest
from bisect_hooks.core.sampling import malformed
from bisect_hooks.core.spec import Rope, Spec
from bisect_hooks.core.types import Output, Request

MAX_RANKS = 4096
MAX_LAYERS = 4096
MAX_WIDTH = 1 << 24
MAX_POSITIONS = 1 << 22
MAX_DEPTH = 64
_LARGEST = 1e30  # of a Spec's numbers, which float32 has to hold
_LARGEST_SUM = 1e60  # of a sketch, whose square float64 has to hold


def check_manifest(manifest: Manifest) -> None:
    """Raises ValueError, which says what is wrong."""
    if not 1 <= manifest.ranks <= MAX_RANKS:
        raise ValueError(f"ranks is not between 1 and {MAX_RANKS}")
    if not manifest.requests or len(manifest.outputs) != len(manifest.requests):
        raise ValueError("there must be requests, and one list of outputs for each")
    if len({request.index for request in manifest.requests}) < len(manifest.requests):
        raise ValueError("two requests have the same index")
    for request, outputs in zip(manifest.requests, manifest.outputs):
        _check_request(request, outputs)
    if not all(0 <= position < MAX_POSITIONS for position in manifest.watch.positions or ()):
        raise ValueError(f"watch.positions are not between 0 and {MAX_POSITIONS:,}")
    for name, weight in manifest.weights.items():
        if not weight.sketch or min(weight.shape, default=0) < 0:
            raise ValueError(f"the weight {name[:80]!r} needs a shape and a sketch")
        if any(abs(value or 0) > _LARGEST_SUM for value in (*weight.sketch, *weight.slab_sketch)):
            raise ValueError(f"the sketch of the weight {name[:80]!r} is too large to be of float32 values")
    for format in _formats(manifest):
        if not is_format(format):
            raise ValueError(f"{format[:40]!r} is no number format")
    if not 1 <= manifest.description.split_sums <= MOST_SPLIT_SUMS:
        raise ValueError(f"split_sums is not between 1 and {MOST_SPLIT_SUMS}")
    if not 0 <= manifest.description.approximation <= MOST_APPROXIMATION:
        raise ValueError(f"approximation is not between 0 and {MOST_APPROXIMATION}")
    texts = [text for request in manifest.requests for text in request.texts]
    files = manifest.description.files
    generations = [manifest.description.generation or {}, files.generation if files else {}]
    _check_depth([manifest.settings, manifest.description.settings, texts, *generations])
    for generation in generations:
        if key := malformed(generation):
            raise ValueError(f"the generation setting {key} has a value that cannot be used")
    if re.search("[\ud800-\udfff]", json.dumps(texts, ensure_ascii=False)):
        raise ValueError("a text has half of a surrogate pair, which no tokenizer takes")
    if manifest.description.spec:
        check_spec(manifest.description.spec)


def check_spec(spec: Spec) -> None:
    """Raises ValueError. Of a model with `unsupported` features, a size may be unknown, and so 0."""
    if len(spec.layers) > MAX_LAYERS:
        raise ValueError(f"{len(spec.layers)} layers are over the limit of {MAX_LAYERS}")
    for name in ("vocab", "hidden", "heads", "kv_heads", "head_dim", "mlp_width", "top_k"):
        least = 0 if spec.unsupported or name in ("mlp_width", "top_k") else 1
        if not least <= getattr(spec, name) <= MAX_WIDTH:
            raise ValueError(f"the model's {name} is not between {least} and {MAX_WIDTH:,}")
    if spec.unsupported:
        return
    if not spec.layers or any((layer.window or 0) < 0 or layer.experts < 0 for layer in spec.layers):
        raise ValueError("the model needs layers, whose windows and experts are not negative")
    if spec.norm not in ("rms", "layer") or spec.activation not in ("silu", "gelu", "gelu_tanh", "relu"):
        raise ValueError("the model's norm or activation is of no known kind")
    ropes = {layer.rope for layer in spec.layers if layer.rope}
    for part in (spec, *ropes):
        for name, value in vars(part).items():
            if isinstance(value, float) and not abs(value) < _LARGEST:
                raise ValueError(f"the model's {name} is {value}")
    if not all(_can_turn(rope) and rope.dims <= spec.head_dim for rope in ropes):
        raise ValueError("the model's RoPE has no frequencies with these parameters")


def _can_turn(rope: Rope) -> bool:
    needed = [rope.base - 1, rope.dims + 1, rope.factor, *rope.short_factors, *rope.long_factors]
    if rope.kind == "dynamic":
        needed += [rope.original_context, rope.dims - 2]
    if rope.kind == "yarn":
        needed += [rope.original_context, rope.low, rope.high]
    counts = {len(rope.short_factors), len(rope.long_factors)}
    return min(needed) > 1 / _LARGEST and (rope.kind != "longrope" or counts == {rope.dims // 2})


def _check_request(request: Request, outputs: tuple[Output, ...]) -> None:
    name, steps = f"request {request.index}", request.steps
    if steps < 1 or not request.sequences or not all(request.sequences):
        raise ValueError(f"{name} is empty")
    if not {len(request.encoder_ids), len(request.media)} <= {0, len(request.sequences)}:
        raise ValueError(f"{name} needs encoder_ids and media for each sequence, or none")
    if not all(request.encoder_ids):
        raise ValueError(f"{name} has an empty text for its encoder")
    if any(each.kind not in ("image", "audio") for media in request.media for each in media):
        raise ValueError(f"{name} has a file that is neither an image nor a sound")
    chosen = [output.tokens for output in outputs]
    for rows in (chosen, request.forced):
        if rows is not None and [len(row) for row in rows] != [steps] * len(request.sequences):
            raise ValueError(f"{name} needs {steps} tokens for each sequence")
    if max(map(len, request.sequences)) + steps > MAX_POSITIONS:
        raise ValueError(f"{name} is over the limit of {MAX_POSITIONS:,} positions")
    for row in (*request.sequences, *request.encoder_ids, *chosen, *(request.forced or ())):
        if min(row) < 0 or max(row) >= 2**31:
            raise ValueError(f"{name} has a token id that is negative or too large")
    for prompt, output in zip(request.sequences, outputs):
        if not {len(output.logprobs), len(output.pieces)} <= {0, steps}:
            raise ValueError(f"{name} needs {steps} logprobs and pieces for each sequence, or none")
        if len(output.prompt_pieces) not in (0, len(prompt)):
            raise ValueError(f"{name} needs one of prompt_pieces for each token of the prompt, or none")


def _formats(manifest: Manifest) -> Iterator[str]:
    own = manifest.description
    yield from (own.dtype, own.matmul, own.accumulate, own.angles, own.attention_accumulate, own.narrowest)
    yield from (own.attention_inputs, own.convolution, own.norm_accumulate or "float32")
    for weight in manifest.weights.values():
        yield from (weight.format, weight.input_format or "float32")


def _check_depth(level: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        items = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"a setting or a text is nested deeper than the limit of {MAX_DEPTH} levels")
