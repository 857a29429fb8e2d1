"""Gathers a bundle's arrays while the traces still exist, and packs them with the case and the report."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bisect_cli.bundle.contents import (
    CASE,
    MAX_BYTES,
    REPORT,
    SHRUNK,
    code_name,
    has_checkpoint,
    holds,
    media_name,
)
from bisect_cli.bundle.culprit import culprit_files
from bisect_cli.bundle.privacy import shareable, with_shareable_prompts
from bisect_cli.bundle.traces import trimmed
from bisect_cli.case.bodies import as_request
from bisect_cli.case.lending import with_lenders
from bisect_cli.case.media import is_here
from bisect_cli.case.paths import FUNCTION
from bisect_cli.case.secrets import REDACTED, redact
from bisect_cli.case.types import Case, Options, Prompt
from bisect_cli.errors import NoVerdict
from bisect_cli.explain.outcome import Outcome
from bisect_cli.judge.results import SIDES, Finding
from bisect_cli.recording.trace_prompts import prompts_beside
from bisect_cli.report.build.report import as_reported
from bisect_cli.report.model import Report
from bisect_cli.report.views.json_file import to_json
from bisect_cli.report.views.markdown import to_markdown
from bisect_hooks.core.trace import Trace
from bisect_hooks.media.files import bytes_of

ARRAY_BYTES = 22_000_000  # of the culprit and both traces, before compression
MAX_CODE_BYTES = 1 << 20
_SPARE = ("a.trace", "b.trace", "culprit", SHRUNK)  # left out in this order, until the bundle fits

_README = """A bug report written by bisect-cli.

{holds}

    bisect-cli show THIS.zip    draws the report
    bisect-cli run THIS.zip     says: the same fault, another, or gone

Unless there is a shrunk/ folder, give your copy of the model with -s model=MODEL. If the case names an interpreter,
give yours with -s python=PYTHON.

report.md, report.json    the report
case.json                 the settings, the options and the prompt
media/                    the prompt's images and sounds, as they were given
a.trace, b.trace          each side's sketches, and the culprit's layer
culprit/                  the faulty operation, as arrays for numpy.load. expected and actual are [row, channel],
                          and positions, steps and allowances say which rows. inputs/ has the layer's input ("in")
                          and its earlier tensors on those rows, and for attention the keys and values by position.
                          weights/ has the operation's own weight. Of a wrong weight, the first rows are given.
shrunk/                   after `shrink`: the small checkpoint, which `run THIS.zip` uses, and code/reproduce.py, which
                          runs both sides without bisect-cli
code/                     the patch or entry files that the case names. Read them before you add --trust.
"""


@dataclass(frozen=True)
class _Arrays:
    """The traces and the culprit of one run, as files."""

    case: Case
    first: Finding | None  # as the run's report has it
    files: dict[str, bytes]
    left_out: list[str]


class Bundler:
    def __init__(self) -> None:
        self._arrays: _Arrays | None = None

    def gather(self, outcome: Outcome) -> None:
        fault = outcome.faults[0] if outcome.faults else None
        culprit = fault.finding if fault else None
        files, left_out = culprit_files(fault) if fault else ({}, [])
        lines = outcome.passes.work.lines
        line = next((line for line in lines if culprit and line.number == culprit.request), lines[0])
        room = (ARRAY_BYTES - sum(map(len, files.values()))) // 2
        for side in SIDES:
            trace = trimmed(outcome.traces.of(side), line, culprit, outcome.case, room)
            files |= {f"{side}.trace/{name}": data for name, data in trace.items()}
            if not trace:
                left_out.append(f"{side}.trace")
        self._arrays = _Arrays(outcome.case, as_reported(culprit) if culprit else None, files, left_out)

    def pack(self, case: Case, report: Report) -> bytes:
        prompts = _prompts(case, report)
        files, left_out = _report_and_inputs(case, report, prompts), []
        remarks = code_left_out(case, report)
        if report.shrink:
            remarks += [
                shareable(note.message, case) for note in report.shrink.notes if note.kind == "script"
            ]
        if self._arrays is None:
            remarks.append("This kind of comparison keeps no traces and no culprit's arrays.")
        elif (self._arrays.case, self._arrays.first) != (with_lenders(case), report.first):
            remarks.append(
                "There are no traces and no culprit's arrays: the fault did not come back to be recorded."
            )
        else:
            files |= self._arrays.files
            left_out += self._arrays.left_out
        if (shrunk := _shrunk_files(case, report)) is None:
            left_out.append(SHRUNK)
        else:
            files |= shrunk

        spare = [folder for folder in _SPARE if any(name.startswith(f"{folder}/") for name in files)]
        while True:
            files[CASE] = _case_file(case, report, prompts, has_checkpoint(files))
            data = _zipped({"README.txt": _readme(files, left_out, remarks), **files})
            if len(data) < MAX_BYTES:
                return data
            if not spare:
                raise NoVerdict(
                    "The case and its report alone are over a bundle's 25 MB. "
                    "Use fewer or shorter prompts, or smaller files."
                )
            folder = spare.pop(0)
            files = {name: content for name, content in files.items() if not name.startswith(f"{folder}/")}
            left_out.append(folder)


def code_left_out(case: Case, report: Report) -> list[str]:
    """A sentence for each file. A trace may be a stranger's, and must not get any file of ours into a bundle."""
    return [
        f"Side {side.name.upper()} is a trace, so its {key} file is not in the bundle. "
        "Share it too, or the case cannot be run again."
        for side, shown in ((case.a, report.sides.a), (case.b, report.sides.b))
        for key in ("patch", "entry")
        if side.trace and FUNCTION.fullmatch(str(shown.settings.get(key, "")))
    ]


def _report_and_inputs(case: Case, report: Report, prompts: Sequence[Prompt]) -> dict[str, bytes]:
    shared = Report.model_validate(shareable(json.loads(to_json(report)), case))
    texts = {REPORT: to_json(shared), "report.md": to_markdown(shared), **_code(case)}
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    media = [each for prompt in prompts for each in prompt.media if is_here(each)]
    return files | {media_name(each): bytes_of(each) for each in media}


def _case_file(case: Case, report: Report, prompts: Sequence[Prompt], with_checkpoint: bool) -> bytes:
    document = case_document(case, report, prompts)
    if with_checkpoint:
        for side in (case.a, case.b):
            inside = Path(side.settings["model"]).relative_to(case.a.settings["model"])
            document[side.name]["model"] = f"./{(SHRUNK / inside).as_posix()}"
    return json.dumps(document, indent=1).encode()


def _readme(files: Mapping[str, bytes], left_out: Sequence[str], remarks: Sequence[str]) -> bytes:
    text = _README.format(holds=holds(files))
    if left_out:
        text += f"\nLeft out, for its size: {', '.join(left_out)}\n"
    for remark in remarks:
        text += f"\n{remark}\n"
    return text.encode()


def _shrunk_files(case: Case, report: Report) -> dict[str, bytes] | None:
    """None if they cannot fit."""
    if not (report.shrink and report.shrink.folder):
        return {}
    folder = Path(report.shrink.folder)
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    if sum(path.stat().st_size for path in paths) > 2 * MAX_BYTES:  # weights hardly compress
        return None
    files = {f"{SHRUNK}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in paths}
    code = {name: data.decode(errors="replace") for name, data in files.items() if name.endswith(".py")}
    return files | {name: shareable(text, case).encode() for name, text in code.items()}


def _zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _prompts(case: Case, report: Report) -> Sequence[Prompt]:
    """A trace's become the ids that they ran as, unless those would not say all."""
    trace = case.a.trace or case.b.trace
    if not (report.requests and trace):
        return with_shareable_prompts(case, report).prompts
    written = prompts_beside(Trace(trace), case.prompts, need_files=False)
    return [
        replace(
            prompt if prompt.needs_processor else Prompt(token_ids=tuple(r.token_ids)),
            batch=r.batch,
            series=r.series,
        )
        for prompt, r in zip(written, report.requests)
    ]


def case_document(case: Case, report: Report, prompts: Sequence[Prompt]) -> dict[str, Any]:
    """A side that was a trace becomes the settings that it was recorded with."""
    document: dict[str, Any] = {}
    for side, shown in ((case.a, report.sides.a), (case.b, report.sides.b)):
        settings = shareable(redact(shown.settings if side.trace else side.settings), case)
        document[side.name] = {key: value for key, value in settings.items() if REDACTED not in str(value)}
    options = {key: value for key, value in asdict(case.options).items() if value != getattr(Options(), key)}
    run = {key: value for key, value in options.items() if key not in ("cache", "dry_run")}
    if report.requests and (case.a.trace or case.b.trace):
        run["steps"] = len(report.requests[0].b.tokens) or case.options.steps
    requests = [
        as_request(
            replace(prompt, media=tuple(replace(each, path=media_name(each)) for each in prompt.media))
        )
        for prompt in prompts
    ]
    document["run"] = shareable(run, case)
    if requests:
        document["requests"] = requests
    return document


def _code(case: Case) -> dict[str, str]:
    files = {}
    for side in (case.a, case.b):
        for key in ("patch", "entry"):
            match = FUNCTION.fullmatch(str(side.settings.get(key, "")))
            if match and (path := Path(match[1])).is_file() and path.stat().st_size <= MAX_CODE_BYTES:
                text = path.read_text(encoding="utf-8-sig", errors="replace")
                files[code_name(side.name, key)] = shareable(text, case)
    return files
