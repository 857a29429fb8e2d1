"""Everything that runs in a model's process. Names outside `__all__` are private."""

__all__: list[str] = []
