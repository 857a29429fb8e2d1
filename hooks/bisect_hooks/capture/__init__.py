"""Reads tensors out of any Python model: `tap`, hooks on whole modules, and `record` for a user's script."""
