"""The course of a shrink: layers, experts, vocabulary, then random weights and width, then the input."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path

from safetensors import SafetensorError

from bisect_cli.case.types import Case, Side
from bisect_cli.errors import NoVerdict
from bisect_cli.judge.results import Finding, Note
from bisect_cli.recording.requests import DEFAULT_PROMPT
from bisect_cli.report.text import counted, spans
from bisect_cli.runs import runs
from bisect_cli.searching.least_input import least_input
from bisect_cli.searching.results import SAME, SKIPPED, Result
from bisect_cli.searching.subsets import prune
from bisect_cli.searching.trials import Trials
from bisect_cli.shrinking import experts, layers, vocabulary, width
from bisect_cli.shrinking.checkpoint import Checkpoint
from bisect_cli.shrinking.random_weights import randomised

Checkpoints = tuple[Checkpoint, ...]  # one for both sides, or A's and B's
Cut = Callable[[Checkpoint], Checkpoint]

# Each trial loads both sides, so each step has a budget.
MOST_GUESSES, MOST_PRUNINGS, MOST_WIDTHS, SEEDS = 16, 16, 4, 2
VOCABULARY_MULTIPLES = (32, 256)
FOLDER_OF_B = "b"


def on_folder(case: Case, folder: Path, checkpoints: Checkpoints) -> Case:
    """The case, with its sides on the checkpoints as `write_checkpoints` puts them there."""

    def moved(side: Side, model: Path) -> Side:
        settings = {key: value for key, value in side.settings.items() if key != "tokenizer"}
        return Side(side.name, settings | {"model": str(model)})

    of_b = folder / FOLDER_OF_B if checkpoints[1:] else folder
    return replace(case, a=moved(case.a, folder), b=moved(case.b, of_b))


def write_checkpoints(folder: Path, checkpoints: Checkpoints) -> None:
    for checkpoint, place in zip(checkpoints, (folder, folder / FOLDER_OF_B)):
        try:
            checkpoint.write(place)
        except SafetensorError as error:
            raise NoVerdict(
                f"A smaller checkpoint could not be written ({error}). Free some space, or move BISECT_CLI_CACHE."
            ) from None


class Course:
    def __init__(
        self, case: Case, checkpoints: Checkpoints, trials: Trials, scratch: Callable[[], Path]
    ) -> None:
        """`trials` has run `case`, and found a fault."""
        self._trials, self._scratch = trials, scratch
        self._report = trials.report(case)
        prompts = case.prompts or (DEFAULT_PROMPT,)
        as_ids = tuple(p.as_ids(r.token_ids) for p, r in zip(prompts, self._report.requests))
        # These three are the smallest so far. The folder is None until a candidate has shown the fault.
        self.case, self.checkpoints = replace(case, prompts=as_ids, prompt_files=None), checkpoints
        self.folder: Path | None = None
        self.is_random = False
        self.summary: list[str] = []
        self.notes: list[Note] = []

    def run(self, random_weights: bool) -> None:
        tokens = vocabulary.size(self.checkpoints[0])
        self._cut_layers()
        self._cut_experts()
        self._cut_vocabulary()
        if self.folder is None and self._try(lambda whole: whole, "checkpoint", "a copy") != SAME:
            return
        if random_weights:
            self._randomise()
        # Who keeps the weights private may not want the model's words shared either.
        self.case, said = least_input(self.case, self._trials, quoting=not random_weights)
        self._report = self._trials.report(self.case)
        self._cut_vocabulary()  # a shorter prompt needs fewer tokens
        if (left := vocabulary.size(self.checkpoints[0])) < tokens:
            self.summary.append(f"The vocabulary shrinks to {left:,} tokens, from {tokens:,}, with new ids.")
        self.summary += said

    @property
    def _fault(self) -> Finding:
        assert self._report.first is not None
        return self._report.first

    def _try(
        self, cut: Cut, what: str, how: object, of: Checkpoints = (), case: Case | None = None
    ) -> Result:
        """Cuts `of`, by default the smallest so far. A candidate with the same fault becomes the smallest."""
        checkpoints, folder = tuple(map(cut, of or self.checkpoints)), self._scratch() / "model"
        write_checkpoints(folder, checkpoints)
        candidate = on_folder(case or self.case, folder, checkpoints)
        result = self._trials.ask(candidate, {what: how})
        unwanted: Path | None = folder
        if result == SAME:
            unwanted, self.folder = self.folder, folder
            self.case, self.checkpoints, self._report = candidate, checkpoints, self._trials.report(candidate)
        if unwanted:
            shutil.rmtree(unwanted, ignore_errors=True)
        return result

    def _cut_layers(self) -> None:
        """The culprit's stack first: the others, such as an unused tower, are then tried on a small model."""
        depths, fault = layers.stacks(self.checkpoints[0]), self._fault
        if not depths:
            message = "The config gives no number of layers that fits the tensors, so all layers stay."
            self.notes.append(Note(kind="layers", message=message))
            return
        own = self._report.coverage.towers.get(fault.tower or "", self._report.coverage.layers)
        failing = [] if fault.layer is None else [fault.layer, *fault.layers]
        for depth in sorted({*depths.values()} - {1}, key=lambda depth: (depth != own, depth)):
            is_own = depth == own or own not in depths.values()
            self._cut_stack(depth, [layer for layer in failing if is_own and layer < depth] or [0])

    def _cut_stack(self, depth: int, failing: Sequence[int]) -> None:
        whole, best = self.checkpoints, list(range(depth))
        tried: dict[tuple[tuple[int, ...], bool], Result] = {}

        def holds(kept: Sequence[int], one_period: bool = False) -> bool:
            nonlocal best
            if 0 < len(kept) < len(best) and (key := (tuple(kept), one_period)) not in tried:
                how = spans(runs(kept)) + (" as one period" if one_period else "")
                cut = partial(layers.with_layers, depth=depth, kept=kept, one_period=one_period)
                tried[key] = self._try(cut, "layers", how, whole)
                best = list(kept) if tried[key] == SAME else best
            return list(kept) == best

        kinds = layers.kinds(whole[0], depth)
        periods = (False, True) if layers.has_period(whole[0]) else (False,)
        if not any(
            holds(*guess) for guess in islice(product(_guesses(kinds, failing), periods), MOST_GUESSES)
        ):
            if not holds(sorted({*_one_of_each(kinds, range(depth)), failing[0]})):
                holds(range(failing[0] + 1))
            if not prune(best, holds, MOST_PRUNINGS)[1]:
                message = f"Not each of the {len(best)} layers was shown to be needed."
                self.notes.append(Note(kind="layers", message=message))
        if len(best) < depth:
            which = f"{'layer' if len(best) == 1 else 'layers'} {spans(runs(best))}"
            self.summary.append(f"Of {counted(depth, 'layer')}, it keeps {len(best)} ({which}).")
        else:
            self.summary.append(f"No fewer than the {depth} layers were found to show the fault.")
        is_patched = any("patch" in side.settings for side in (self.case.a, self.case.b))
        if is_patched and len(best) > 2 and SKIPPED in tried.values():
            message = (
                "Some models with fewer layers did not run. If your patch names a layer by its number, "
                "let it change every layer, and shrink again."
            )
            self.notes.append(Note(kind="layers", message=message))

    def _cut_experts(self) -> None:
        whole, kept = experts.count(self.checkpoints[0]), 2
        while kept < whole:
            if self._try(partial(experts.with_experts, kept=kept), "experts", kept) == SAME:
                self.summary.append(f"Of {whole:,} experts, it keeps {kept}.")
                return
            kept *= 2
        if whole > 2:
            self.summary.append(f"No fewer than the {whole:,} experts were found to show the fault.")

    def _cut_vocabulary(self) -> None:
        used = {id for r in self._report.requests for id in (*r.token_ids, *r.a.tokens, *r.b.tokens)}
        for multiple in VOCABULARY_MULTIPLES:
            for checkpoint in self.checkpoints:
                used = {*vocabulary.tokens_to_keep(checkpoint, used, 1)}
            kept = vocabulary.tokens_to_keep(self.checkpoints[0], used, multiple)
            if any(
                len(kept) >= vocabulary.size(each) or kept[-1] >= vocabulary.size(each)
                for each in self.checkpoints
            ):
                return
            new_ids = {old: new for new, old in enumerate(kept)}
            prompts = tuple(p.as_ids([new_ids[id] for id in p.token_ids or ()]) for p in self.case.prompts)
            cut, case = partial(vocabulary.with_tokens, kept=kept), replace(self.case, prompts=prompts)
            if self._try(cut, "vocabulary", len(kept), case=case) == SAME:
                return

    def _randomise(self) -> None:
        real, results = self.checkpoints, []
        for seed in range(SEEDS):
            results.append(self._try(partial(randomised, seed=seed), "weights", f"random, seed {seed}"))
            if results[-1] == SAME:
                self.is_random = True
                self._cut_width(real, seed)
                return
        why = (
            "The model did not run with random weights."
            if {*results} == {SKIPPED}
            else f"The fault needs the real weights: {SEEDS} sets of random ones did not show it."
        )
        message = f"{why} So the checkpoint holds a part of YOUR weights, at their full width."
        self.notes.append(Note(kind="real_weights", message=message))

    def _cut_width(self, real: Checkpoints, seed: int) -> None:
        best, results = width.Divisors(), set()
        for part in width.PARTS:
            for option in _spread(width.options(real[0], best, part), MOST_WIDTHS):
                cut = partial(width.narrowed, divisors=option, seed=seed)
                results.add(result := self._try(cut, part, f"1/{getattr(option, part)}", real))
                if result == SAME:
                    best = option
                    break
        before, after = width.hidden_size(real[0]), width.hidden_size(self.checkpoints[0])
        if after < before:
            self.summary.append(f"The hidden size shrinks to {after:,}, from {before:,}.")
        elif results - {SAME, SKIPPED}:
            message = "The fault needs the real width: the narrower models that ran did not show it."
            self.notes.append(Note(kind="real_width", message=message))
        elif SKIPPED in results:
            message = "No model with a smaller hidden size could be made to run, so it keeps the real one."
            self.notes.append(Note(kind="width", message=message))


def _guesses(kinds: Sequence[str], failing: Sequence[int]) -> Iterator[list[int]]:
    """A failing layer alone, and then beside one of each kind: a hybrid may not run without its attention."""
    culprits = _one_of_each(kinds, failing)
    yield from ([culprit] for culprit in culprits)
    partners = [*_one_of_each(kinds, range(len(kinds))), *_one_of_each(kinds, range(len(kinds))[::-1])]
    pairs: dict[object, list[int]] = {}  # one for each order of kinds
    for partner, culprit in product(partners, culprits):
        if partner != culprit:
            pairs.setdefault((kinds[partner], kinds[culprit], partner < culprit), sorted((partner, culprit)))
    yield from pairs.values()


def _one_of_each(kinds: Sequence[str], among: Sequence[int]) -> list[int]:
    first: dict[str, int] = {}
    for layer in among:
        first.setdefault(kinds[layer], layer)
    return list(first.values())


def _spread(options: Sequence[width.Divisors], most: int) -> Sequence[width.Divisors]:
    """The narrowest few, and the widest."""
    return options if len(options) <= most else [*options[: most - 1], options[-1]]
