"""vLLM, in the user's own environment."""
