"""What every engine promises. `tests/conformance.py` holds each of them to it, by value."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol, TypedDict, TypeGuard, cast

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.operators import Probe
from bisect_hooks.core.processed import Processed
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Description, Media, Request, Tokens, Watch, Weight
from bisect_hooks.core.wire import from_json

Messages = Sequence[Mapping[str, Any]]


class Chat(TypedDict):
    """Messages, with more for their template: `tools`, `add_generation_prompt`, or variables of its own."""

    messages: Messages
    template_args: Mapping[str, Any]


class Composite(TypedDict):
    """A prompt that needs a processor: a text or messages with files, or a pair of texts."""

    text: str
    pair: str | None
    messages: Messages  # where a file stands, a message's content has a part such as `{"type": "image"}`
    template_args: Mapping[str, Any]
    media: Sequence[Mapping[str, str]]  # the fields of each `Media`, in the order of those parts


Written = str | Messages | Chat | Composite


def split_chat(chat: Messages | Chat) -> tuple[Messages, dict[str, Any]]:
    """The messages, and a copy of the template's further arguments."""
    if isinstance(chat, Mapping):
        return chat["messages"], dict(chat["template_args"])
    return chat, {}


def is_composite(prompt: Written) -> TypeGuard[Composite]:
    return isinstance(prompt, Mapping) and "media" in prompt


def composite(written: Any, media: Sequence[Media]) -> Composite:
    """`written` is as `Request.texts` has it."""
    if isinstance(written, Mapping):
        fields = written
    elif isinstance(written, str):
        fields = {"text": written}
    else:
        fields = {"messages": written}
    return Composite(
        text=fields.get("text") or "",
        pair=fields.get("pair"),
        messages=list(fields.get("messages") or ()),
        template_args=fields.get("template_args") or {},
        media=[asdict(each) for each in media],
    )


def media_of(prompt: Composite) -> list[Media]:
    return [from_json(Media, each) for each in prompt["media"]]


def composite_of(request: Request, sequence: int) -> Composite | None:
    """None for a sequence that is one text or chat, with no file."""
    texts, media = dict(enumerate(request.texts)), dict(enumerate(request.media))
    prompt = composite(texts.get(sequence), media.get(sequence, ()))
    return prompt if prompt["media"] or prompt["pair"] is not None else None


@dataclass(frozen=True)
class Replaying:
    """How the reference follows a side."""

    # Through its own cache, else in one prefill of all tokens. None lets it choose.
    stepwise: bool | None = None
    # A folder with the side's quantised weights, dequantised: `LAYER.safetensors`, whose metadata has the rest.
    weights: str | None = None
    # The same for the weights that an adapter changes, under the reference's names.
    adapted: str | None = None


class Tokenizer(Protocol):
    def encode(self, text: str) -> Sequence[int]:
        """A plain prompt, with the start token that this engine would add."""

    def encode_chat(self, messages: Messages, **template_args: Any) -> Sequence[int]:
        """A conversation through the model's template, ready for the assistant's turn unless told otherwise.

        `template_args` are as transformers' `apply_chat_template` takes them.
        """

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens included."""

    def pieces(self, ids: Sequence[int]) -> Sequence[str]:
        """Each token as readable text."""


class Engine(ABC):
    """A loaded model. `engines/NAME/engine.py` exports `load(settings) -> Engine`.

    The settings are flat (`config.rope_theta` is one key), typed and without defaults; `model` is a local path.
    Raise `Refusal` for whatever the user can put right. A setting that it never reads is listed in the report.
    """

    rank, ranks = 0, 1  # of a side that was launched as several processes
    files_used: tuple[str, ...] = ()  # patterns of the model's files that it obeys, beyond the usual ones
    takes: tuple[str, ...] = ()  # what it runs besides ids, of "image", "audio" and "pair"

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        """Generate greedily through the engine's own loop, past end-of-text, and offer tensors to `tap`.

        Every call starts from the state of a fresh load, and `requests` (one series) then share the engine in
        order. Returns [request][sequence][step]: the tokens that the engine chose, before any forcing. Each
        step's `logits` are offered as the model made them, even when `watch.blind`. The tap drops what `watch`
        does not want, so the engine need look at it only to save work.
        """

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        """A layer's weights as loaded, or with None those outside layers, each named by the tensor it makes.

        The layout is a transformers checkpoint's: linears [out, in], experts [expert, out, in], `embed` and
        `logits` [token, hidden] (both, even when tied, and like the logits without any padding
        of the vocabulary), `embed.positions`, and biases as `q.bias`. Norms leave
        out `Spec.norm_offset`; RoPE pairs and folded scales are as `Spec` says.
        """
        return {}

    def updates(self, layer: int | None) -> Mapping[str, Weight]:
        """For those of `weights` that have an adapter merged in: what it adds, or the weight that it brings."""
        return {}

    def replay(self, side: Trace, requests: Sequence[Request], how: Replaying, folder: Path) -> None:
        """Only the reference does this: see `core.measured` for the trace that it writes."""
        raise NotImplementedError

    def probing(self, probe: Probe, folder: Path) -> AbstractContextManager[None]:
        """Only engines on torch do this: the runs inside obey `probe`, and what it finds goes into `folder`."""
        raise NotImplementedError

    def process(self, prompt: Composite, changes: Mapping[str, Any]) -> Processed | None:
        """What its processor makes of a prompt, with `changes` to `Processed.settings`. None: it cannot show that."""
        if refusal := not_taken(self, prompt):
            raise refusal
        return None

    def tokenizer(self) -> Tokenizer | None:
        return None

    def exchange(self, word: str) -> Sequence[str]:
        """Wait for every rank to call this, each with a word of the same length. Returns them all, by rank."""
        return [word]

    def close(self) -> None:  # noqa: B027  (few engines have anything to stop)
        """Stop any process that the engine started."""

    def spec(self) -> Spec | None:
        return self.describe().spec

    def encode(self, prompt: Written) -> Tokens:
        """An engine that `takes` more than ids encodes such prompts itself."""
        if is_composite(prompt):
            raise not_taken(self, prompt) or NotImplementedError
        tokenizer = self.tokenizer()
        if tokenizer is None:
            raise Refusal(
                "The model has no tokenizer. Give --token-ids 1,2,3, or name one with -s tokenizer=PATH."
            )
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt)
        else:
            messages, template_args = split_chat(cast("Messages | Chat", prompt))
            _require_template_args(tokenizer, messages, template_args)
            ids = tokenizer.encode_chat(messages, **template_args)
        return tuple(int(token) for token in ids)


def not_taken(engine: Engine, prompt: Composite) -> Refusal | None:
    """The refusal for an engine that cannot take the prompt. It would otherwise answer without the file."""
    nouns = {"image": "images", "audio": "sound", "pair": "pairs of texts"}
    for kind in [each["kind"] for each in prompt["media"]] or ["pair"]:
        if kind not in engine.takes:
            return Refusal(
                f"The {engine.describe().engine} engine takes no {nouns.get(kind, 'such files')}. "
                "Use engine=torch, or give a text alone."
            )
    return None


def require_in_vocabulary(texts: Iterable[Tokens], vocab: int | None) -> None:
    if vocab and (outside := [token for tokens in texts for token in tokens if not 0 <= token < vocab]):
        raise Refusal(
            f"Token id {outside[0]} is outside the model's vocabulary. Use ids from 0 to {vocab - 1}."
        )


def _require_template_args(
    tokenizer: Tokenizer, messages: Messages, template_args: Mapping[str, Any]
) -> None:
    """An outside engine's `encode_chat` may take the messages alone."""
    if not template_args:
        return
    try:
        inspect.signature(tokenizer.encode_chat).bind(messages, **template_args)
    except TypeError:
        raise Refusal(
            f"The engine's encode_chat does not take {', '.join(template_args)}. "
            "Give it **template_args, or give the prompt as --token-ids."
        ) from None
