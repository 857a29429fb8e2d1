"""A short script that runs both sides of a shrunk case with their own libraries, and without bisect-cli.

`write` fills in the templates, one for each engine. `trial` runs the result, since a fault that is plain inside a
layer may be too small to show in the output.
"""

SCRIPT = "code/reproduce.py"  # beside the config, it would be taken for the model's own code
