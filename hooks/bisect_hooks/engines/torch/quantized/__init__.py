"""Quantised checkpoints: what they need in order to load, and their weights as the kernels see them."""
