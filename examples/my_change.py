"""A change to a transformers model with a slip in it, for `-b patch=examples/my_change.py:apply`."""


def apply(model):
    """Called with the loaded model before it runs. Here one layer's attention scale comes out 5% too large."""
    layers = model.model.layers
    layers[min(17, len(layers) - 1)].self_attn.scaling *= 1.05
