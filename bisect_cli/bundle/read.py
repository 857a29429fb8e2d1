"""Opens a bundle. It is a stranger's file: only members with names of our own are read, each up to a limit."""

from __future__ import annotations

import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from bisect_cli.bundle.contents import CASE, MAX_BYTES, MEDIA_NAME, REPORT, SHRUNK, code_name, has_checkpoint
from bisect_cli.cache_root import keep_files
from bisect_cli.case.arguments import Arguments
from bisect_cli.case.build import build_case
from bisect_cli.case.chats import TEMPLATE_FIELDS, messages_from
from bisect_cli.case.documents import parse_json
from bisect_cli.case.entries import entries
from bisect_cli.case.files import MAX_SETTINGS_BYTES
from bisect_cli.case.media import KINDS, SOURCE
from bisect_cli.case.paths import FUNCTION, existing, is_network_path
from bisect_cli.case.types import Case, Options
from bisect_cli.errors import CaseError
from bisect_cli.report.likeness import same_fault
from bisect_cli.report.model import Report
from bisect_cli.report.views import json_file

MAX_MEMBERS = 1000
MAX_UNPACKED_BYTES = 256 << 20
MAX_CASE_BYTES = 32 << 20

_PROMPT_KEYS = ("text", "messages", "token_ids", "length")
_REQUEST_KEYS = {
    *_PROMPT_KEYS,
    "text_pair",
    "batch",
    "series",
    "chat_template_kwargs",
    *TEMPLATE_FIELDS,
    *KINDS,
}
_CHECKPOINT_NAME = re.compile(
    rf"{SHRUNK}/(b/)?(model\.safetensors|(generation_|hf_quant_|sentence_bert_|[0-9]_\w+/)?config\.json|modules\.json)",
    re.ASCII,
)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


def is_bundle(source: object) -> bool:
    return (
        isinstance(source, str | os.PathLike)
        and str(source).lower().endswith(".zip")
        and not os.path.isdir(source)
    )


class Bundle:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.path = existing("The bundle", name, Path.cwd())
        if self.path.stat().st_size > MAX_BYTES:
            raise self._refusal(f"it is over the limit of {MAX_BYTES // 10**6} MB")
        with self._opened() as archive:
            members = archive.infolist()
        if len(members) > MAX_MEMBERS:
            raise self._refusal(f"it has more files than the limit of {MAX_MEMBERS:,}")
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise self._refusal(f"unpacked, it is over the limit of {MAX_UNPACKED_BYTES >> 20} MB")
        names = [member.filename.replace("\\", "/") for member in members]
        if any(name.startswith("/") or ":" in name or ".." in name.split("/") for name in names):
            raise self._refusal("a file in it has a path that leaves its folder")
        # Only deflate is unpacked a bounded piece at a time.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise self._refusal("it is compressed by another method than deflate")
        # Unpacked and zipped again, as a browser and a file manager may do, it has gained a folder.
        tops = [name.removesuffix(REPORT) for name in names if f"/{name}".endswith(f"/{REPORT}")]
        top = min(tops, key=len, default="")
        self._members = {name.removeprefix(top): member for name, member in zip(names, members)}
        self.names = list(self._members)
        self.report = json_file.parse_report(
            self._read(REPORT, json_file.MAX_BYTES), f"{REPORT} in {self.path}"
        )

    def case_file(self) -> Path:
        """Written into the cache, as an ordinary case file: what runs code in it needs the user's say-so."""
        document, files = self._case(), {}
        for side in "ab":
            for key in ("patch", "entry"):
                match, name = FUNCTION.fullmatch(str(document[side].get(key, ""))), code_name(side, key)
                if match and name in self._members and not self._prefers_original(match[1]):
                    files[name] = self._read(name, MAX_SETTINGS_BYTES)
                    document[side][key] = f"{name}:{match[2]}"
        if requests := document.pop("requests", None):  # a file of prompts may be longer than one of settings
            for name in {name for request in requests for kind in KINDS for name in request.get(kind, ())}:
                files[name] = self._read(name, MAX_UNPACKED_BYTES)
            files["requests.jsonl"] = "\n".join(map(json.dumps, requests)).encode()
            document["requests"] = "requests.jsonl"
        for name in filter(_CHECKPOINT_NAME.fullmatch, self.names):
            files[name] = self._read(name, MAX_UNPACKED_BYTES)
        files[CASE] = json.dumps(document).encode()
        return keep_files("bundle", files) / CASE

    def _prefers_original(self, path: str) -> bool:
        """Where the author's file still is, it may have been mended since. A shrunk case stands alone."""
        return not has_checkpoint(self.names) and os.path.isfile(os.path.expanduser(path))

    def rerun(self, report: Report) -> Literal["same", "another", "gone"] | None:
        if report.verdict == "diverge":
            return "same" if same_fault(self.report, report) else "another"
        return "gone" if (self.report.verdict, report.verdict) == ("diverge", "agree") else None

    def _case(self) -> dict[str, Any]:
        """Narrower than a case file, which could put any of the reader's files into the prompt."""
        try:
            document = parse_json(self._read(CASE, MAX_CASE_BYTES).decode("utf-8-sig"))
            sound = (
                document.keys() <= {"a", "b", "run", "requests"}
                and document.get("run", {}).keys() <= vars(Options()).keys()
                and not any(_names_a_table_file(document[side]) for side in "ab")
                and all(map(_is_plain_request, document.get("requests", [])))
            )
            values = [value for part in ("a", "b", "run") for value in document[part].values()]
        except CaseError:
            raise
        except (ValueError, AttributeError, KeyError, TypeError):
            sound = False
        if not sound:
            raise self._refusal(f"its {CASE} is not as --bundle writes it")
        if any(is_network_path(str(value)) for value in values):
            raise self._refusal(f"its {CASE} names a path on another machine")
        return document

    def _read(self, name: str, limit: int) -> bytes:
        if name not in self._members:
            raise self._refusal(f"it has no {name}")
        with self._opened() as archive, archive.open(self._members[name]) as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise self._refusal(f"its {name} is over the limit of {limit >> 20} MB")
        return data

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except _DAMAGE:
            raise self._refusal("it is cut short, encrypted, or no zip file") from None

    def _refusal(self, why: str) -> CaseError:
        return CaseError(f"Cannot open {self.path} as a bundle: {why}. Ask for the file that --bundle wrote.")


def _is_plain_request(request: dict[str, Any]) -> bool:
    """A table in the prompt's place would be read as a request of its own, which may name a file."""
    return (
        request.keys() <= _REQUEST_KEYS
        and isinstance(request.get("text", ""), str)
        and isinstance(request.get("length", 0), int)
        and all(isinstance(request.get(key, []), list) for key in ("messages", "token_ids"))
        and sum(key in request for key in _PROMPT_KEYS) == 1
        and all(MEDIA_NAME.fullmatch(name) for kind in KINDS for name in request.get(kind, ()))
        and not any(_names_files(request.get(key)) for key in ("messages", "token_ids"))
    )


def _names_files(value: Any) -> bool:
    """Whether a message says where its file is. `--bundle` keeps that beside the messages."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict | list):
        return False
    if isinstance(value[0], list):
        return any(map(_names_files, value))
    contents = (message["content"] for message in messages_from(value))
    return any(part.get(SOURCE) for content in contents if isinstance(content, list) for part in content)


def _names_a_table_file(settings: dict[str, Any]) -> bool:
    """Its rows would be shown in the report, whichever of the reader's files it is."""
    return any(entry.key in ("names", "names.") for entry in entries(settings))


def _way_to_supply(missing: str) -> str:
    if code := re.search("The (patch|entry) file", missing):
        return f"Ask the bundle's author for it, and give it as {code[1]}=FILE.py:FUNCTION with -a or -b."
    return "Set yours, as in -s model=PATH."


def open_case(arguments: Arguments) -> tuple[Case, Bundle | None]:
    """As `build_case`, where a side may also be a bundle."""
    bundles = {side: Bundle(str(source)) for side in "ab" if is_bundle(source := getattr(arguments, side))}
    files: dict[str, Any] = {side: bundle.case_file() for side, bundle in bundles.items()}
    try:
        case = build_case(replace(arguments, **files))
    except CaseError as error:
        message = str(error)
        for side, file in files.items():
            if str(file) in message and "does not exist" in message:
                missing = message.partition("does not exist")[0]
                message = f"{missing}does not exist here. {_way_to_supply(missing)}"
            message = message.replace(str(file), str(bundles[side].path))
        raise CaseError(message) from None
    if bundles and case.a.settings == case.b.settings and case.options.steps == 1:
        # The one difference was taken out, and a side's check against itself needs a decode step.
        case = replace(case, options=replace(case.options, steps=2))
    return case, bundles.get("b", bundles.get("a"))
