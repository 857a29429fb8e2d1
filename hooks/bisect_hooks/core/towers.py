"""Names for the points of a tower: a part of a model that runs once on its whole input, and not token by token.

An encoder is one, and so are a vision model and its projector. A model with no decoder is all tower. Its points go
through the usual tap, at step 0 and outside the layers, named as transformers has its modules:

    tower:PATH            a module's first output
    tower:PATH:input      its first input; any other is `tower:PATH:input.ARGUMENT`
    tower:PATH:call2      the same again, for a module that is called twice
    tower:inputs.KEY      what the processor made, with `tower:inputs.KEY:shape` beside it
    tower:output          of a model with no decoder: its embedding, scores or logits

A row is the last axis of the tensor (a convolution's channels), and its position counts the other axes flat. So for
one text it is the token's place, and for one image the patch's. A weight is `tower:PATH.weight`, outside the layers.
"""

from __future__ import annotations

import numpy as np

from bisect_hooks.core.names import TOWER
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import Site

OUTPUT = f"{TOWER}output"
INPUTS = f"{TOWER}inputs."
HIDDEN = f"{TOWER}last_hidden_state"  # where pooling follows
# Of a side that has a `tower_format`: the rows of `embed` that stand for an image. Only the reference names them so.
EMBEDDINGS = f"{TOWER}image_embeddings"
SHAPE = ":shape"
# `tower:PATH:cache` is offered where the cache of a cross-attention no longer holds what it was given. Its one row
# is the step, the layer, 0 for keys or 1 for values, the positions written, those held, and the largest error.
CROSS_CACHE = ":cache"
_KINDS = "fib"  # of an input's values: floats, whole numbers, or flags


def tower_site(request: int, sequence: int, name: str) -> Site:
    return Site(request, sequence, 0, None, name if name.startswith(TOWER) else TOWER + name)


def offer_rows(tap: Tap, site: Site, values: np.ndarray, format: str | None = None) -> np.ndarray:
    """Offer all of a numpy array. Returns it, or a copy that holds the tap's rows."""
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    given = tap(site, np.arange(len(rows)), rows, format)
    if given is None:
        return values
    rows = rows.astype(np.float32)
    rows[given.positions] = given.values
    return rows.reshape(values.shape)


def offer_input(tap: Tap, request: int, sequence: int, key: str, values: np.ndarray) -> None:
    """What a processor made for one sequence, kept whole so that the trace can be replayed without the file."""
    kind = _KINDS.find(values.dtype.kind.replace("u", "i"))
    if values.size and kind >= 0:
        shape = np.array([kind, *values.shape], np.float32)
        offer_rows(tap, tower_site(request, sequence, INPUTS + key + SHAPE), shape)
        offer_rows(tap, tower_site(request, sequence, INPUTS + key), values.astype(np.float32))


def input_from_rows(rows: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Undoes `offer_input`. Raises ValueError or IndexError where the two do not fit."""
    kind, *sizes = (int(number) for number in shape.ravel())
    return rows.reshape(sizes).astype((np.float32, np.int64, np.bool_)[kind])
