"""Runs uv, on the package index that the user has set up for pip, whose settings uv does not read."""

from __future__ import annotations

import configparser
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs


def uv_pip(
    arguments: Sequence[str], python: str, environment: Mapping[str, str], prefix: Path, input: str = ""
) -> subprocess.CompletedProcess[str]:
    """`uv pip ARGUMENTS` for a side's interpreter, whose own environment is `prefix`."""
    import uv

    options = ["--python", python, "--color", "never", *_uv_options(environment, prefix)]
    return subprocess.run(
        [uv.find_uv_bin(), "pip", *arguments, *options],
        env=uv_environment(environment, prefix),
        input=input,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def uv_environment(environment: Mapping[str, str], prefix: Path) -> dict[str, str]:
    """`prefix` is the side's own environment. Whatever is set for uv itself wins."""
    pip = _pip_settings(environment, prefix)
    carried = {
        "UV_FIND_LINKS": ",".join(pip.get("find-links", "").split()),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        "SSL_CERT_FILE": pip.get("cert", ""),
    }
    if not _uv_has_index(environment):
        carried["UV_INDEX_URL"] = pip.get("index-url", "")
        carried["UV_EXTRA_INDEX_URL"] = " ".join(pip.get("extra-index-url", "").split())
        if carried["UV_EXTRA_INDEX_URL"]:
            # pip's rule: look in every index. By its own, uv stops at the first that has any release.
            carried["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    return {name: value for name, value in carried.items() if value} | dict(environment)


def _uv_options(environment: Mapping[str, str], prefix: Path) -> list[str]:
    no_index = _pip_settings(environment, prefix).get("no-index", "").lower() in ("1", "true", "yes", "on")
    return ["--no-index"] if no_index and not _uv_has_index(environment) else []


def _uv_has_index(environment: Mapping[str, str]) -> bool:
    if any(
        environment.get(name)
        for name in ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
    ):
        return True
    return any(
        os.path.isfile(file) and b"index" in file.read_bytes() for file in _uv_config_files(environment)
    )


def _uv_config_files(environment: Mapping[str, str]) -> list[Path]:
    if chosen := environment.get("UV_CONFIG_FILE"):
        return [Path(chosen)]
    folders = () if environment.get("UV_NO_CONFIG") else (Path(), *_config_folders("uv"), Path("/etc/uv"))
    return [folder / "uv.toml" for folder in folders]


def _config_folders(program: str) -> list[Path]:
    return [Path.home() / ".config" / program, platformdirs.user_config_path(program, False, roaming=True)]


def _pip_settings(environment: Mapping[str, str], prefix: Path) -> dict[str, str]:
    name = "pip.ini" if os.name == "nt" else "pip.conf"
    folders = [platformdirs.site_config_path("pip", False), Path("/etc"), Path.home() / ".pip"]
    files = [folder / name for folder in (*folders, *_config_folders("pip"), prefix)]
    if chosen := environment.get("PIP_CONFIG_FILE"):
        files = [] if chosen == os.devnull else [*files, Path(chosen)]
    parser = configparser.RawConfigParser()
    with suppress(configparser.Error, UnicodeError):
        parser.read(files, encoding="utf-8-sig")
    pairs = [pair for section in ("global", "install") if section in parser for pair in parser.items(section)]
    pairs += [(key[4:], value) for key, value in environment.items() if key.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in pairs}
