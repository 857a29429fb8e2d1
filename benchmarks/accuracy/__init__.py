"""How often the tool is right: `python -m benchmarks.accuracy --help`. `trial.py` says how to add a suite."""
