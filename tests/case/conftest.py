import pytest

from bisect_cli.case import addresses, command, settings
from bisect_hooks.core.settings import EngineInfo
from bisect_hooks.engines import engine_info

# Only declarations: a case is built from these alone, and never starts an engine.
OPEN = EngineInfo("open", "Has keys of its own.", (), "", own_settings=True, own_files=(".yml",))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    engines = {"jax": engine_info("jax"), "torch": engine_info("torch"), "open": OPEN}
    monkeypatch.setattr(settings, "engine_names", lambda: list(engines))
    for module in (settings, command, addresses):
        monkeypatch.setattr(module, "engine_info", engines.__getitem__)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def write(folder):
    def write(name, content="", encoding="utf-8"):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write
