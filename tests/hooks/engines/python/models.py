"""Entries for the tests."""

import sys
from pathlib import Path

import numpy as np

from bisect_hooks import tap

sys.path.append(str(Path(__file__).parents[4] / "examples"))
import numpy_llama  # noqa: E402


def plain(settings):
    """A function that taps only the layers' outputs. `engine_args.fault` scales one layer's attention."""
    model, kept = numpy_llama.load(settings), settings.get("engine_args.taps", "out").split()
    numpy_llama.tap = lambda name, x, layer=None: tap(name, x, layer) if name in kept else x
    if "engine_args.fault" in settings:
        model.weights[f"layers.{settings['engine_args.fault']}.self_attn.q_proj.weight"] *= 1.05
    return lambda tokens: model.prefill(tokens)[0]


def stuck(settings):
    """Decode turns every token as if it were at position 0."""
    model = numpy_llama.load(settings)
    rotate = model.rotate
    model.rotate = lambda x, positions: rotate(x, positions * (len(positions) > 1))
    return model


def unknown(settings):
    random = np.random.default_rng(0)
    table, layers = (
        random.standard_normal((50, 16), np.float32),
        random.standard_normal((3, 16, 16), np.float32),
    )

    def forward(tokens):
        x = table[tokens]
        for i, weight in enumerate(layers):
            scale = 1.1 if i == settings.get("engine_args.fault") else 1
            x = tap("out", x + np.tanh(tap("mixed", x.cumsum(1) @ weight * scale / 8, i)), i)
        return x @ table.T

    return forward


def hugging_face(settings):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(settings["model"]).to(
        getattr(sys.modules["torch"], settings.get("dtype", "float32"))
    )


def nothing():
    return None


def text():
    return lambda tokens: "Paris"
