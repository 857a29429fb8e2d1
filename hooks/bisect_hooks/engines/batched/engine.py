"""The half of the engine that runs in the side's own process. A subclass starts the library and drives its loop."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from bisect_hooks.core.engine import Engine, Tokenizer
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.model_files import generation_to_obey
from bisect_hooks.core.releases import newer_than_tested
from bisect_hooks.core.sampling import in_effect
from bisect_hooks.core.settings import Settings, tokenizer_path
from bisect_hooks.core.spec import Spec
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.types import (
    Description,
    Drafts,
    Note,
    Request,
    Rows,
    Site,
    Tokens,
    Update,
    Watch,
    Weight,
)
from bisect_hooks.core.updates import merged
from bisect_hooks.engines.batched.probe import Probed
from bisect_hooks.engines.batched.rank import Opened
from bisect_hooks.engines.batched.weights import join
from bisect_hooks.engines.torch.quantized.checkpoint import quantization_config
from bisect_hooks.text import load_tokenizer
from bisect_hooks.text.auto import has_vocabulary

Take = Callable[[Sequence[Rows]], None]

_PROBE_LENGTHS = (20, 3)  # the first passes the smallest block, which has 16
_PROBE_STEPS = 2
_CHECKED = "its rows, logits and forced tokens belong to the sequences and positions that they are read as"


class BatchedEngine(Engine):
    library: str
    newest_tested: str
    update_kind: Update | None = None  # of the LoRA that it serves

    def __init__(self, settings: Settings, spec: Spec, plain: Description) -> None:
        """The library has started, and `plain` is what it says of itself."""
        self._settings, self._spec, self._plain, self._runs = settings, spec, plain, count()
        self._drafts: dict[int, Drafts] = {}  # by request
        quantization = quantization_config(Path(settings["model"]))
        opened: Opened = self._call("open", spec, settings.get("names", {}), quantization)[0]
        for file in filter(Path.is_file, map(Path, opened.files)):
            file.open("rb").close()  # so that an edit to code that only the ranks import is noticed
        release = plain.versions[plain.engine]
        untested = newer_than_tested(self.library, release, self.newest_tested, _CHECKED)
        cached = self._probe(release, strict=bool(untested))
        self._description = replace(
            plain,
            spec=spec,
            origins=opened.origins,
            operations=opened.operations,
            narrowest=coarsest(opened.cache_formats),
            notes=(*untested, *opened.notes, *self._cache_notes(opened, cached)),
            disturbed=True,
            updates=self._updated(),
            **opened.arithmetic,
        )

    @abstractmethod
    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `rank.Rank` in each rank, and returns their answers."""

    @abstractmethod
    def _drive(self, request: Request, names: Sequence[str], take: Take) -> None:
        """Generates greedily under these names, and hands the ranks' rows to `take` as they come."""

    @abstractmethod
    def _empty_prefix_cache(self) -> None: ...

    @abstractmethod
    def _own_tokenizer(self) -> Tokenizer: ...

    def describe(self) -> Description:
        return replace(self._description, drafts=tuple(self._drafts.values()))

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        self._empty_prefix_cache()
        return [self._generate(request, watch, partial(_pass_on, tap)) for request in requests]

    def weights(self, layer: int | None) -> Mapping[str, Weight]:
        return merged(
            join(chain(*self._call("weights", layer))), self.updates(layer), self._description.updates
        )

    def updates(self, layer: int | None) -> Mapping[str, Weight]:
        return join(chain(*self._call("updates", layer)), tied=False) if self.update_kind else {}

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        path = tokenizer_path(self._settings)
        if path.is_file():
            return load_tokenizer(path)
        return self._own_tokenizer() if has_vocabulary(path) else None

    def _generate(self, request: Request, watch: Watch, take: Take, probing: bool = False) -> list[Tokens]:
        run = next(self._runs)
        names = [f"{run}.{sequence}" for sequence in range(len(request.sequences))]
        self._call("begin", request, names, watch, probing)
        try:
            self._drive(request, names, take)
        finally:
            chosen = self._call("end")[0]
        if not probing and (drafts := self._call("drafts")[0]):
            self._drafts[request.index] = drafts
        return chosen

    def _probe(self, release: str, strict: bool) -> set[int]:
        """Checks what we rely on, on a batch of our own. Returns the layers whose cache can be read.

        That is settled once: a cache that later differs from what was written is then a finding. Some models
        look their tokens up where no hook sees it, which passes unless `strict`.
        """
        request, offered = self._probe_request(), list[Rows]()
        self._generate(request, Watch(tensors=("out",)), offered.extend, probing=True)
        probed: list[Probed] = self._call("probed")
        sites = {rows.site for rows in offered}
        if not any(site.tensor == "out" for site in sites):
            raise Refusal(
                f"No layer's output was seen, so {self.library} {release} ran compiled code all the same, or "
                "this model's layers cannot be read. Switch compiling off, or give its server's address as the side."
            )
        fed = [prompt + forced[:-1] for prompt, forced in zip(request.sequences, request.forced or ())]
        due = {(sequence, at): token for sequence, ids in enumerate(fed) for at, token in enumerate(ids)}
        logits = {Site(0, n, step, None, "logits") for n in range(len(fed)) for step in range(_PROBE_STEPS)}
        seen = probed[0].tokens
        if self._call("drafts")[0]:  # drafted tokens lie past those that are due
            seen = {place: token for place, token in seen.items() if place in due}
        if not logits <= sites or (seen != due and (seen or strict)):
            raise Refusal(
                f"{self.library} {release} does not run a batch in the way that this tool reads it, with these "
                f"settings. The newest release tested is {self.newest_tested}. Use that, update bisect-cli, or "
                "give its server's address as the side."
            )
        return set.intersection(*(set(rank.layouts) for rank in probed))

    def _updated(self) -> dict[str, Update]:
        kind = self.update_kind
        return dict.fromkeys(chain(*self._call("updated_paths")), kind) if kind else {}

    def _probe_request(self) -> Request:
        """No token comes twice, so a row that is taken for another is noticed."""
        tokens = (token % self._spec.vocab for token in count(5))
        room = max((self._plain.max_length or max(_PROBE_LENGTHS) + 1) - 1, 1)
        prompts = tuple(tuple(next(tokens) for _ in range(min(length, room))) for length in _PROBE_LENGTHS)
        forced = tuple(tuple(next(tokens) for _ in range(_PROBE_STEPS)) for _ in prompts)
        return Request(0, prompts, _PROBE_STEPS, forced)

    def _cache_notes(self, opened: Opened, cached: set[int]) -> Iterator[Note]:
        if unread := set(range(len(self._spec.layers))) - cached - set(opened.layers_with_state):
            yield Note(
                "cache",
                f"In {len(unread)} layers no known layout gave back what was just written, "
                "so their cache or state was not read.",
            )


def default_sampling(settings: Settings, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`defaults` are what the library takes from the generation config. It ignores `do_sample`."""
    asked = generation_to_obey(Path(settings["model"]))
    return in_effect({"do_sample": "do_sample" in asked and defaults.get("temperature") != 0, **defaults})


def penalties(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the library's defaults that bear on a greedy choice."""
    return {key: value for key, value in defaults.items() if key.endswith("_penalty")}


def stop_ids(*ids: int | None) -> Tokens | None:
    """Each once, and None if there are none."""
    return tuple(sorted({token for token in ids if token is not None})) or None


def _pass_on(tap: Tap, offered: Sequence[Rows]) -> None:
    for rows in offered:
        tap(rows.site, rows.positions, rows.values, rows.format, shard=rows.shard)
