"""The real uv, against a folder of tiny wheels."""

import importlib.metadata
import os
import zipfile

import pytest

from bisect_cli.errors import NoVerdict
from bisect_cli.workers.cache import RELEASES
from bisect_cli.workers.indexes import uv_environment
from tests.workers.toys import described, toy


def wheel(folder, name, version, *needs):
    info = f"{name}-{version}.dist-info"
    metadata = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        *(f"Requires-Dist: {n}" for n in needs),
    ]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", f"release = {version!r}")
        archive.writestr(f"{info}/METADATA", "\n".join(metadata) + "\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


@pytest.fixture
def index(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return tmp_path


def test_only_what_the_interpreter_lacks_is_installed_and_only_once(index, cache):
    wheel(index, "widget", "1.0", "jax", "numpy>=1", "pyjson5<0.2")
    wheel(index, "widget", "2.0")
    for name, version in [
        ("numpy", importlib.metadata.version("numpy")),
        ("numpy", "99"),
        ("pyjson5", "0.1"),
    ]:
        wheel(index, name, version)
    side = toy(
        requires="widget==1.0", on_load="import widget, pyjson5", say="[widget.release, pyjson5.release]"
    )
    assert described(side, cache=False)[0] == ["1.0", "0.1"]
    assert {path.name for path in (cache / RELEASES).glob("*/*.py")} == {"widget.py", "pyjson5.py"}
    assert importlib.metadata.version("pyjson5") != "0.1"
    (index / "widget-1.0-py3-none-any.whl").unlink()
    assert described(side, cache=False)[0] == ["1.0", "0.1"]


def test_an_unknown_release_is_refused_and_leaves_nothing(index, cache):
    wheel(index, "widget", "1.0")
    with pytest.raises(NoVerdict, match="Side B .* No releases fit requires=widget==3") as caught:
        described(toy(requires="widget==3"))
    assert caught.value.refused
    assert not [path for path in (cache / RELEASES).iterdir() if path.is_dir()]


def test_pips_index_is_used_unless_uv_has_its_own(tmp_path):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = file:///mirror\n")
    variables = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "UV_NO_CONFIG": "1"}
    assert uv_environment(variables, tmp_path)["UV_INDEX_URL"] == "file:///mirror"
    assert "UV_INDEX_URL" not in uv_environment({**variables, "UV_DEFAULT_INDEX": "file:///own"}, tmp_path)


def test_a_release_is_found_in_any_of_pips_indexes(index, monkeypatch):
    for variable, version in [("PIP_INDEX_URL", "1.0"), ("PIP_EXTRA_INDEX_URL", "2.0")]:
        (folder := index / version / "widget").mkdir(parents=True)
        wheel(folder, "widget", version)
        (name,) = os.listdir(folder)
        (folder / "index.html").write_text(f'<a href="{name}">{name}</a>')
        monkeypatch.setenv(variable, folder.parent.as_uri())
    monkeypatch.delenv("PIP_NO_INDEX")
    assert described(toy(requires="widget==1.0", say="__import__('widget').release"))[0] == "1.0"
