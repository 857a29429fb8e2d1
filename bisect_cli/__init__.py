"""Find where two configurations of a language model diverge."""
