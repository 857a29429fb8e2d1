"""The few types that cross every border. Layers, steps and positions count from 0; step 0 is prefill."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.names import CACHES, TOWER
from bisect_hooks.core.spec import Spec

Tokens = tuple[int, ...]
NEAREST = "nearest"  # a quantiser that takes each value to the nearest on its grid
CALIBRATED = "calibrated"  # one that may move values on purpose, and fold scales into their neighbours


@dataclass(frozen=True)
class Media:
    """An image or a sound, in a file on this machine."""

    kind: str  # "image" or "audio"
    path: str
    digest: str  # of its bytes


@dataclass(frozen=True)
class Request:
    """One call of an engine's generation loop: a batch of prompts, each continued by `steps` tokens."""

    index: int
    sequences: tuple[Tokens, ...]
    steps: int
    forced: tuple[Tokens, ...] | None = None  # [sequence][step]: fed in place of what the engine chooses
    series: str | None = None  # requests of one series share a live engine, in order
    # What the user wrote, for whoever opens the trace later. Engines have no use for these.
    numbers: tuple[int, ...] = ()  # [sequence]: its place among the user's requests
    texts: tuple[Any, ...] = ()  # [sequence]: its text, its messages, or None
    own: tuple[Tokens, ...] = ()  # [sequence]: this side's own ids for the text, if it ran on another's
    unapplied: tuple[str, ...] = ()  # its fields that could change the output, and that no side obeyed
    media: tuple[tuple[Media, ...], ...] = ()  # [sequence]
    # [sequence], for an encoder-decoder that reads text. `sequences` are then the decoder's first tokens.
    encoder_ids: tuple[Tokens, ...] = ()

    @property
    def prompts(self) -> tuple[Tokens, ...]:
        """[sequence]: the ids that the user's text became."""
        return self.encoder_ids or self.sequences

    def with_prompts(self, prompts: tuple[Tokens, ...]) -> Request:
        return replace(self, encoder_ids=prompts) if self.encoder_ids else replace(self, sequences=prompts)

    def alone(self, sequence: int) -> Request:
        """One of its sequences, in a batch of its own."""
        one = slice(sequence, sequence + 1)
        return replace(
            self,
            sequences=self.sequences[one],
            forced=self.forced and self.forced[one],
            numbers=self.numbers[one],
            texts=self.texts[one],
            own=self.own[one],
            media=self.media[one],
            encoder_ids=self.encoder_ids[one],
        )


class Site(NamedTuple):
    """Where a tensor was made. Step s runs position `len(prompt) - 1 + s`, and may recompute older ones."""

    request: int
    sequence: int
    step: int
    layer: int | None
    tensor: str


@dataclass(frozen=True)
class Shard:
    """The channels `start:start + values.shape[1]` of a tensor `width` wide, as one rank holds them."""

    rank: int
    start: int
    width: int


@dataclass(frozen=True)
class Rows:
    site: Site
    positions: np.ndarray  # [row]: places in the sequence, never cache slots
    values: np.ndarray  # [row, channel], heads side by side; float32, float16 or bfloat16 bits
    format: str = "float32"  # the narrowest format that the engine used to make it
    sketch: bool = False  # the values are a random projection of the rows
    shard: Shard | None = None
    # Caches only: every position that the cache held. One that is not among `positions` held exactly the
    # value last written or read there.
    held: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return self.shard.rank if self.shard else 0

    @property
    def whole_width(self) -> int:
        """Of the tensor, of which these may be one shard."""
        return self.shard.width if self.shard else self.values.shape[1]

    @property
    def channels(self) -> slice:
        """Those of the whole tensor that `values` holds."""
        start = self.shard.start if self.shard else 0
        return slice(start, start + self.values.shape[1])


@dataclass(frozen=True)
class Watch:
    """What to keep. None means all. The logits of each step's newest position are always kept."""

    layers: tuple[int, ...] | None = None
    tensors: tuple[str, ...] | None = None
    positions: tuple[int, ...] | None = None  # of the prompt; its last, and all after it, are always kept
    whole: tuple[str, ...] = ("k_rope", "v")  # kept at every position, since any row's attention needs them
    sketch: tuple[str, ...] = ()  # projected at every position of the prompt
    # Of a large input to a tower: the tiles to keep besides the first and the last. None keeps every row of all.
    tiles: tuple[int, ...] | None = ()

    def wants(self, layer: int | None, tensor: str) -> bool:
        if layer is None and tensor in ("logits", f"{TOWER}output"):
            return True
        in_layers = layer is None or self.layers is None or layer in self.layers
        return in_layers and (self.tensors is None or tensor in self.tensors)

    def keeps_in_full(self, positions: np.ndarray, prompt_length: int) -> np.ndarray:
        """[row]: whether every tensor is kept there, and not only those of `whole`."""
        if self.positions is None:
            return np.ones(len(positions), bool)
        return np.isin(positions, self.positions) | (positions >= prompt_length - 1)

    @property
    def wants_a_cache(self) -> bool:
        return self.tensors is None or any(cache in self.tensors for cache in CACHES)

    @property
    def blind(self) -> bool:
        """At most logits and caches are wanted: the engine must run exactly as when nobody watches."""
        return self.tensors is not None and set(self.tensors) <= set(CACHES)


UNWATCHED = Watch(tensors=())


@dataclass(frozen=True)
class Slab:
    """The part of a weight that one rank holds: `start:stop` along `axis`."""

    axis: int
    start: int
    stop: int

    def of(self, values: np.ndarray) -> np.ndarray:
        return values[(slice(None),) * self.axis + (slice(self.start, self.stop),)]


@dataclass(frozen=True)
class Weight:
    """A weight as loaded, dequantised, with the engine's conventions undone (see `Engine.weights`)."""

    values: np.ndarray  # float32, float16 or bfloat16 bits
    format: str = "float32"  # how the engine stores it
    name: str = ""  # the engine's own
    input_format: str | None = None  # what the kernel rounds its input to, when it does
    slab: Slab | None = None  # of a sharded weight, whose `values` are still the whole
    quantizer: str | None = None  # NEAREST or CALIBRATED, where the format's name gives its groups exactly
    # The range that the kernel's input is cut to, where its scale is fixed.
    input_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Update:
    """How an adapter changes one parameter. The numbers are LoRA's, and zero for other methods."""

    rank: int = 0
    alpha: float = 0.0
    scale: float = 0.0
    replaces: bool = False  # the adapter brings the whole parameter, and not something to add
    added_rows: int = 0  # for new tokens


@dataclass(frozen=True)
class Fingerprint:
    """Enough of a weight to tell, without its values, how far it is from another."""

    shape: tuple[int, ...]
    sketch: tuple[float | None, ...]  # None where it is not finite
    format: str = "float32"
    name: str = ""
    input_format: str | None = None
    slab: Slab | None = None
    slab_sketch: tuple[float | None, ...] = ()  # tells which rank holds the wrong part
    extremes: tuple[float, ...] = ()  # by `sketch.extremes`, where the side declares operations
    quantizer: str | None = None


@dataclass(frozen=True)
class Origin:
    """An engine's own name for a tensor, and the `file:line` of the code that makes it."""

    name: str
    source: str | None = None
    module: str | None = None  # the path of the innermost module whose own code or state makes it


@dataclass(frozen=True)
class Operation:
    """A module or kernel, by which `match` finds the referee's names for a side's tensors and weights."""

    layer: int | None
    path: str  # dotted, within the layer; the whole path outside the layers
    output: str | None = None  # the name under which its result is offered
    input: str | None = None  # the same for its first operand
    weights: tuple[str, ...] = ()  # those that it uses itself, by their keys in `Engine.weights`
    spellings: tuple[str, ...] = ()  # other paths that transformers may have for it


@dataclass(frozen=True)
class Note:
    kind: str
    message: str


@dataclass(frozen=True)
class Unrun:
    """A stack of layers that a checkpoint holds, and that the engine did not run."""

    name: str
    share: float  # of the checkpoint's values


@dataclass(frozen=True)
class Leftover:
    """A layer's cache that had the wrong length once a step's rejected tokens should have been gone."""

    layer: int
    step: int
    held: int
    due: int


@dataclass(frozen=True)
class Drafts:
    """What became of the tokens that speculative decoding drafted for one request."""

    request: int
    accepted: int
    rejected: int
    leftovers: tuple[Leftover, ...] = ()  # the first of each layer


@dataclass(frozen=True)
class ModelFiles:
    """A checkpoint's folder as it was when the side loaded it."""

    config: str  # a digest of what config.json says
    weights: str  # a digest of the weight files' sizes and times: the same only if nothing touched them
    template: str | None = None  # a digest of the chat template
    decoder: str | None = None  # a digest of how tokenizer.json makes text of tokens
    generation: dict[str, Any] = field(default_factory=dict)  # what it asks for, by `sampling.in_effect`
    stop_ids: Tokens = ()
    encoder: bool = False  # the model's output depends on an encoder's
    unrun: tuple[Unrun, ...] = ()


@dataclass(frozen=True)
class Description:
    """What a loaded engine says of itself."""

    engine: str
    spec: Spec | None = None
    dtype: str = "float32"
    matmul: str = "float32"  # what matrix products round float32 inputs to (tf32, or bfloat16 on a TPU)
    accumulate: str = "float32"  # what sums are kept in
    angles: str = "float32"  # what RoPE's positions are multiplied by its frequencies in
    device: str = "cpu"  # anything else is an accelerator, by its name
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # what the engine chose where the user did not
    origins: dict[str, Origin] = field(default_factory=dict)  # by `names.label`; may grow during a run
    stop_ids: Tokens | None = None  # None: not known
    max_length: int | None = None  # the most positions that the cache can take
    # The engine's own borders (chunk, page), each by the first position past it.
    borders: dict[str, int] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()  # what a report must disclose, listed under "not checked"
    patchable: bool = False  # it puts in place the rows that a tap returns
    exact_scores: bool = False  # attention is known to keep its scores in float32, as fused kernels do
    disturbed: bool = False  # watching recompiles the model or switches its mode
    attention_accumulate: str = "float32"  # what attention alone keeps its sums in, if narrower
    narrowest: str = "float32"  # of what a trace may not show (a cache, weights not given), for drift
    # Released code may give the fields above by position, so new ones go below.
    compiled: bool = False  # by torch.compile: only an unwatched run is, and it answers `Probe.compiling`
    attention_inputs: str = "float32"  # what attention's products round their operands to, if narrower
    norm_accumulate: str | None = None  # what norms keep their sums in, if not in `accumulate`
    convolution: str = "float32"  # what convolutions round float32 inputs to
    split_sums: int = 1  # a product may be made in this many parts, which are added in its own format
    approximation: float = 0.0  # the relative error of functions such as tanh, beyond their rounding
    max_prompt: int | None = None  # the longest prompt, where prompts are padded to a fixed length
    # What it does with the logits when left to itself, by `sampling.in_effect`. None: it does not say.
    generation: dict[str, Any] | None = None
    files: ModelFiles | None = None  # filled in by `audit`, never by an engine
    every_module: bool = False  # it offers the inputs and outputs of all modules, and what the cache is given
    # By label: wherever this tensor has no rows, it was the very array of that one. Grows during a run.
    aliases: dict[str, str] = field(default_factory=dict)
    # By a module's path: the numbers, flags and words that it was set up with.
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)  # an adapter's, by `Weight.name`
    drafts: tuple[Drafts, ...] = ()  # of each request as it last ran, if the engine speculates
    unloaded: tuple[str, ...] = ()  # weights that the engine did not find, and filled by itself
    operations: tuple[Operation, ...] = ()  # of a side whose names are its own. May grow during a run
    towers: tuple[str, ...] = ()  # the paths of the towers that it can run: see `core.towers`
    # Of a side that runs its towers without showing their points: the coarsest format that they compute in.
    tower_format: str | None = None
    own_resampling: bool = False  # it resizes images with its own code, whatever filter the config names
    # "text", or of a model with no decoder: "embedding", "label", "score", "labels" (by token) or "features".
    gives: str = "text"
    labels: tuple[str, ...] = ()  # a classifier's
    decoder_start: Tokens = ()  # of an encoder-decoder that reads text

    @property
    def coarsest_format(self) -> str:
        """Of all that its arithmetic may round to, shown or not."""
        return coarsest(
            [
                self.dtype,
                self.matmul,
                self.attention_inputs,
                self.convolution,
                self.accumulate,
                self.narrowest,
            ]
        )


@dataclass(frozen=True)
class Output:
    """What one sequence gave."""

    tokens: Tokens  # [step]: the engine's own choice, before any forcing
    logprobs: tuple[float | None, ...] = ()  # [step]: of the token that was fed next
    text: str | None = None
    pieces: tuple[str, ...] = ()  # [step]
    prompt_pieces: tuple[str, ...] = ()
    fed_text: str | None = None  # of the forced tokens, where they are not its own
