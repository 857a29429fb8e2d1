"""Makes the paths in settings absolute, and leaves hub ids and bare program names alone."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from bisect_cli.case.documents import SUFFIXES
from bisect_cli.case.files import STDIN, note_input
from bisect_cli.case.values import as_text, shown, suggestion
from bisect_cli.errors import CaseError
from bisect_hooks.engines.llamacpp.ollama import PREFIX as OLLAMA_PREFIX

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(/(?P<file>[^@\\]+\.\w+))?(@(?P<revision>[\w./-]+))?")
FUNCTION = re.compile(r"(.+\.py):([^\W\d]\w*)", re.IGNORECASE)
_HUB_FILE = re.compile(
    r"(\w[\w.-]*)/\w[\w.-]*/[^@\\]+\.(gguf|tflite|task|litertlm|onnx|xml|model)(@[\w./-]+)?", re.IGNORECASE
)
_NO_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for a name's odd bytes
_MODEL_SUFFIXES = (".gguf", ".tflite", ".task", ".litertlm", ".onnx", ".xml", ".safetensors", ".model")
_FILE_SUFFIXES = (*SUFFIXES, *_MODEL_SUFFIXES, ".trace", ".zip", ".jsonl", ".py")


def absolute(text: str | os.PathLike[str], base: Path) -> Path:
    """Symbolic links stay: a virtual environment's interpreter is one, and so is each file of the hub's cache."""
    if _NO_PATH.search(os.fspath(text)):
        raise CaseError(f"{shown(os.fspath(text))} has a character that no path can have. Retype it.")
    text = os.path.expanduser(text)
    if "\\" in text and not os.path.exists(base / text):  # written on Windows
        text = text.replace("\\", "/")
    joined = base / text
    tidy = Path(os.path.abspath(joined))
    # After a link, `..` leads to the parent of its target.
    return tidy if os.path.realpath(tidy) == os.path.realpath(joined) else joined.absolute()


def is_network_path(text: str) -> bool:
    """On Windows, merely to open one calls the host that it names. So a stranger's file may name none."""
    return text.strip().replace("\\", "/").startswith(("//", "/??/"))


def input_path(name: object, file: Path | None = None) -> Path:
    """A file of prompts that is named in `file`, or else by the user, for whom `-` is standard input."""
    if file is None:
        return STDIN if str(name) == "-" else absolute(as_text("A file's name", name), Path.cwd())
    path = absolute(as_text("file", name), file.parent)
    if path.exists() and not path.is_file():  # a device or a pipe would hang the command
        raise CaseError(f"{path} is not a plain file.")
    return path


def existing(what: str, text: str | os.PathLike[str], base: Path) -> Path:
    path = absolute(text, base)
    if not os.path.exists(path):
        try:
            beside = os.listdir(path.parent)
        except (OSError, ValueError):
            beside = []
        raise CaseError(
            f"{what} {path} does not exist.{suggestion(path.name, beside, 0.8) or ' Check the path.'}"
        )
    note_input(path)
    return path


def model_or_hub_id(what: str, text: str, base: Path) -> str:
    if text.startswith(OLLAMA_PREFIX) or "://" in text or _is_on_the_hub(text, base):
        return text
    return str(existing(what, text, base))


def _is_on_the_hub(text: str, base: Path) -> bool:
    """By its shape, and because nothing here has that name."""
    if (file := _HUB_FILE.fullmatch(text)) and not os.path.exists(base / file[1]):
        return True
    match = HUB_ID.fullmatch(text)
    if match is None or match["file"] or text.lower().endswith(_FILE_SUFFIXES):
        return False
    return not os.path.exists(base / text)


def setting_path(key: str, text: str, base: Path) -> str:
    if key == "python":
        return _interpreter(text, base)
    if match := FUNCTION.fullmatch(text):
        return f"{existing(f'The {key} file', match[1], base)}:{match[2]}"
    if key in ("patch", "entry"):
        raise CaseError(f"{key} must name a file and a function in it, as in {key}=my_change.py:apply.")
    if key in ("model", "tokenizer", "draft", "adapter"):
        return model_or_hub_id(f"The {key}", text, base)
    return text if "://" in text else str(existing(f"The {key}", text, base))


def _interpreter(text: str, base: Path) -> str:
    if not re.search(r"[/\\]", text) and shutil.which(text):
        return text
    path = existing("The interpreter", text, base)
    if not path.is_dir():
        return str(path)
    for inside in ("bin/python", "Scripts/python.exe", "python.exe"):
        if (path / inside).is_file():
            return str(path / inside)
    raise CaseError(
        f"{path} is a folder with no Python in it. Set python to an interpreter or an environment."
    )
