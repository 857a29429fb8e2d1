"""Runs an exported encoder of images, on what the model's own processor makes of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from bisect_hooks.core.engine import Composite, Written, composite_of, is_composite
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.processed import Processed
from bisect_hooks.core.tap import Tap
from bisect_hooks.core.towers import offer_input, offer_rows, tower_site
from bisect_hooks.core.types import Request, Tokens, Watch
from bisect_hooks.engines.exported.encoding import Encoder
from bisect_hooks.engines.exported.inputs import PIXELS

_ONLY_IMAGES = "This graph reads an image, and no text. Give it --image FILE, without -p."


class ImageEncoder(Encoder):
    takes = ("image",)

    def encode(self, prompt: Written) -> Tokens:
        if not is_composite(prompt) or prompt["text"] or prompt["messages"]:
            raise Refusal(_ONLY_IMAGES)
        return self.process(prompt, {}).ids

    def process(self, prompt: Composite, changes: Mapping[str, Any]) -> Processed:
        super().process(prompt, changes)
        return self._processor.process(prompt, changes)

    def run(self, requests: Sequence[Request], watch: Watch, tap: Tap) -> Sequence[Sequence[Tokens]]:
        return [
            [self._see(request, n, watch, tap) for n in range(len(request.sequences))] for request in requests
        ]

    @cached_property
    def _processor(self) -> Any:
        try:  # late: a graph of text needs no transformers
            from bisect_hooks.engines.torch.processor import Processor
        except ImportError:
            raise Refusal("An image needs the model's processor. Run `pip install transformers`.") from None
        holding = self.folders.holding
        folder = holding("preprocessor_config.json") or holding("processor_config.json")
        if folder is None:
            raise Refusal(
                "The graph has no preprocessor_config.json. Name its model with -s checkpoint=PATH."
            )
        return Processor(folder, remote_code=False)

    def _see(self, request: Request, sequence: int, watch: Watch, tap: Tap) -> Tokens:
        if (prompt := composite_of(request, sequence)) is None:
            raise Refusal(_ONLY_IMAGES)
        pixels, port = self.process(prompt, {}).arrays[PIXELS], self.graph.inputs[PIXELS]
        if any(size and size != own for size, own in zip(port.shape, pixels.shape)):
            raise Refusal(
                f"The graph takes {PIXELS} of {list(port.shape)}, and the processor makes {list(pixels.shape)}. "
                "Export it for one image of that size."
            )
        offer_input(tap, request.index, sequence, PIXELS, pixels)
        points, session = self.wanted(watch), self.session(watch)
        session.reset()
        wanted = self.outputs_to_ask(self._outputs, points, watch)
        arrays = session.call({PIXELS: pixels.astype(port.dtype)}, wanted)
        for point in points:
            if (rows := self.reader.flat(point, arrays)) is not None:
                site = tower_site(request.index, sequence, point.name)
                offer_rows(tap, site, rows, self.reader.format_of(point.unit, arrays, rows))
        output = arrays[self._outputs[0]]
        if output.ndim > 3:
            raise Refusal("The graph's output is a map of the image. Only features and labels are compared.")
        self._learn_kind(output)
        rows = output.reshape(-1, output.shape[-1])
        return self._offer_output(request, sequence, rows, output.ndim > 2, tap)
