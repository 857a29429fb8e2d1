"""The published releases of a package. uv is asked, so that the index is the one that will install them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import Version

from bisect_cli.case.requirements import parse_requirements
from bisect_cli.case.secrets import scrub
from bisect_cli.errors import NoVerdict
from bisect_cli.workers.indexes import uv_pip
from bisect_hooks.core.settings import family

MOST_RELEASES = 500


def releases(package: str, good: str, bad: str, settings: Mapping[str, Any]) -> list[str]:
    """From `good` to `bad`, with no pre-release and no yanked one between them."""
    low, high = sorted((good, bad), key=Version)
    found = [high]
    # uv cannot list releases, but it names the newest under a bound, and reads only the index to do so.
    while release := _newest(f"{package}>={Version(low).public},<{Version(found[-1]).public}", settings):
        if Version(release) <= Version(low) or Version(release).public == Version(low).public:
            break
        found.append(release)
        if len(found) > MOST_RELEASES:
            raise NoVerdict(
                f"{package} has over {MOST_RELEASES} releases in that range. Give a narrower one."
            )
    return [*found, low] if high == good else [low, *reversed(found)]


def requirements_but(settings: Mapping[str, Any], package: str) -> list[str]:
    wanted = parse_requirements(settings.get("requires", ""))
    return [str(each) for each in wanted if canonicalize_name(each.name) != canonicalize_name(package)]


def pins(settings: Mapping[str, Any], package: str) -> bool:
    return len(requirements_but(settings, package)) < len(parse_requirements(settings.get("requires", "")))


def _newest(requirement: str, settings: Mapping[str, Any]) -> str | None:
    python = settings.get("python", sys.executable)
    prefix = Path(python).parent.parent
    environment = {**os.environ, **{name: str(value) for name, value in family(settings, "env.").items()}}
    arguments = ["compile", "-", "--no-deps", "--prerelease", "disallow", "--no-header", "--no-annotate"]
    result = uv_pip(arguments, python, environment, prefix, input=requirement)
    if result.returncode == 0:
        return next(line.partition("==")[2].split()[0] for line in result.stdout.splitlines() if "==" in line)
    if "No solution found" in result.stderr:
        return None
    raise NoVerdict(
        f"The releases of {requirement} could not be listed. Check the network and your package index.",
        log=scrub(result.stderr, settings),
    )
