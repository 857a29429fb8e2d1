"""The parts of a transformers model that run once on a whole input: see `core.towers`."""
