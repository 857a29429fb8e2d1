"""Writes the result: the checkpoint, its case file, the user's patches and the script. All of it, or nothing."""

from __future__ import annotations

import math
import os
import re
import shutil
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from bisect_cli.bundle.contents import code_name
from bisect_cli.bundle.privacy import shareable
from bisect_cli.bundle.write import case_document
from bisect_cli.case.paths import FUNCTION
from bisect_cli.case.types import Case, Side
from bisect_cli.errors import NoVerdict
from bisect_cli.report.model import Report
from bisect_cli.shrinking.course import Checkpoints, on_folder
from bisect_cli.shrinking.script import SCRIPT
from bisect_cli.shrinking.script.write import obstacle, script_for

CASE_FILE = "case.toml"


def write_folder(folder: Path, source: Path, checkpoints: Checkpoints, case: Case, report: Report) -> Path:
    """`source` holds the checkpoints as they were tried. Returns the case file."""
    draft = folder.with_name(f".bisect-cli-{uuid.uuid4().hex}.tmp")
    try:
        shutil.copytree(source, draft)
        case = on_folder(case, Path(), checkpoints)
        a = _with_own_code(case.a, case, draft)
        b = (
            replace(a, name="b")
            if case.a.settings == case.b.settings
            else _with_own_code(case.b, case, draft)
        )
        case = replace(case, a=a, b=b)
        (draft / CASE_FILE).write_text(_as_toml(case, report), encoding="utf-8")
        if not obstacle(case, report):
            script = script_for(case, report, draft)
            (draft / SCRIPT).parent.mkdir(exist_ok=True)
            (draft / SCRIPT).write_text(shareable(script, case), encoding="utf-8")
        if folder.is_dir():
            folder.rmdir()  # which fails if it has been filled meanwhile
        os.rename(draft, folder)
    except OSError as error:
        raise NoVerdict(f"-o could not write {folder}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder / CASE_FILE


def _with_own_code(side: Side, case: Case, draft: Path) -> Side:
    """A file that imports its neighbours would not run without them, and stays where it is."""
    settings = dict(side.settings)
    for key in ("patch", "entry"):
        if not (match := FUNCTION.fullmatch(str(settings.get(key, "")))):
            continue
        path, name = Path(match[1]), code_name(side.name, key)
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        imported = re.findall(r"^\s*(?:from|import)\s+(\w+)", text, re.MULTILINE)
        if "__file__" in text or any(
            path.with_name(f"{each}{end}").exists() for each in imported for end in ("", ".py")
        ):
            continue
        (draft / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, draft / name)
        settings[key] = f"{name}:{match[2]}"
    return Side(side.name, settings)


def _as_toml(case: Case, report: Report) -> str:
    document = case_document(case, report, case.prompts)
    a, b = document["a"], document["b"]
    shared = {key: value for key, value in a.items() if key in b and b[key] == value}
    own = {
        side: {key: value for key, value in settings.items() if key not in shared}
        for side, settings in (("a", a), ("b", b))
    }
    return tomlkit.dumps(_with_nan_for_null(shared | document | own))


def _with_nan_for_null(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nan_for_null(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nan_for_null(inner) for inner in value]
    return math.nan if value is None else value
