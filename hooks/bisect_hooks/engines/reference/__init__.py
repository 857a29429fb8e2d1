"""Stock transformers in float32, one layer at a time: the referee of every architecture that it has."""
