"""Takes a model as people paste it, and a path as our own reports print it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from bisect_cli.case.values import shown
from bisect_cli.errors import CaseError
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import shard_names

_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)(?P<repo>[^/?#]+(?:/(?!(?:tree|blob)/)[^/?#]+)?)"
    r"(?:/(?:tree|blob|resolve|raw|commit)/(?P<revision>refs/pr/\d+|[^/?#]+))?(?P<file>/[^?#]*)?(?:[?#].*)?",
    re.IGNORECASE,
)
_HUB_PAGES = re.compile(r"(discussions|commits|settings)(/.*)?")
_INDEX = "model.safetensors.index.json"
# The files that stand for their whole checkpoint, which is loaded by its folder.
_OF_A_CHECKPOINT = re.compile(
    r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
    r"|(generation_|tokenizer_)?config\.json|tokenizer\.json|README\.md"
    r"|adapter_config\.json|adapter_model\.safetensors"
)
# As `report.text.without_home` leaves it: not inside a word or a path.
_HOME = r"(?<![\w.\\/~-])~"


def hub_reference(text: str) -> str:
    """The address of a page on the Hugging Face hub as `org/repo[/file][@revision]`. Other text stays."""
    match = _HUB_URL.fullmatch(text.strip())
    if match is None or os.path.exists(text):
        return text
    repo, file = match["repo"].removesuffix(".git"), unquote(match["file"] or "").strip("/")
    if repo.partition("/")[0] in ("datasets", "spaces", "collections", "papers", "docs", "blog"):
        raise CaseError(f"{shown(text)} is no model's page. Give a model, such as org/model.")
    if _OF_A_CHECKPOINT.fullmatch(file) or (_HUB_PAGES.fullmatch(file) and not match["revision"]):
        file = ""
    if file and (file.endswith(".safetensors") or not re.search(r"\.[A-Za-z]\w*$", file)):
        raise CaseError(
            f"{shown(file)} is not the checkpoint at the top of {repo}. Download it, and give its folder."
        )
    revision = unquote(match["revision"] or "main")
    return repo + (f"/{file}" if file else "") + ("" if revision == "main" else f"@{revision}")


def whole_checkpoint(text: str, base: Path) -> str:
    """The folder or the hub id of a checkpoint that is named by one of its files. Other text stays."""
    path = base / os.path.expanduser(text)
    if not os.path.isfile(path):
        repo, _, file = text.rpartition("/")
        on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo) and not os.path.exists(
            base / repo.partition("/")[0]
        )
        return repo if on_hub and _OF_A_CHECKPOINT.fullmatch(file) else text
    if path.name in ("adapter_config.json", "adapter_model.safetensors"):
        return str(path.parent)
    if not path.with_name("config.json").is_file() or not (loaded := _loaded_weights(path.parent)):
        return text
    if path.name in (*loaded, _INDEX, "config.json"):
        return str(path.parent)
    if path.suffix == ".safetensors":
        raise CaseError(
            f"A checkpoint is loaded by its folder, and {path.parent} would load {loaded[0]}, not {path.name}. "
            "Put that file in a folder of its own, as model.safetensors, beside a copy of config.json."
        )
    return text


def with_home(value: Any, bare: bool = False) -> Any:
    """A setting with each `~/` as the home folder. With `bare`, a `~` that ends a path of a list counts too."""
    if isinstance(value, Mapping):
        return {key: with_home(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_home(item) for item in value]
    if not isinstance(value, str) or "~" not in value:
        return value
    ends = r"(?=[\\/:;]|$)" if bare else r"(?=[\\/])"
    return re.sub(_HOME + ends, lambda _: os.path.expanduser("~"), value)


def _loaded_weights(folder: Path) -> list[str]:
    if (folder / "model.safetensors").is_file():
        return ["model.safetensors"]
    try:
        return shard_names(folder / _INDEX)
    except Refusal:
        return sorted(file.name for file in folder.glob("*.safetensors"))  # the engine names a damaged index
