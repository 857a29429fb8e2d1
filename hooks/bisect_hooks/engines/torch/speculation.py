"""Speculative decoding, recorded as ordinary steps.

A pass runs the newest token and several drafted ones. Each accepted row goes to the step that would have run its
position alone, and rejected rows are dropped. What a rejection leaves behind then shows in later rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.names import BY_POSITION
from bisect_hooks.core.settings import Settings
from bisect_hooks.core.tap import HOST, Arrays, Tap
from bisect_hooks.core.types import Drafts, Leftover, Request, Rows, Shard, Site
from bisect_hooks.engines.torch.cache import cache_of_pass
from bisect_hooks.engines.torch.drafted import rows_by_step
from bisect_hooks.engines.torch.generation import Generation
from bisect_hooks.engines.torch.loading import load_draft


def drafting_options(model: Any, settings: Settings) -> dict[str, Any]:
    """Arguments for `generate`."""
    asked = [key for key in ("prompt_lookup", "draft", "prefill_chunk") if key in settings]
    if len(asked) > 1:
        raise Refusal(f"transformers cannot combine {' and '.join(asked)}. Keep one of them.")
    if "prompt_lookup" in settings:
        return {"prompt_lookup_num_tokens": settings["prompt_lookup"]}
    if "draft" not in settings:
        return {}
    draft = load_draft(settings)
    own, wanted = (each.get_input_embeddings().num_embeddings for each in (draft, model))
    if own != wanted:
        raise Refusal(
            f"The draft has {own:,} tokens and the model {wanted:,}. Give a draft with the model's vocabulary."
        )
    return {"assistant_model": draft}


class _ByStep:
    """The tap that deals a pass's rows out to their steps, and holds back those that may yet be rejected."""

    def __init__(self, tap: Tap, prompt_length: int) -> None:
        self._tap, self._last, self.replaces = tap, prompt_length - 1, tap.replaces
        self.steps = range(0)  # that the pass under way would make, were all its tokens accepted
        self.certain = 0  # the last of them whose token is known to stay
        self._held: list[tuple[int, Callable[[], Any]]] = []

    def __call__(
        self,
        site: Site,
        positions: np.ndarray,
        values: Any,
        format: str | None = None,
        arrays: Arrays = HOST,
        shard: Shard | None = None,
    ) -> Rows | None:
        given = []
        for step, part in rows_by_step(site.tensor, positions, self._last, self.steps):
            rows = values[part]
            if step > self.certain and site.tensor not in BY_POSITION:
                rows = rows.clone()  # the model may go on to change it in place
            offer = partial(self._tap, site._replace(step=step), positions[part], rows, format, arrays, shard)
            if step > self.certain:
                self._held.append((step, offer))
            elif (result := offer()) is not None:
                given.append(result)
        if not given:
            return None
        places = np.concatenate([rows.positions for rows in given])
        return Rows(site, places, np.concatenate([rows.values for rows in given]))

    def accept(self, last_step: int) -> None:
        for step, offer in self._held:
            if step <= last_step:
                offer()
        self._held.clear()
        self.steps, self.certain = range(last_step, last_step + 1), last_step


class Speculation(Generation):
    def __init__(self, request: Request, tap: Tap, aliases: dict[str, str] | None = None) -> None:
        if len(request.sequences) > 1:
            raise Refusal(
                "transformers drafts for one prompt at a time. Take the prompts out of their batch."
            )
        self._by_step = _ByStep(tap, len(request.sequences[0]))
        super().__init__(request, self._by_step, aliases)
        self._drafted: list[int] = []  # in the pass under way
        self._own_choices: dict[int, int] = {}  # by step
        self._verifying = False
        self._output: Any = None
        self._after_rollback: Callable[[], None] | None = None
        self._accepted = self._rejected = 0
        self._leftovers: dict[int, Leftover] = {}  # by layer, the first

    @property
    def drafts(self) -> Drafts:
        return Drafts(self.request.index, self._accepted, self._rejected, tuple(self._leftovers.values()))

    @contextmanager
    def following(self, model: Any) -> Iterator[dict[str, Any]]:
        with ExitStack() as stack:
            stack.enter_context(model.register_forward_pre_hook(self._note_drafted, with_kwargs=True))
            stack.enter_context(model.register_forward_hook(self._verify))
            try:
                yield {"stopping_criteria": transformers.StoppingCriteriaList([self._settle])}
            except (RuntimeError, IndexError) as error:
                if not self._leftovers:
                    raise
                left = next(iter(self._leftovers.values()))
                raise Refusal(
                    f"After a rejected draft, the cache of layer {left.layer} held {left.held:,} tokens and not "
                    f"{left.due:,}. The model then failed: {first_line(error)}. Check how that cache is cropped."
                ) from error

    def begin_pass(self, length: int) -> None:
        self._begin_columns(self._width + self.step + len(self._drafted), length)

    @property
    def ends_step(self) -> bool:
        return True

    @property
    def steps(self) -> range:
        return self._by_step.steps

    def once_settled(self, action: Callable[[], None]) -> None:
        self._after_rollback = action

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """The drafter calls the logits processors too. Were it forced, nothing would ever be rejected."""
        step = input_ids.shape[1] - self._width
        if not self._verifying or step >= self.request.steps:
            return scores
        self._own_choices[step] = int(scores.argmax())
        return self._forced(scores, step)

    def _note_drafted(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tokens = (args[0] if args else kwargs["input_ids"])[0].tolist()
        self._drafted = tokens[1 if self.step else self._width :]
        self._by_step.steps = range(self.step, self.step + len(self._drafted) + 1)
        self._by_step.certain = self.step
        to_come = self.request.forced[0][self.step :] if self.request.forced else ()
        for drafted, forced in zip(self._drafted, to_come):
            if drafted != forced:
                break
            self._by_step.certain += 1

    def _verify(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        self._verifying, self._output = True, output

    def _settle(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        """As a stopping criterion, this is called once the loop has chosen tokens and rolled its cache back."""
        going_on = torch.zeros(1, dtype=torch.bool, device=input_ids.device)
        if not self._verifying:  # older releases also ask about the drafted tokens
            return going_on
        emitted = input_ids[0, self._width + self.step :].tolist()
        for step, token in zip(range(self.step, self.request.steps), emitted):
            self.chosen[0].append(self._choice(step, token))
        self._accepted += len(emitted) - 1
        self._rejected += len(self._drafted) - len(emitted) + 1
        self.step += len(emitted) - 1
        self.end = self._width + self.step
        self._by_step.accept(self.step)
        self._rows = self._unpadded(self.end - 1, self.end)
        if self._after_rollback is not None:
            self._after_rollback()
        self._count_leftovers()
        self.step += 1
        self._verifying, self._rows = False, []  # a drafter may borrow the model's embedding and head
        return going_on

    def _choice(self, step: int, emitted: int) -> int:
        if self.request.forced is None:
            return emitted
        forced = self.request.forced[0]
        if emitted != forced[min(step, len(forced) - 1)]:
            raise Refusal(
                f"At step {step} the speculative loop kept token {emitted}, which its logits did not choose. "
                "Check how it accepts drafted tokens."
            )
        return self._own_choices[step]

    def _count_leftovers(self) -> None:
        cache = cache_of_pass({}, self._output)
        layers = {index: layer for layer, index in reversed(self.cache_index.items())}
        for index, entry in enumerate(getattr(cache, "layers", ())):
            held = int(entry.get_seq_length()) if hasattr(entry, "get_seq_length") else 0
            layer = layers.get(index, index)
            if held and held != self.end:
                self._leftovers.setdefault(layer, Leftover(layer, self.step, held, self.end))
