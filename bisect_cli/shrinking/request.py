"""All that can be found wrong with a shrink before an engine starts."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from bisect_cli.case.addresses import is_server, shows_tensors
from bisect_cli.case.types import Case, Side
from bisect_cli.errors import CaseError
from bisect_cli.progress import Progress
from bisect_cli.shrinking.checkpoint import CONFIG, Checkpoint, read_checkpoint
from bisect_cli.workers.models import resolve
from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines import engine_info
from bisect_hooks.modules.adapter_files import is_adapter

_WAY_OUT = "Give a checkpoint that both sides load, or use `run --bundle` to report the fault as it is."


def checked_folder(out: str) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(out)))
    try:
        if os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir() or any(folder.iterdir())):
            raise CaseError(
                f"{out or folder} exists already, and shrink overwrites nothing. Give -o a new folder."
            )
        if folder == Path.cwd():
            raise CaseError("-o names the working folder. Give it a new folder.")
        os.rmdir(tempfile.mkdtemp(dir=folder.parent))
    except OSError as error:
        raise CaseError(
            f"-o cannot write in {folder.parent}: {error.strerror}. Choose another path."
        ) from None
    return folder


def check_case(case: Case) -> None:
    for side in (case.a, case.b):
        if what := _obstacle(side):
            raise _cannot(side, what)
    if case.options.referee:
        raise CaseError("shrink cannot cut the model of --referee along with the sides'. Leave it out.")
    if any(prompt.needs_processor for prompt in case.prompts):
        raise CaseError(
            "shrink turns each prompt into token ids, which cannot stand for an image, a sound or a second text. "
            "Use `search --bundle`."
        )


def checkpoints_of(case: Case, progress: Progress) -> tuple[Checkpoint, ...]:
    """One, if the sides share it."""
    found: dict[Path, Checkpoint] = {}
    for side in (case.a, case.b):
        folder = resolve(side.settings["model"], progress=progress).resolve()
        if folder.is_dir() and is_adapter(folder):
            raise _cannot(side, "is an adapter")
        if not (folder / CONFIG).is_file() or not any(folder.glob("*.safetensors")):
            raise _cannot(side, "is no folder with a config.json and safetensors weights")
        try:
            found[folder] = found.get(folder) or read_checkpoint(folder)
        except Refusal as refusal:
            raise CaseError(str(refusal)) from None
    return tuple(found.values())


def _obstacle(side: Side) -> str | None:
    if side.trace:
        return "is a trace, and each smaller model has to be run"
    if is_server(side) or not shows_tensors(side):
        return "is a server or a runtime that shows no layers, and cannot be given another model"
    model, info = str(side.settings.get("model", "")), engine_info(side.settings["engine"])
    if not model:
        return "names no model"
    if info.suffixes or os.path.isfile(model):
        return "runs a converted file, which shrink cannot convert anew"
    return next(
        (f"has the setting {key}, a second model" for key in ("adapter", "draft") if key in side.settings),
        None,
    )


def _cannot(side: Side, what: str) -> CaseError:
    return CaseError(f"This case cannot be shrunk: side {side.name.upper()} {what}. {_WAY_OUT}")
