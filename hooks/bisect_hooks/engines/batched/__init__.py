"""What the vllm and sglang engines share: a scheduler packs many sequences into flat rows, over a paged cache.

`engine` and `arguments` run in the side's own process, and the rest inside each rank. This is no engine itself.
"""
