"""Prompts with images, through vLLM's own processor."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
import vllm

from bisect_hooks.core.engine import Composite, media_of
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.processed import Processed, digests_of
from bisect_hooks.core.types import Tokens
from bisect_hooks.engines.torch.arrays import is_float
from bisect_hooks.engines.torch.processor import Processor
from bisect_hooks.media.files import image_of


class Images:
    def __init__(self, llm: Any, processor: Path, remote_code: bool) -> None:
        self._loop, self._processor = llm.llm_engine, Processor(processor, remote_code)

    def rendered(self, prompt: Composite) -> dict[str, Any]:
        """As vLLM's examples do it: transformers writes the text, and vLLM is given that and the images."""
        if quantization := self._loop.vllm_config.model_config.quantization:
            raise Refusal(f"The vllm engine takes no images with {quantization} weights. Give a text alone.")
        text = self._processor.text_of(prompt)
        images = [image_of(each) for each in media_of(prompt)]
        renderer = self._loop.renderer
        start = getattr(renderer.tokenizer, "bos_token", None)
        options = renderer.default_cmpl_tok_params
        if start and text.startswith(start):  # a template has written it already
            options = options.with_kwargs(add_special_tokens=False)
        try:
            # Its cache would take an image that is only looked at here for one that the workers have.
            [made] = renderer.render_cmpl(
                [{"prompt": text, "multi_modal_data": {"image": images}}], options, skip_mm_cache=True
            )
        except Exception as error:  # the processors of some models raise plain Exception
            raise Refusal(
                f"vLLM {vllm.__version__} cannot take this prompt with its images: {first_line(error)}."
            ) from error
        return dict(made)

    def forget(self) -> None:
        self._loop.reset_mm_cache()
        self._loop.reset_encoder_cache()


def processed(made: dict[str, Any]) -> Processed:
    ids, arrays = tuple(made["prompt_token_ids"]), pixels_of(made)
    places = made["mm_placeholders"]["image"]
    placeholders = {ids[at] for place in places for at in _filled(place)}
    return Processed(
        ids,
        arrays,
        digests_of(arrays),
        placeholders=tuple(placeholders),
        maker=f"vLLM {vllm.__version__}",
    )


def pixels_of(made: dict[str, Any]) -> dict[str, np.ndarray]:
    """All images' as one array, where they are alike in shape."""
    items, arrays = [item.get_data() for item in made["mm_kwargs"]["image"]], {}
    for key in items[0]:
        parts = [item[key] for item in items]
        if not all(is_float(part) and part.ndim > 1 for part in parts):
            continue
        if parts[0].ndim == 3:  # else the first axis already counts tiles or patches
            parts = [part[None] for part in parts]
        if len({part.shape[1:] for part in parts}) == 1:
            arrays[key] = torch.cat(parts).float().numpy()
    return arrays


def on_ids(made: dict[str, Any], ids: Tokens) -> dict[str, Any]:
    """The same images among ids that may be another side's, or go on past the prompt."""
    own, places, start = tuple(made["prompt_token_ids"]), [], 0
    for place in made["mm_placeholders"]["image"]:
        filled = _filled(place)
        run = own[filled[0] : filled[-1] + 1]
        found = next((at for at in range(start, len(ids)) if ids[at : at + len(run)] == run), None)
        if found is None:
            raise Refusal(
                f"The prompt's ids have no place for the {len(filled):,} embeddings that vLLM makes of an image. "
                "Give both sides one processor's config."
            )
        mask = None if place.is_embed is None else place.is_embed[filled[0] - place.offset :][: len(run)]
        places.append(dataclasses.replace(place, offset=found, length=len(run), is_embed=mask))
        start = found + len(run)
    if ids[: len(own)] == own:
        places = made["mm_placeholders"]["image"]
    return made | {"prompt_token_ids": list(ids), "mm_placeholders": {"image": places}}


def _filled(place: Any) -> list[int]:
    """The positions that get an embedding of the image."""
    inside = range(place.length) if place.is_embed is None else place.is_embed.nonzero()[:, 0].tolist()
    return [place.offset + at for at in inside]
