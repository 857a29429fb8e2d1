"""Finds a model or a tokenizer on this machine, fetching from the Hugging Face hub only what it lacks."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from bisect_cli.case.paths import HUB_ID
from bisect_cli.errors import NoVerdict, refusal_as_no_verdict, refused
from bisect_cli.progress import Progress, silent
from bisect_cli.workers.cache import is_full
from bisect_hooks.core.files import shard_names
from bisect_hooks.engines.llamacpp import ollama
from bisect_hooks.engines.llamacpp.splits import split_parts

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.json", "tekken.json")
_SMALL_FILES = (
    *_VOCABULARIES,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "vocab.txt",
    "*.tiktoken",
    "chat_template.*",
    "*processor_config.json",
    "hf_quant_config.json",
    "params.json",
    "adapter_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*.py",  # run only by an engine that the user has told to trust remote code
)
# More chat templates, and the steps that sentence-transformers takes after the model.
_IN_FOLDERS = ("additional_chat_templates/*.jinja", "[0-9]_*/config.json", "[0-9]_*/model.safetensors")
_GRAPHS = (".onnx", ".xml")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_CONVERT = "Load it in transformers, call save_pretrained(FOLDER), and give that folder."


def resolve(reference: str, download: bool = True, progress: Progress = silent) -> Path:
    """A path, `org/repo`, or one file as `org/repo/model.gguf`; `@revision` may follow a hub id.

    `ollama:NAME` gives that model's manifest.
    """
    if reference.startswith(ollama.PREFIX):
        with refusal_as_no_verdict():
            return ollama.find_manifest(reference)
    return _resolve(reference, True, download, progress)


def resolve_tokenizer(reference: str, download: bool = True, progress: Progress = silent) -> Path:
    return _resolve(reference, False, download, progress)


def _resolve(reference: str, weights: bool, download: bool, progress: Progress) -> Path:
    path = os.path.expanduser(reference)
    if os.path.exists(path):
        # Not resolved: a hub file's link has the suffix, and its target has none.
        return Path(path).absolute()
    match = HUB_ID.fullmatch(reference)
    if match is None or ".." in reference:
        raise refused(
            f"There is no file or folder {reference}. Check the path, or give a hub id such as org/model."
        )
    repo = _Repo(match["repo"], match["revision"])
    with _hub_errors(reference):
        files = split_parts(match["file"]) if match["file"] else []
        found = [repo.cached(file) for file in files] or [repo.cached_folder(weights)]
        if found[0] and all(found):
            return found[0]
        if not download:
            raise refused(f"{reference} is not on this machine yet. A real run downloads it.")
        progress(f"Downloading {reference}", None)
        if files and files[0].endswith(_GRAPHS):
            repo.fetch_companions(files[0])
        fetched = [repo.fetch(file) for file in files]
        return fetched[0] if fetched else repo.fetch_folder(weights, progress)


class _Repo:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision

    def cached(self, file: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def cached_folder(self, weights: bool) -> Path | None:
        """The cached snapshot, if it is complete. Another program may have fetched only a part of it."""
        marks = (
            ("config.json", "adapter_config.json")
            if weights
            else ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "tekken.json")
        )
        mark = next(filter(None, map(self.cached, marks)), None)
        if mark is None:
            return None
        folder = mark.parent
        present = [path.name for path in folder.iterdir() if path.exists()]
        shards = _weight_files(present, lambda name: folder / name) if weights else []
        if weights and not (shards and all((folder / name).exists() for name in shards)):
            return None
        if _matching(present, _VOCABULARIES) or (weights and self._has_no_tokenizer(folder).exists()):
            return folder
        return None

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, revision=self.revision))

    def fetch_companions(self, graph: str) -> None:
        """An exported graph's weights, which lie beside it, and the repository's config and tokenizer."""
        listed = self._listed()
        folder, stem = PurePosixPath(graph).parent, graph.rpartition(".")[0]
        for name in listed if graph in listed else ():
            path = PurePosixPath(name)
            is_data = name != graph and (name.startswith(graph) or name == f"{stem}.bin")
            is_small = path.parent in (folder, PurePosixPath()) and _matches(path.name, _SMALL_FILES)
            if is_data or is_small or _matches(name, _IN_FOLDERS):
                self.fetch(name)

    def fetch_folder(self, weights: bool, progress: Progress) -> Path:
        listed = self._listed()
        shards = _weight_files(listed, self.fetch) if weights else []
        if weights and not shards:
            others = _matching(listed, ("*.gguf", "*.tflite", "*.task", "*.litertlm"))
            others += [name for name in listed if name.endswith(_GRAPHS)]
            way_out = f"Name one of its files, such as {self.name}/{others[0]}." if others else _CONVERT
            raise refused(f"{self.name} has no safetensors weights. {way_out}")
        has_tokenizer = bool(_matching(listed, _VOCABULARIES))
        if not weights and not has_tokenizer:
            raise refused(f"{self.name} has no tokenizer. Name a repository or a file that has one.")
        # What marks a snapshot as complete comes last, so that an interrupted download is taken up again.
        small = sorted(_matching(listed, _SMALL_FILES), key=lambda name: _matches(name, _VOCABULARIES))
        names = [name for name in listed if _matches(name, _IN_FOLDERS)] + small
        for done, name in enumerate([*names, *shards]):
            progress(f"Downloading {self.name}: {name}", done / (len(names) + len(shards)))
            folder = self.fetch(name).parents[name.count("/")]
        if not has_tokenizer:
            self._has_no_tokenizer(folder).parent.mkdir(parents=True, exist_ok=True)
            self._has_no_tokenizer(folder).touch()
        return folder

    def _listed(self) -> list[str]:
        from huggingface_hub import HfApi

        info = HfApi().model_info(self.name, revision=self.revision, timeout=30)
        return [sibling.rfilename for sibling in info.siblings or ()]

    @staticmethod
    def _has_no_tokenizer(snapshot: Path) -> Path:
        """The hub cache's own mark for a file that a revision is known to lack."""
        return snapshot.parents[1] / ".no_exist" / snapshot.name / "tokenizer.json"


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    """Among those at the top of a repository."""
    return [name for name in names if "/" not in name and _matches(name, patterns)]


def _weight_files(names: Collection[str], get: Callable[[str], Path]) -> list[str]:
    """Many repositories hold the same weights twice, so the index decides."""
    if _SINGLE in names:
        return [_SINGLE]
    if _INDEX not in names:
        return [name for name in _matching(names, ["*.safetensors"]) if "-of-" not in name]
    index = get(_INDEX)
    with refusal_as_no_verdict():
        shards = shard_names(index)
    if any(".." in shard or os.path.isabs(shard) for shard in shards):
        raise refused(f"{index} is damaged. Delete it, and run again to download it anew.")
    return shards


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def _hub_errors(reference: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except NoVerdict:
        raise
    except errors.GatedRepoError:
        raise refused(
            f"{reference} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise refused(f"The hub has no such revision as {reference}. Check what follows the @.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise refused(
            f"{reference} is neither a path here nor a model on the hub. Check its spelling; if it is private, "
            "run `hf auth login`."
        ) from None
    except Exception as error:  # the client's network errors have changed type with its releases
        # For a file, the client reports every status but 401 as "not in the cache", and keeps it as the cause.
        status = _status(error) or _status(error.__cause__)
        if isinstance(error, OSError) and is_full(error):
            message = (
                f"The disk that holds {constants.HF_HUB_CACHE} is full. Free some space, or move HF_HOME."
            )
        elif isinstance(error, PermissionError):
            message = f"{constants.HF_HUB_CACHE} cannot be written. Set HF_HOME to a folder that can."
        elif status == 404:
            message = f"{reference} is neither a path here nor complete on the hub. Check its spelling."
        elif status in (401, 403):
            message = f"The hub denies access to {reference}. Check its spelling, and run `hf auth login`."
        else:
            why = f"HTTP status {status}" if status else type(error).__name__
            message = (
                f"{reference} is not on this machine, and the hub cannot be reached ({why}). Check the network "
                "and HF_HUB_OFFLINE, or give a local folder."
            )
        raise refused(message) from None
