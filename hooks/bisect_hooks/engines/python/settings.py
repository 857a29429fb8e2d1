from __future__ import annotations

import os

from bisect_hooks.core.devices import gpus_of_jax, jax_takes_a_tpu
from bisect_hooks.core.settings import EngineInfo, Setting, Settings


def _environment(settings: Settings) -> dict[str, str]:
    # A JAX model would take three quarters of a GPU at once, and leave the other side none.
    return {"XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")}


INFO = EngineInfo(
    name="python",
    summary="Your own model in JAX, Flax, torch or numpy: a function, a module, or a whole engine.",
    modules=("numpy",),
    install="pip install numpy",
    settings=(
        Setting(
            "entry", str, "FILE.py:FUNC, given the settings; returns the model.", runs_code=True, path=True
        ),
    ),
    needs_model=False,
    environment=_environment,
    exclusive=jax_takes_a_tpu,
    gpus=gpus_of_jax,
)
