from bisect_hooks.core.settings import EngineInfo

INFO = EngineInfo(
    "toy",
    "Counts upwards.",
    modules=("numpy",),
    install="pip install numpy",
    own_settings=True,
    needs_model=False,
    environment=lambda settings: {"TOY_FIRST": "engine", "TOY_SECOND": "engine"},
)
