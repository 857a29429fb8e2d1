"""The built-in decoder: the `jax` engine runs it jitted, and the referee runs it on numpy."""
