"""`bisect-cli import`: a folder of .npy files, with its tokens and a name table, as a trace."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from bisect_cli.case.documents import SUFFIXES, read_document
from bisect_cli.case.entries import Entry
from bisect_cli.case.names import names_table
from bisect_cli.case.paths import absolute, existing
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.report.text import plain
from bisect_hooks.capture.pieces import Point
from bisect_hooks.capture.script import MAX_STEPS, record
from bisect_hooks.capture.taps import send
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.names import IN_LAYER, OUTSIDE, unlabel

_STEP = re.compile(r"(?:step[-_ ]?)?(\d{1,9})", re.IGNORECASE)
_TOKENS = '{"prompt": [1, 415], "tokens": [5565, 302], "logprobs": [-0.4, -1.2]}'


class _Tokens(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: list[NonNegativeInt] = Field(min_length=1)
    tokens: list[NonNegativeInt] = Field(min_length=1, max_length=MAX_STEPS)
    logprobs: list[float | None] | None = None


def import_command(name: str, out: str, names: str | None, model: str | None, dtype: str | None) -> int:
    folder = existing("The folder", name, Path.cwd())
    if not folder.is_dir():
        raise CaseError(f"{folder} is a file. Give the folder that holds tokens.json and the .npy files.")
    given, table_file = _read_tokens(folder), names or _document(folder, "names")
    table = names_table(Entry("names", str(table_file))) if table_file else {}
    files, trace = _files_by_step(folder, len(given.tokens)), absolute(out, Path.cwd())
    try:
        with record(trace, model=model, names=table, dtype=dtype, engine="imported") as recording:
            request = recording.request(given.prompt)
            for number, token in enumerate(given.tokens):
                with request.step() as step:
                    for path in files.get(number, ()):
                        ours = unlabel(path.stem)[1] in (*IN_LAYER, *OUTSIDE)
                        send(Point(path.stem, asked=ours), _read_array(path))
                    step.chose(token, given.logprobs[number] if given.logprobs else None)
    except Refusal as refusal:
        raise CaseError(str(refusal)) from None
    except OSError as error:
        raise NoVerdict(
            f"{trace} cannot be written ({error.strerror}). Choose another place for -o."
        ) from None
    count = sum(map(len, files.values()))
    print(plain(f"Wrote {trace}: {len(given.tokens)} steps, from {count} .npy files."))
    return 0


def _document(folder: Path, stem: str) -> Path | None:
    files = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_file()}
    return next((files[stem + suffix] for suffix in SUFFIXES if stem + suffix in files), None)


def _read_tokens(folder: Path) -> _Tokens:
    path = _document(folder, "tokens")
    if path is None:
        raise CaseError(f"{folder} has no tokens.json. Write one like {_TOKENS}.")
    try:
        given = _Tokens.model_validate(read_document(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:60] or "its top"
        raise CaseError(f"{path} is wrong at {where}: {first['msg']}. Write it like {_TOKENS}.") from None
    if given.logprobs and len(given.logprobs) != len(given.tokens):
        raise CaseError(f"{path} has {len(given.tokens)} tokens, and needs as many logprobs.")
    if max(given.prompt + given.tokens) >= 2**31:
        raise CaseError(f"{path} has a number that is too large for a token id. Correct it.")
    return given


def _files_by_step(folder: Path, steps: int) -> dict[int, list[Path]]:
    """Files at the top are the prefill's."""
    found: dict[int, list[Path]] = {}
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        if path.suffix.lower() != ".npy" or path.name.startswith("._"):  # macOS leaves these in archives
            continue
        match = _STEP.fullmatch("0" if path.parent == folder else path.parent.name)
        if match is None or int(match[1]) >= steps:
            raise CaseError(
                f"{path.parent} is no step's folder. With {steps} tokens, they are step-0 to step-{steps - 1}."
            )
        found.setdefault(int(match[1]), []).append(path)
    return found


def _read_array(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # which cannot unpickle
    except Exception:  # numpy's parser of headers raises many kinds
        raise CaseError(
            f"{path} is cut short, or is no plain array. Pickles are never read: save it with numpy.save."
        ) from None
    if array.dtype == np.dtype("V2"):  # how numpy.save writes bfloat16
        return array.view(np.uint16)
    if array.dtype.kind != "f" and array.dtype.name != "uint16":
        raise CaseError(f"{path} holds {array.dtype.name}. Save floats: dequantise it, or move it out.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
