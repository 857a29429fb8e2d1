"""One layer run on numpy with a fault in it, and judged as a comparison would."""

from dataclasses import dataclass, replace

import numpy as np

from bisect_cli.judge.allowance import Arithmetic, Operand, judge_replay
from bisect_cli.judge.causes import explain
from bisect_cli.judge.faults import Fault, FaultContext, finding
from bisect_hooks.core.formats import round_to
from bisect_hooks.core.history import History
from bisect_hooks.core.spec import LayerSpec, Rope, Spec
from bisect_hooks.core.types import Description, Rows, Site, Weight
from bisect_hooks.decoder import model, rope
from bisect_hooks.decoder.referee import EXACT, DecoderLayer, Given, Grid

ROPE = Rope(10000.0, 16)
SPEC = Spec("tiny", 50, 96, 6, 2, 16, 128, (LayerSpec(rope=ROPE),), attn_scale=0.25)


def changed(spec=SPEC, **changes):
    """A Spec with other values in its own fields, its layer's or its RoPE's."""
    layer = spec.layers[0]
    of_rope = {key: changes.pop(key) for key in list(changes) if key in vars(ROPE)}
    of_layer = {key: changes.pop(key) for key in list(changes) if key in vars(layer)}
    layer = replace(layer, **{"rope": replace(layer.rope, **of_rope), **of_layer})
    return replace(spec, layers=(layer,), **changes)


def make_weights(spec, seed=0):
    rng, hidden, wide = np.random.default_rng(seed), spec.hidden, spec.mlp_width
    q, kv, experts = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.layers[0].experts
    lead = (experts,) if experts else ()
    shapes = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "attn_out": (hidden, q)}
    shapes |= {"gate": (*lead, wide, hidden), "up": (*lead, wide, hidden), "mlp_out": (*lead, hidden, wide)}
    shapes |= {"router": (experts, hidden)} if experts else {}
    weights = {name: rng.normal(size=shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    sizes = {"attn_norm": hidden, "mlp_norm": hidden, "q_norm": spec.head_dim, "k_norm": spec.head_dim}
    weights |= {name: rng.uniform(0.8, 1.6, size) for name, size in sizes.items()}
    return {name: values.astype(np.float32) for name, values in weights.items()}


@dataclass
class Layer:
    spec: Spec = SPEC
    dtype: str = "float32"
    prompt: int = 20
    steps: int = 4
    seed: int = 0
    unrecorded: tuple = ()

    def __post_init__(self):
        self.positions = np.arange(self.prompt + self.steps)
        self.grid = Grid(np.maximum(self.positions - self.prompt + 1, 0), self.positions, self.prompt)
        self.weights = make_weights(self.spec, self.seed)
        rng = np.random.default_rng(self.seed + 1)
        x = (rng.normal(size=(len(self.positions), self.spec.hidden)) + 0.2) * rng.uniform(
            0.5, 2, (len(self.positions), 1)
        )
        self.x = round_to(x.astype(np.float32), self.dtype)

    def run(self, spec=None, edits=None, mask=None, angles=None, attend=None):
        """The side's tensors. `edits` map a name to a function of that tensor and of those before it."""
        spec, made = spec or self.spec, {"in": self.x}
        layer = spec.layers[0]

        def tap(name, x):
            made[name] = round_to(edits[name](x, made) if name in (edits or {}) else x, self.dtype)
            return made[name]

        def plain(q, k, v):
            seen = model.visible(layer.window, self.positions, self.positions)
            return model.attention(EXACT, spec, q, k, v, seen if mask is None else mask)

        turn = None
        if layer.rope:
            angle = rope.angles(layer.rope, self.positions, self.grid.lengths) if angles is None else angles
            turn = rope.rotation(layer.rope, angle)
        with np.errstate(all="ignore"):
            model.layer(EXACT, spec, 0, self.weights, self.x, turn, attend or plain, tap)
        return made

    def history(self, values):
        rows = [np.flatnonzero(self.grid.steps == step) for step in range(self.steps + 1)]
        pieces = [Rows(Site(0, 0, step, 0, "k"), some, values[some]) for step, some in enumerate(rows)]
        return History(len(self.positions), pieces)

    def context(self, made, loaded=None):
        """That of the first tensor that fails."""
        present = np.ones(len(self.positions), bool)
        given = {
            n: Given(x, present, self.dtype) for n, x in made.items() if n not in ("in", *self.unrecorded)
        }
        keys, values = (
            self.history(made[name]) if name in given else History(len(present)) for name in ("k_rope", "v")
        )
        weights = {name: Weight(values) for name, values in self.weights.items()}

        def replay(spec, used):
            return DecoderLayer(spec, used, self.grid).replay(0, self.x, given, keys, values)

        first, layer_input = replay(self.spec, weights), Operand(self.dtype, np.zeros(len(present)))
        arithmetic = Arithmetic(Description("test", dtype=self.dtype))
        judged = judge_replay(0, first, self.grid, self.spec, arithmetic, layer_input)[0]
        rows = next(rows for rows in judged.values() if rows.failing.any())
        return FaultContext(
            rows,
            self.prompt,
            self.spec,
            loaded,
            first.flowed,
            weights,
            keys,
            values,
            redo=lambda spec, used: replay(spec, used).own[rows.tensor],
            unrecorded=frozenset(self.unrecorded),
        )

    def explain(self, *args, **kwargs):
        return explained(self.context(self.run(*args, **kwargs)))


def explained(context, side="b", differences=()):
    return explain(Fault(finding(context.compared, 0, "replay", side, 16), context), differences)


def only_cause(found, kind, *words):
    assert [cause.kind for cause in found.causes] == [kind], (found.causes, found.shape)
    for word in words:
        assert word in found.causes[0].evidence
    return found.causes[0]
