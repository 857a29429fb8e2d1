"""A side as a comparison sees it: each answer comes from the store if it can, else from the side's worker."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from bisect_cli.case.secrets import REDACTED, redact, redact_loaded, scrub
from bisect_cli.case.types import Side
from bisect_cli.errors import NoVerdict
from bisect_cli.workers.cache import is_full, needing_space
from bisect_cli.workers.launch import digest
from bisect_cli.workers.process import Failure
from bisect_cli.workers.store import Stored
from bisect_cli.workers.worker import Worker
from bisect_hooks.core.engine import Composite, Written
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.processed import Processed
from bisect_hooks.core.recording import Job
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Tokens, Weight
from bisect_hooks.core.wire import from_json, to_json

LOG_LINES = 40
MESSAGE_CHARACTERS = 1000


class Runner:
    """Every failure is a NoVerdict that names the side."""

    def __init__(self, side: Side, worker: Worker) -> None:
        self.side = side
        self._name = f"Side {side.name.upper()}" if len(side.name) == 1 else f"The {side.name}"
        self._worker, self._shared = worker, worker.shared
        self._described: dict[str, Any] | None = None

    @property
    def model(self) -> Path | None:
        with self._turn():
            model = self._worker.launch.settings.get("model")
        return Path(model) if model else None

    def start(self) -> None:
        """Begin loading without waiting for it, unless the store knows this side."""
        with self._turn():
            if not self._worker.alive and self._stored(self._key("describe")) is None:
                self._worker.start()

    def stop(self) -> None:
        with self._worker.lock:
            self._worker.stop()

    def describe(self) -> Description:
        with self._turn():
            return from_json(Description, self._describe()["description"])

    @property
    def ranks(self) -> int:
        with self._turn():
            return self._describe()["ranks"]

    def exchange(self, word: str) -> list[str]:
        """Waits for every rank, and returns each one's word."""
        with self._turn():
            return self._call("exchange", "waiting for the other ranks", {"word": word})

    def question(self, name: str, doing: str, **arguments: object) -> Any:
        """Calls a method that only some engines have, such as one that shows no tensors. The store is not asked."""
        with self._turn():
            return self._call("question", doing, {"name": name, "arguments": to_json(arguments)})

    def encode(self, prompts: Sequence[Written]) -> list[Tokens]:
        if not prompts:
            return []
        # Some chat templates write today's date into the prompt.
        day = None if all(isinstance(prompt, str) for prompt in prompts) else date.today()
        arguments = {"prompts": to_json(list(prompts))}
        with self._turn():
            return [tuple(ids) for ids in self._ask("encode", "tokenizing", arguments, day)]

    def process(self, prompt: Composite, changes: Mapping[str, Any], whole: bool) -> Processed | None:
        """The arrays themselves come only with `whole`."""
        arguments = {"prompt": to_json(prompt), "changes": dict(changes), "file": None}
        doing = "processing the input"
        with self._turn():
            if not whole:
                found = self._ask("process", doing, arguments, date.today())
                return found and from_json(Processed, found)
            path = self._shared.folder.new() / "inputs.npz"
            if not (found := self._call("process", doing, {**arguments, "file": str(path)})):
                return None
            with np.load(path) as file:
                arrays = dict(file)
        shutil.rmtree(path.parent)
        return replace(from_json(Processed, found), arrays=arrays)

    def pieces(self, ids: Sequence[int]) -> list[str] | None:
        with self._turn():
            return self._ask("pieces", "reading its tokenizer", {"ids": [int(id) for id in ids]})

    def record(self, job: Job, fresh: bool = False) -> Trace:
        """The trace's folder is the caller's own, and lasts as long as the pool."""
        with self._turn():
            key = None if fresh or job.swap else self._key("record", to_json(replace(job, settings={})))
            folder = self._shared.folder.new()
            if self._stored(key, folder):
                return Trace(folder)
            if self._describe()["ranks"] > 1:
                raise Failure(
                    "is one of several ranks. Give each the command `record`, then compare the trace in one process.",
                    refused=True,
                )
            shutil.rmtree(folder)  # it may hold links to a damaged entry
            self._record(job, folder)
            trace = Trace(folder)
            self._keep(key, None, folder)
            return trace

    def record_into(self, job: Job, folder: Path) -> None:
        """Past the store, and without opening the result: for one rank of several that share `folder`."""
        with self._turn():
            try:
                self._record(job, folder.absolute())
            except OSError as error:
                if not is_full(error):
                    raise
                raise NoVerdict(f"The disk that holds {folder} is full. Free some space.") from None

    def weights(self, layer: int | None, names: Sequence[str]) -> dict[str, Weight]:
        """Those of `names` that the engine has."""
        with self._turn():
            path = self._shared.folder.new() / "weights.safetensors"
            arguments = {"layer": layer, "names": list(names), "file": str(path)}
            found = self._call("weights", "reading its weights", arguments)
            file = TensorFile(path)  # which maps it, where the safetensors library would copy it
        with suppress(OSError):  # the mapping outlives the name; Windows keeps both until the pool ends
            shutil.rmtree(path.parent)
        return {name: Weight(**{**fields, "values": file[name]}) for name, fields in found.items()}

    def _record(self, job: Job, folder: Path) -> None:
        loaded = self._describe()["description"]["settings"]
        redacted = {key: value for key, value in loaded.items() if REDACTED in str(value)}
        job = replace(job, settings=redact(self.side.settings), redacted=redacted)
        self._call("record", "running the model", {"job": to_json(job), "folder": str(folder)})

    def _describe(self) -> dict[str, Any]:
        if self._described is None:
            key = self._key("describe")
            if stored := self._stored(key):
                self._described = stored.value
            else:
                self._described = self._call("describe", "describing the model", {})
                description = self._described["description"]
                description["settings"] = redact_loaded(description["settings"], self.side.settings)
                self._keep(key, self._described)
        return self._described

    def _ask(self, call: str, doing: str, arguments: Mapping[str, Any], *also: object) -> Any:
        key = self._key(call, arguments, *also)
        if stored := self._stored(key):
            return stored.value
        value = self._call(call, doing, arguments)
        self._keep(key, value)
        return value

    def _call(self, call: str, doing: str, arguments: Mapping[str, Any]) -> Any:
        if self.side.host:
            arguments = {"settings": dict(self.side.settings), "call": call, "arguments": arguments}
            call = "as_guest"
        return self._worker.call(
            call, doing, arguments, lambda what: self._shared.progress(f"{self._name}: {what}", None)
        )

    def _key(self, *question: object) -> str | None:
        identity = self._worker.launch.identity
        return digest(identity, redact(self.side.settings), *question) if identity else None

    def _stored(self, key: str | None, into: Path | None = None) -> Stored | None:
        return self._shared.store.get(key, into) if key and self._shared.store else None

    def _keep(self, key: str | None, value: object, folder: Path | None = None) -> None:
        # A rank that found its answer in the store would leave the others waiting for it.
        if key and self._shared.store and self._describe()["ranks"] == 1:
            self._shared.store.put(key, value, self._worker.stamps, folder)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._worker.lock, needing_space():
                yield
        except Failure as error:
            raise self._no_verdict(f" {error}", error.log, error.refused) from None
        except NoVerdict as error:
            raise self._no_verdict(f" cannot run. {error}", error.log, error.refused) from None
        except Refusal as error:
            raise self._no_verdict(f" wrote what cannot be read. {error}", None, False) from None

    def _no_verdict(self, predicate: str, log: str | None, refused: bool) -> NoVerdict:
        message = self._name + scrub(predicate, self.side.settings)
        if not refused and len(message) > MESSAGE_CHARACTERS:
            message = message[:MESSAGE_CHARACTERS] + "..."
        if log is not None:
            lines = scrub(log, self.side.settings).rstrip().splitlines()[-LOG_LINES:]
            log = "\n".join(line[:MESSAGE_CHARACTERS] for line in lines)
        return NoVerdict(message, log, refused)
