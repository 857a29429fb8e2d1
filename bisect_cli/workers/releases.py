"""`requires=`: a cached folder of packages that goes in front of a side's own.

uv resolves the requirements, preferring the releases that the side's interpreter already has, and only those
that differ are installed. The interpreter's own environment is never written to.
"""

from __future__ import annotations

import importlib.metadata
import json
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bisect_cli.cache_root import RELEASES, cache_root
from bisect_cli.case.requirements import parse_requirements
from bisect_cli.errors import NoVerdict, refused
from bisect_cli.progress import Progress
from bisect_cli.workers.cache import RunFolder, full_disk, needing_space
from bisect_cli.workers.indexes import uv_pip
from bisect_cli.workers.launch import digest

# Large, and built for the machine's accelerator: replaced only when the user names one of the group.
_FRAMEWORKS = ({"torch", "torchvision", "torchaudio", "triton"}, {"jax", "jaxlib"}, {"tensorflow"})
# Optional packages that libraries import whenever they are installed, and fail on if the release is too new.
_IMPORTED_ON_SIGHT = ("kernels",)
_PROBE = """
import importlib.metadata as m, json, sys
found = [(d.metadata["Name"], d.version, bool(d.read_text("direct_url.json"))) for d in m.distributions()]
print("\\n" + json.dumps([sys.prefix, sys.version, [each for each in found if each[0]]]))
"""


@dataclass(frozen=True)
class _Base:
    prefix: str
    version: str
    releases: dict[str, str]
    unpublished: list[str]  # installed from a checkout or a file, or a local build: no index has them


def overlay(
    requires: str, python: str, environment: Mapping[str, str], run: RunFolder, progress: Progress
) -> Path:
    wanted = parse_requirements(requires)
    base = _probe(python, environment, run.path)
    home = cache_root() / RELEASES if run.in_cache else run.path
    place = home / digest(sorted(map(str, wanted)), vars(base))
    with needing_space():
        home.mkdir(exist_ok=True)
        with FileLock(place.with_suffix(".lock")):
            if not place.is_dir():
                progress(f"Installing {', '.join(each.name + str(each.specifier) for each in wanted)}", None)
                builder = _Builder(python, base, environment, run, requires)
                folder = builder.build(wanted)
                if companions := _companions(folder, base, wanted):
                    folder = builder.build([*wanted, *companions])
                folder.rename(place)
    return place


def _probe(python: str, environment: Mapping[str, str], folder: Path) -> _Base:
    try:
        result = subprocess.run(
            [python, "-c", _PROBE], env=environment, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True
        )
        prefix, version, found = json.loads(result.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError):
        raise refused(f"{python} cannot list its packages. Check python=.") from None
    first = {str(canonicalize_name(name)): (release, direct) for name, release, direct in reversed(found)}
    unpublished = sorted(name for name, (release, direct) in first.items() if direct or "+" in release)
    return _Base(prefix, version, {name: release for name, (release, _) in first.items()}, unpublished)


def _satisfied(requirement: Requirement, base: _Base) -> bool:
    release = base.releases.get(canonicalize_name(requirement.name))
    return bool(release and not requirement.url and requirement.specifier.contains(release, prereleases=True))


def _companions(folder: Path, base: _Base, wanted: Sequence[Requirement]) -> list[Requirement]:
    """The ranges that the new releases declare for optional packages which the base has in another release."""
    names = (set(_IMPORTED_ON_SIGHT) & set(base.releases)) - {canonicalize_name(each.name) for each in wanted}
    declared = {
        line.partition(";")[0]
        for distribution in importlib.metadata.distributions(path=[str(folder)])
        for line in distribution.requires or ()
        if re.split(r"[^\w.-]", line)[0] in names
    }
    return [each for each in map(Requirement, sorted(declared)) if not _satisfied(each, base)]


class _Builder:
    def __init__(
        self, python: str, base: _Base, environment: Mapping[str, str], run: RunFolder, requires: str
    ) -> None:
        self._base, self._run, self._requires = base, run, requires
        self._python, self._environment = python, environment

    def build(self, wanted: Sequence[Requirement]) -> Path:
        work = self._run.new()
        (target := work / "packages").mkdir()
        if pins := self._resolve(wanted, work):
            listed = _write(work / "install.txt", pins)
            # Copied: a hard link would stamp as changed every other environment's copy of each file.
            self._uv("install", "--no-deps", "--link-mode", "copy", "--target", str(target), "-r", listed)
        return target

    def _resolve(self, wanted: Sequence[Requirement], work: Path) -> list[str]:
        """The pins that the base does not already meet."""
        base = self._base
        changed = {
            canonicalize_name(each.name) for each in wanted if each.extras or not _satisfied(each, base)
        }
        if not changed:
            return []
        frameworks = {name for group in _FRAMEWORKS if not group & changed for name in group}
        kept = (frameworks.union(base.unpublished) & set(base.releases)) - changed
        asked = [str(each) for each in wanted if canonicalize_name(each.name) not in kept]
        # An override whose marker is never true takes a package, and all that it needs, out of the resolution.
        overrides = _write(work / "overrides.txt", [f"{name}; sys_platform == 'never'" for name in kept])
        # uv prefers the releases that it finds in its output file.
        present = [f"{name}=={release}" for name, release in base.releases.items()]
        output = _write(
            work / "pins.txt", [pin for pin in present if re.fullmatch(r"[\w.-]+==\d[\w.]*", pin)]
        )
        arguments = [_write(work / "wanted.txt", asked), "--override", overrides, "-o", output]
        self._uv("compile", *arguments, "--no-header", "--no-annotate")
        lines = Path(output).read_text(encoding="utf-8").splitlines()
        return [line for line in lines if line[:1].isalnum() and not _satisfied(Requirement(line), base)]

    def _uv(self, *arguments: str) -> None:
        result = uv_pip(arguments, self._python, self._environment, Path(self._base.prefix))
        if result.returncode == 0:
            return
        said = " ".join(re.sub(r"[×╰─▶│├]", " ", result.stderr).split())
        if "No space left" in said:
            raise full_disk()
        if "No solution found" in said:
            reason = said[max(said.find("Because"), 0) :].partition(" hint:")[0][:400]
            raise refused(
                f"No releases fit requires={self._requires}. Check the names and versions. uv says: {reason}"
            )
        raise NoVerdict(
            f"requires={self._requires} could not be installed. Check the network and your package index, or "
            "install it yourself and name that environment with python=.",
            log=result.stderr,
        )


def _write(path: Path, lines: Sequence[str]) -> str:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)
