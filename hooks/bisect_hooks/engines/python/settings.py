from __future__ import annotations

from bisect_hooks.core.devices import gpus_of_jax, jax_environment, jax_takes_a_tpu
from bisect_hooks.core.settings import EngineInfo, Setting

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
    environment=jax_environment,
    exclusive=jax_takes_a_tpu,
    gpus=gpus_of_jax,
)
