"""The built-in decoder as an engine."""
