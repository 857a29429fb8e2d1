"""What a verdict costs, as ratios to running the model. `python -m benchmarks.speed --help`."""
