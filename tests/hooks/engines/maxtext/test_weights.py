"""A checkpoint's weights as MaxText's parameters, and back. It needs no MaxText."""

from types import SimpleNamespace

import numpy as np
import pytest

from bisect_hooks.core.formats import widen
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.engines.maxtext.architecture import keys_for
from bisect_hooks.engines.maxtext.layout import Layout
from bisect_hooks.engines.maxtext.weights import from_maxtext, to_maxtext
from tests.checkpoints import make_checkpoint

GEMMA = {"sliding_window_pattern": 6, "query_pre_attn_scalar": 16}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("llama", {"tie_word_embeddings": True}),
        ("gemma3", GEMMA),
    ],
)
def test_every_weight_comes_back_as_the_checkpoint_has_it(tmp_path, family, config):
    checkpoint = Checkpoint(make_checkpoint(tmp_path, family, **config), {})
    keys = keys_for(checkpoint.spec) | {"scan_layers": False, "logits_dot_in_fp32": False}
    keys |= {"dtype": np.dtype("float32"), "weight_dtype": np.dtype("float32")}
    layout = Layout(checkpoint.spec, SimpleNamespace(**keys, get_keys=lambda: keys))
    parameters = to_maxtext(checkpoint, layout)

    for layer in (None, 0):
        due, restored = checkpoint.weights(layer), from_maxtext(parameters, layout, layer)
        assert restored.keys() == due.keys()
        for name, weight in restored.items():
            # MaxText rounds a tied table to bfloat16 for the logits.
            rtol = 2**-7 if weight.format == "bfloat16" else 1e-6
            np.testing.assert_allclose(weight.values, widen(due[name].values), rtol, 1e-6, err_msg=name)
