"""Checks where the views of a report may go, and writes each one whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from bisect_cli.cli.invocation import Invocation
from bisect_cli.cli.options import Output
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.report.model import Error, Report

STDOUT = "-"


def targets(output: Output) -> dict[str, str]:
    """Where each view that was asked for goes."""
    return {view: target for view, target in vars(output).items() if isinstance(target, str)}


def takes_stdout(output: Output) -> bool:
    return any(target in (STDOUT, "/dev/stdout") for target in targets(output).values())


def check_outputs(output: Output, inputs: Iterable[Path]) -> None:
    places: dict[str, str] = {}
    for view, target in targets(output).items():
        place = target if target == STDOUT else os.path.realpath(_path(target))
        if places.setdefault(place, view) != view and place != os.devnull:
            raise CaseError(f"--{places[place]} and --{view} both write to {target}. Give each its own file.")
        if view == "bundle" and not target.lower().endswith(".zip"):
            raise CaseError(f"--bundle writes a zip file, and {target!r} does not end in .zip. Try bug.zip.")
        if problem := _problem(target, inputs):
            raise CaseError(f"--{view} cannot write {target!r}: {problem}. Choose another path.")


def write_outputs(
    invocation: Invocation, report: Report, output: Output, pack: Callable[[], bytes] | None = None
) -> None:
    """JSON goes last: if another view fails, the JSON says so, in step with the exit status."""
    for view, target in reversed(targets(output).items()):
        try:
            _write(target, pack() if pack and view == "bundle" else _render(view, report))
        except OSError as error:
            raise NoVerdict(f"--{view} could not write {target}: {error.strerror}.") from None
    invocation.json = None


def write_failure(invocation: Invocation, message: str, log: str | None) -> None:
    if invocation.json is None or _problem(invocation.json, invocation.inputs):
        return
    message, log = _encodable(message), log and _encodable(log)
    report = Report.model_validate(
        {"verdict": "inconclusive", "summary": message, "error": Error(message=message, log=log)}
    )
    with contextlib.suppress(OSError):  # the message is on standard error already
        _write(invocation.json, _render("json", report))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _render(view: str, report: Report) -> str:
    if view == "json":
        from bisect_cli.report.views.json_file import to_json

        return to_json(report)
    if view == "markdown":
        from bisect_cli.report.views.markdown import to_markdown

        return to_markdown(report)
    from bisect_cli.report.views.html import to_html

    return to_html(report)


def _path(target: str) -> Path:
    return Path(os.path.expanduser(target))


def _problem(target: str, inputs: Iterable[Path]) -> str | None:
    if target == STDOUT:
        return None
    if target.startswith("-"):
        return "that is an option, and the file's name is missing"
    path = _path(target)
    try:
        if path.is_dir() or target.endswith(("/", os.sep)):
            return "it is a folder"
        if path.exists() and not os.access(path, os.W_OK):
            return "it is read-only"
        if path.exists() and not path.is_file():
            return None  # a pipe or a device
        if path.exists() and any(_is_input(path, given) for given in inputs):
            return "it is one of the inputs"
        probe = _beside(path.resolve())
        probe.touch(exist_ok=False)
        probe.unlink()
    except FileNotFoundError:
        return f"there is no folder {path.parent} to write it in"
    except OSError as error:
        return str(error.strerror).lower()
    return None


def _is_input(path: Path, given: Path) -> bool:
    if os.path.isfile(given):
        return path.samefile(given)
    is_side = any(os.path.isfile(given / name) for name in ("config.json", "manifest.json"))
    if not is_side or not path.parent.samefile(given):
        return False
    with path.open("rb") as file:  # in a checkpoint's or a trace's folder, only an earlier report may go
        start = file.read(1 << 20)
    return b'"tool_version"' not in start and (path.suffix == ".json" or b"bisect-cli" not in start)


def _beside(path: Path) -> Path:
    return path.with_name(f".bisect-cli-{uuid.uuid4().hex}.tmp")


def _write(target: str, data: str | bytes) -> None:
    if isinstance(data, str):
        data = (data if data.endswith("\n") else data + "\n").encode(errors="backslashreplace")
    path = _path(target)
    if target in (STDOUT, "/dev/stdout"):
        sys.stdout.flush()
        sys.stdout.buffer.write(data)  # UTF-8, whatever the console's encoding
        sys.stdout.buffer.flush()
    elif path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        path = path.resolve()
        partial = _beside(path)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, partial)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
