"""LiteRT-LM's own loop: its tokenizer, template, cache, sampler and stops. It shows no tensors."""
