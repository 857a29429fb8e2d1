"""Recomputes each tensor of a trace from the tensors recorded before it, in plain numpy."""

import numpy as np

from bisect_hooks.core.formats import widen
from bisect_hooks.core.names import label
from bisect_hooks.core.types import Site


def errors(engine, trace, request=0, sequence=0):
    """The worst relative error of each tensor that can be recomputed, by (step, label)."""
    spec, found, written = engine.spec(), {}, {}
    prompt = len(trace.request(request).sequences[sequence])
    for step in range(trace.request(request).steps):

        def read(layer, step=step):
            rows = {
                n: trace.read(Site(request, sequence, step, layer, n))
                for n in trace.tensors(request, sequence, layer)
            }
            return {name: each for name, each in rows.items() if each is not None}

        def note(layer, expected, rows, step=step):
            for name, values in expected:
                error = np.linalg.norm(rows[name].values - values, axis=1) / np.linalg.norm(values, axis=1)
                found[step, label(layer, name)] = float(error.max(initial=0))

        outside = read(None)
        positions, hidden = outside["embed"].positions, outside["embed"].values
        assert positions[-1] == prompt - 1 + step
        for number in range(len(spec.layers)):
            rows = read(number)
            kept = written.setdefault(number, np.zeros((2, prompt + 64, spec.kv_heads * spec.head_dim)))
            note(number, _layer(spec, number, _weights(engine, number), hidden, rows, positions, kept), rows)
            hidden = rows["out"].values
        weights = _weights(engine, None)
        tokens = np.array(trace.request(request).sequences[sequence] + trace.fed(request, sequence))[
            positions
        ]
        embed = weights["embed"][tokens] * spec.embed_scale
        embed = embed + weights["embed.positions"][positions] if spec.learned_positions else embed
        logits = _cap(outside["final_norm"].values[-1:] @ weights["logits"].T, spec.logit_softcap)
        final = _norm(spec, weights, "final_norm", hidden)
        note(None, [("embed", embed), ("final_norm", final), ("logits", logits)], outside)
    return found


def _weights(engine, layer):
    return {name: widen(weight.values) for name, weight in engine.weights(layer).items()}


def _cap(x, cap):
    return np.tanh(x / cap) * cap if cap else x


def _norm(spec, weights, name, x):
    shape, x = x.shape, x.reshape(len(x), -1, len(weights[name]))
    x = x - x.mean(-1, keepdims=True) if spec.norm == "layer" else x
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + spec.norm_eps)
    return (x * (weights[name] + spec.norm_offset) + weights.get(f"{name}.bias", 0)).reshape(shape)


def _activate(spec, x):
    return (
        x / (1 + np.exp(-x))
        if spec.activation == "silu"
        else x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))
    )


def _softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def _rotate(spec, rope, x, positions):
    angles = positions[:, None, None] * rope.base ** -(np.arange(0, rope.dims, 2) / rope.dims) / rope.factor
    one, two, rest = np.split(x.reshape(len(x), -1, spec.head_dim), [rope.dims // 2, rope.dims], -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([one * cos - two * sin, two * cos + one * sin, rest], -1).reshape(x.shape)


def _attend(spec, window, q, kept, positions):
    k, v = np.repeat(kept.reshape(2, -1, spec.kv_heads, spec.head_dim), spec.heads // spec.kv_heads, axis=2)
    scores = np.einsum("thd,shd->hts", q.reshape(len(q), spec.heads, -1), k) * spec.attn_scale
    back = positions[:, None] - np.arange(len(k))
    scores = np.where((back >= 0) & (back < (window or len(k))), _cap(scores, spec.attn_softcap), -np.inf)
    return np.einsum("hts,shd->thd", _softmax(scores), v).reshape(q.shape)


def _layer(spec, number, weights, hidden, rows, positions, kept):
    got, layer = {name: each.values for name, each in rows.items()}, spec.layers[number]

    def linear(name, x):
        return name, x @ weights[name].T + weights.get(f"{name}.bias", 0)

    def last(*names):
        return next(got[name] for name in names if name in got)

    for name, source in {
        "q_norm": "q",
        "k_norm": "k",
        "post_attn_norm": "attn_out",
        "post_mlp_norm": "mlp_out",
    }.items():
        if name in weights:
            yield name, _norm(spec, weights, name, got[source])
    if "attn_norm" in weights:
        yield "attn_norm", _norm(spec, weights, "attn_norm", hidden)
    yield from (linear(name, got.get("attn_norm", hidden)) for name in "qkv")
    if layer.rope and layer.rope.kind in ("default", "linear"):
        yield from ((f"{n}_rope", _rotate(spec, layer.rope, last(f"{n}_norm", n), positions)) for n in "qk")
    kept[:, positions] = last("k_rope", "k"), got["v"]
    yield from ((n, kept[i, rows[n].positions]) for i, n in enumerate(("k_cache", "v_cache")) if n in rows)
    yield "attn", _attend(spec, layer.window, last("q_rope", "q"), kept, positions)
    yield linear("attn_out", got["attn"])
    hidden = hidden + last("post_attn_norm", "attn_out")
    if "mlp_norm" in weights:
        yield "mlp_norm", _norm(spec, weights, "mlp_norm", hidden)
    x = got.get("mlp_norm", hidden)
    if layer.experts:
        yield linear("router", x)
        shares = _softmax(got["router"])
        shares = np.where(shares >= np.sort(shares)[:, -spec.top_k, None], shares, 0)
        shares = shares / shares.sum(-1, keepdims=True) if spec.normalize_top_k else shares
        gate, up = (np.einsum("th,eih->tei", x, weights[name]) for name in ("gate", "up"))
        yield "mlp_out", np.einsum("te,tei,ehi->th", shares, _activate(spec, gate) * up, weights["mlp_out"])
    else:
        yield from (linear(name, x) for name in ("gate", "up") if name in weights)
        yield "act", _activate(spec, got["gate"]) * got["up"] if spec.gated else _activate(spec, got["up"])
        yield linear("mlp_out", got["act"])
    yield "out", hidden + last("post_mlp_norm", "mlp_out")
