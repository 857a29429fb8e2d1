from tests.compare.conftest import lab  # noqa: F401
