"""Hooks that pass the inputs and outputs of a tower's modules to a tap."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from bisect_hooks.core.names import TOWER
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.towers import tower_site
from bisect_hooks.core.types import Description, Origin
from bisect_hooks.engines.torch.aliases import SeenTensors
from bisect_hooks.engines.torch.arguments import as_call, judged_arguments
from bisect_hooks.engines.torch.arrays import TORCH, from_host, writable_copy
from bisect_hooks.engines.torch.origins import source_of
from bisect_hooks.engines.torch.towers.structure import Part, Towers

# Of a point inside a layer that has more rows, a sample is kept. A layer's output is kept at every row.
MOST_ROWS = 512
SAMPLE, ENDS = 192, 8  # rows that are spread evenly, and rows at either end
MOST_TILED_ROWS = 4096  # over all tiles of a layer's input; of more, only some tiles are kept
LEAST_TILE = 64  # rows
_DECODER_INPUTS = ("inputs_embeds", "encoder_hidden_states")


@dataclass(frozen=True)
class Batch:
    """Whose rows a tensor holds."""

    request: int
    # [sequence], of several texts that are padded on the right. With fewer than two, all rows are one sequence's.
    lengths: Sequence[int] = ()
    width: int = 0
    first: int = 0  # the number of the first sequence


class TowerWatcher:
    """It is done once the decoder starts, but for the projections that read the encoder's output."""

    def __init__(
        self, towers: Towers, tap: Tap, batch: Batch, description: Description, tiles: Sequence[int] | None
    ) -> None:
        """`tiles` is as `Watch.tiles`. The description's origins and aliases grow by the points that turn up."""
        self._towers, self._tap, self._batch, self._asked_tiles = towers, tap, batch, tiles
        self._origins, self._aliases = description.origins, description.aliases
        self._modules = {part.path: part.module for part in towers.parts}
        # The rows of a tensor whose channels come first are others than those of the same tensor read plainly.
        self._seen_plain, self._seen_channels_first = SeenTensors(), SeenTensors()
        self._sampled: set[str] = set()  # the points of which not all rows were offered
        self.parts: dict[str, Part] = {}  # by the name of each point that has turned up
        self.calls: Counter[str] = Counter()  # of each module that has returned, by path
        self.running: list[Part] = []
        # In a layer of which only some tiles count: those, and how long the first axis of its tensors is.
        self.tiles: tuple[np.ndarray, int] | None = None
        self.decoder_inputs: dict[str, torch.Tensor] | None = None
        self.on_decoder: Callable[[], None] = lambda: None

    def install(self, stack: ExitStack) -> None:
        for part in self._towers.parts:
            if not part.reads_encoder:
                before = partial(self._before, part)
                stack.enter_context(part.module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(part.module.register_forward_hook(partial(self._after, part)))
        if decoder := self._towers.decoder:
            enter = partial(self._enter_decoder, decoder)
            stack.enter_context(decoder.module.register_forward_pre_hook(enter, with_kwargs=True))

    def name_of(self, part: Part, what: str = "") -> str:
        """Of a point of the call of `part` that is under way, or next."""
        call = self.calls[part.path]
        return f"{TOWER}{part.path}{what}" + (f":call{call + 1}" if call else "")

    def offer(self, part: Part, name: str, tensor: torch.Tensor, is_input: bool = False) -> torch.Tensor:
        """Returns the tensor, or a copy that holds the tap's rows."""
        if not tensor.is_floating_point() or tensor.ndim < 2 or not tensor.numel():
            return tensor
        convolves = isinstance(part.module, torch.nn.modules.conv._ConvNd)
        channels_first = tensor.ndim > 2 and (convolves or (tensor.ndim == 4 and part.in_convolutions))
        seen = self._seen_channels_first if channels_first else self._seen_plain
        inner = part.layer is not None and part.unit != part.path

        def channels_last(each: torch.Tensor) -> torch.Tensor:
            return each.movedim(1, -1) if channels_first else each

        self._note(part, name, is_input)
        if self._is_alias(name, seen.name_of(tensor), inner):
            return tensor
        result = tensor
        for sequence, index in self._sequences(channels_last(tensor)):
            own = channels_last(tensor)[index]
            if (chosen := self._rows(own, inner)) is None:
                return tensor
            rows, positions = chosen
            values = own.reshape(-1, own.shape[-1])
            whole = len(rows) == len(values)
            site = tower_site(self._batch.request, sequence, name)
            given = self._tap(site, positions, values if whole else values[rows], None, TORCH)
            if given is not None:
                result = writable_copy(tensor) if result is tensor else result
                values = values.clone()
                values[rows[positions.searchsorted(given.positions)]] = from_host(given.values, tensor)
                channels_last(result)[index] = values.view(own.shape)
            seen.add(result, name)
            if not whole:
                self._sampled.add(name)
        return result

    def _before(self, part: Part, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.decoder_inputs is not None or not self._is_turn_of(part):
            return None
        self.running.append(part)
        values = [*args, *kwargs.values()]
        arguments = judged_arguments(module, args, kwargs) if part.path else {}
        if part.is_layer and arguments and self.tiles is None:
            self.tiles = self._chosen_tiles(values[next(iter(arguments))])
        for place, (number, key) in enumerate(arguments.items()):
            name = self.name_of(part, f":input.{key}" if place else ":input")
            values[number] = self.offer(part, name, values[number], is_input=True)
        return as_call(values, args, kwargs)

    def _after(self, part: Part, module: Any, args: tuple[Any, ...], output: Any) -> Any:
        if part.reads_encoder:
            states = (self.decoder_inputs or {}).get("encoder_hidden_states")
            if not args or args[0] is not states or self.calls[part.path]:
                return None
        elif not self.running or self.running[-1] is not part:
            return None
        else:
            self.running.pop()
        if part.path:
            output = with_first_tensor(output, partial(self.offer, part, self.name_of(part)))
        self.calls[part.path] += 1
        if part.is_layer:
            self.tiles = None
        return output

    def _enter_decoder(self, decoder: Part, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.decoder_inputs is not None:
            return None
        self.decoder_inputs = {
            key: self.offer(decoder, self.name_of(decoder, f":input.{key}"), kwargs[key], is_input=True)
            for key in _DECODER_INPUTS
            if isinstance(kwargs.get(key), torch.Tensor) and self.calls.keys() & set(self._towers.roots)
        }
        self.on_decoder()
        return args, kwargs | self.decoder_inputs

    def _is_turn_of(self, part: Part) -> bool:
        """A module that is shared has a hook for each of its paths."""
        if self.running and self.running[-1].module is part.module:
            return False
        return part.unit in (None, part.path) or any(part.unit == outer.path for outer in self.running)

    def _note(self, part: Part, name: str, is_input: bool) -> None:
        self.parts[name] = part
        if name not in self._origins and is_input:
            source = source_of(self._modules.get(part.caller))
            self._origins[name] = Origin(f"input of {part.path}", source, part.caller)
        elif name not in self._origins:
            self._origins[name] = Origin(part.path, source_of(part.module), part.path)

    def _is_alias(self, name: str, earlier: str | None, inner: bool) -> bool:
        """`earlier` is a point that had the very same tensor. It must have all the rows that this one needs."""
        if earlier is None or self._tap.replaces or (earlier in self._sampled and not inner):
            return False
        return self._aliases.setdefault(name, earlier) == earlier

    def _sequences(self, tensor: torch.Tensor) -> list[tuple[int, Any]]:
        """Each sequence's number, and the index of its part of the tensor."""
        batch = self._batch
        if len(batch.lengths) < 2:
            return [(batch.first, ...)]
        if tensor.ndim == 3 and tensor.shape[0] in (1, len(batch.lengths)) and tensor.shape[1] == batch.width:
            return [(n, (n % len(tensor), slice(length))) for n, length in enumerate(batch.lengths)]
        by_sequence = tensor.ndim == 2 and len(tensor) == len(batch.lengths)
        return [(n, slice(n, n + 1)) for n in range(len(batch.lengths))] if by_sequence else []

    def _chosen_tiles(self, hidden: torch.Tensor) -> tuple[np.ndarray, int] | None:
        """The tiles of an image go through a layer side by side, as a batch, so a few stand for all."""
        if self._asked_tiles is None or hidden.ndim != 3 or len(self._batch.lengths) > 1:
            return None
        count, rows = hidden.shape[:2]
        if count * rows <= MOST_TILED_ROWS or rows < max(count, LEAST_TILE):
            return None
        return np.unique([0, count - 1, *(tile for tile in self._asked_tiles if tile < count)]), count

    def _rows(self, tensor: torch.Tensor, inner: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows to offer, and their positions. None for a tensor whose rows cannot be told by tile."""
        rows = positions = np.arange(tensor.numel() // tensor.shape[-1])
        if self.tiles is not None:
            tiles, count = self.tiles
            if len(tensor) != count:
                return None
            each = len(rows) // count
            positions = (tiles[:, None] * each + np.arange(each)).ravel()
            rows = rows if count == len(tiles) else positions
        if inner and self._asked_tiles is not None and len(rows) > MOST_ROWS:
            spread = np.linspace(0, len(rows) - 1, SAMPLE, dtype=int)
            kept = np.unique([*range(ENDS), *spread, *range(len(rows) - ENDS, len(rows))])
            return rows[kept], positions[kept]
        return rows, positions


def with_first_tensor(output: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A module's output, with `change` made to the first tensor in it."""
    if isinstance(output, torch.Tensor):
        return change(output)
    if isinstance(output, Mapping):
        key = next(iter(output), None)
        if key is not None and isinstance(output[key], torch.Tensor):
            output[key] = change(output[key])  # type: ignore[index]
    elif type(output) in (tuple, list) and output and isinstance(output[0], torch.Tensor):
        return type(output)([change(output[0]), *output[1:]])
    return output
