"""mlx-lm on MLX's own CPU build. The tests of real faults need this very release."""

import sys


def build(environment):
    environment.create()
    backend = "mlx" if sys.platform == "darwin" else "mlx[cpu]"
    environment.install(f"{backend}==0.32.5", "mlx-lm==0.32.2")
    # Checks the list, and leaves bytecode for just the modules that are used, to start sooner.
    environment.run(environment.python, "-c", "import mlx_lm", env={"PYTHONDONTWRITEBYTECODE": ""})
