"""A script with a generation loop of its own, recorded from the inside.

python examples/record_my_script.py mine.trace
bisect-cli run examples/tiny-model mine.trace
"""

import sys
from pathlib import Path

import numpy as np
from numpy_llama import Llama

import bisect_hooks

checkpoint = Path(__file__).parent / "tiny-model"
model = Llama(checkpoint)

with bisect_hooks.record(sys.argv[1], model=checkpoint) as recording:
    for prompt in ([1, 17, 33, 9], [1, 40, 7, 7, 90, 12]):
        request, tokens, cache = recording.request(prompt), list(prompt), None
        for _ in range(8):
            with request.step() as step:
                if cache is None:
                    logits, cache = model.prefill(np.array([tokens]))
                else:
                    logits, cache = model.decode(np.array([tokens[-1:]]), len(tokens) - 1, cache)
                bisect_hooks.tap("logits", logits)
                for layer, (keys, values) in enumerate(cache):
                    bisect_hooks.tap("k_cache", keys, layer)
                    bisect_hooks.tap("v_cache", values, layer)
                tokens.append(int(logits[0, -1].argmax()))
                step.chose(tokens[-1])
