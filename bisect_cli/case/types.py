"""A checked case: the only form in which what the user asked for goes further."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bisect_hooks.core.types import Media

DEFAULT_STEPS = 16


@dataclass(frozen=True)
class Side:
    """An engine's settings, or a recorded trace."""

    name: str  # "a" or "b"
    # Flat (`env.NAME` is one key), typed, paths absolute, `engine` always there. Empty for a trace.
    settings: Mapping[str, Any] = field(default_factory=dict)
    trace: Path | None = None
    # The settings of another side, in whose process this one is loaded, to save importing the same libraries.
    host: Mapping[str, Any] | None = None

    @property
    def is_reference(self) -> bool:
        return self.settings.get("engine") == "reference"


@dataclass(frozen=True)
class Prompt:
    """One request, as the user counts them. Exactly one of the first four fields is set."""

    text: str | None = None
    messages: tuple[Mapping[str, Any], ...] | None = None  # --chat turns a text into one user message
    token_ids: tuple[int, ...] | None = None
    length: int | None = None  # --prompt-length: a natural prompt of this many tokens
    batch: str | None = None
    series: str | None = None
    template_args: Mapping[str, Any] | None = None  # for the chat template, such as `tools`
    # The names of the request's unused fields: those that could change the output, and the others.
    unapplied: tuple[str, ...] = field(default=(), compare=False)
    passed_over: tuple[str, ...] = field(default=(), compare=False)
    media: tuple[Media, ...] = ()  # its text may then be empty; messages have a part for each, in order
    pair: str | None = None  # a second text, as a reranker takes it

    @property
    def needs_processor(self) -> bool:
        return bool(self.media) or self.pair is not None

    @property
    def file_names(self) -> list[str]:
        return [Path(each.path).name for each in self.media]

    def as_ids(self, ids: Sequence[int]) -> Prompt:
        """The same request, with these ids for its prompt. Ids cannot stand for one that needs a processor."""
        if self.needs_processor:
            return self
        return replace(self, text=None, messages=None, length=None, template_args=None, token_ids=tuple(ids))


@dataclass(frozen=True)
class Options:
    steps: int | None = None  # None: as a trace has it, else DEFAULT_STEPS
    threshold: float | None = None  # None: auto
    atol: float | None = None
    rtol: float | None = None
    max_kl: float | None = None  # None: the measured default
    referee: str | None = None
    ignore: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    rows: str | tuple[int, ...] = "auto"  # --rows auto|all|5,100-120: prompt positions to check in full
    timeout: float | None = None  # for each call to a side
    repeat: int | None = None  # for a server: how often each request is sent
    concurrency: int | None = None  # and how many at once
    cache: bool = True
    dry_run: bool = False


@dataclass(frozen=True)
class PromptFiles:
    """The options that read these prompts from files, so that a printed command need not spell them out."""

    argv: tuple[str, ...]
    prompts: tuple[Prompt, ...]


@dataclass(frozen=True)
class Case:
    """With equal settings on both sides, `b` is checked against its own cache-free pass, which is `a`."""

    a: Side
    b: Side
    prompts: tuple[Prompt, ...] = ()  # none: a trace's own, else a built-in one
    options: Options = Options()
    prompt_files: PromptFiles | None = field(default=None, compare=False)
