import numpy as np

from bisect_cli.recording.sources import Sources
from bisect_hooks.core.formats import widen
from bisect_hooks.decoder.checkpoint import Checkpoint


def test_sides_that_take_turns_are_not_reloaded_for_each_layers_weights(lab, monkeypatch):
    lab.pool.begin(None)
    sources = Sources(lab.pool, in_turn=True)
    sides = [sources.add(lab.side(name, {"cache_length": 32 + ord(name)})) for name in "ab"]
    turns = []
    monkeypatch.setattr(sources, "make_way", lambda source=None: turns.append(source.side.name))
    checkpoint = Checkpoint(lab.folder / "llama")
    for layer in range(4):
        for side in sides:
            found = side.weights(layer, ["q", "router"])
            assert list(found) == ["q"]
            np.testing.assert_allclose(widen(found["q"].values), widen(checkpoint.weights(layer)["q"].values))
    assert turns == sorted(turns)
