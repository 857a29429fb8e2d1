"""Images through llama.cpp's libmtmd and a projector file: its own resizing, tower and projector."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_size_t, c_uint8, c_uint32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from bisect_hooks.core.errors import Refusal, if_it_crashes
from bisect_hooks.core.formats import coarsest
from bisect_hooks.core.types import Media, Tokens
from bisect_hooks.engines.llamacpp.file import GgufFile
from bisect_hooks.engines.llamacpp.graph import CALLBACK
from bisect_hooks.engines.llamacpp.layouts import Layout, Params, overlay
from bisect_hooks.engines.llamacpp.library import Library, typed_functions
from bisect_hooks.engines.llamacpp.model import Model
from bisect_hooks.engines.llamacpp.numbers import format_of
from bisect_hooks.media.files import image_of

_PARAMS: Layout = (
    ("use_gpu", c_uint8, (1,)),
    ("print_timings", c_uint8, (1,)),
    ("n_threads", c_int32, (4,)),
    ("image_marker", c_void_p, ()),
    ("media_marker", c_char_p, ()),
    ("flash_attn_type", c_int32, (-1,)),
    ("warmup", c_uint8, (1,)),
    ("image_min_tokens", c_int32, (-1,)),
    ("image_max_tokens", c_int32, (-1,)),
    ("cb_eval", c_void_p, (0,)),
)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "mtmd_log_set": (None, c_void_p, c_void_p),
    "mtmd_context_params_default": (Params,),
    "mtmd_init_from_file": (c_void_p, c_char_p, c_void_p, Params),
    "mtmd_support_vision": (c_bool, c_void_p),
    "mtmd_decode_use_mrope": (c_bool, c_void_p),
    "mtmd_decode_use_non_causal": (c_bool, c_void_p, c_void_p),
    "mtmd_bitmap_init": (c_void_p, c_uint32, c_uint32, c_char_p),
    "mtmd_bitmap_free": (None, c_void_p),
    "mtmd_input_chunks_init": (c_void_p,),
    "mtmd_input_chunks_free": (None, c_void_p),
    "mtmd_input_chunks_size": (c_size_t, c_void_p),
    "mtmd_input_chunks_get": (c_void_p, c_void_p, c_size_t),
    "mtmd_input_chunk_get_type": (c_int32, c_void_p),
    "mtmd_input_chunk_get_n_tokens": (c_size_t, c_void_p),
    "mtmd_tokenize": (c_int32, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t),
    "mtmd_encode_chunk": (c_int32, c_void_p, c_void_p),
    "mtmd_get_output_embd": (POINTER(c_float), c_void_p),
    "llama_model_n_embd_inp": (c_int32, c_void_p),
}
_KEPT_PROMPTS = 8  # whose images stay encoded: every pass needs them, and the tower is most of the cost
_IMAGE = 1  # a chunk's type
_PIXELS = b"inp_raw"  # the node
# After the text, some builds expect its length, and others two flags. This length reads as flags that suit us.
_MARKER = b"<image>".center(256, b"_")
_KNOWN = "That of build b9222 is known: name one with library=, or give a text alone."


class _Text(ctypes.Structure):
    _fields_ = [("text", c_char_p), ("length", c_size_t), ("flags", c_size_t)]


@dataclass(frozen=True)
class Chunk:
    """An image, or one tile of it."""

    pixels: np.ndarray  # [tile, colour, height, width]
    embeddings: np.ndarray  # [token, channel]
    causal: bool  # else its tokens see one another


class Projector:
    def __init__(self, library: Library, model: Model, path: Path, flash_attn: bool | None) -> None:
        if not path.is_file():
            raise Refusal(f"There is no projector file at {path}. Set mmproj= to the model's mmproj GGUF.")
        if not library.llama_vocab_type(model.vocab):
            raise Refusal(f"{model.file.path} has no vocabulary, which libmtmd needs. Convert it with one.")
        file = GgufFile(library, path)
        if file.architecture != "clip":
            raise Refusal(f"{path} is no projector file. Convert one with convert_hf_to_gguf.py --mmproj.")
        # Its convolution and its GELU round to float16, whatever the file has.
        self.format = coarsest(["float16", *(format_of(stored.type) for stored in file.tensors.values())])
        self._library, self._mtmd = library, _bind(library.path)
        self._pixels: list[np.ndarray] = []
        self._chunks_of = functools.lru_cache(_KEPT_PROMPTS)(self._encode_all)
        self._callback = CALLBACK(self._on_node)
        self._mtmd.mtmd_log_set(library.logger, None)
        params = self._mtmd.mtmd_context_params_default()
        fields = overlay(params, [_PARAMS])
        if fields is None:
            raise Refusal(f"The libmtmd beside {library.path} has parameters that are not known. {_KNOWN}")
        fields.use_gpu, fields.print_timings, fields.warmup = bool(model.gpu), False, False
        fields.n_threads, fields.media_marker = model.threads, _MARKER
        fields.flash_attn_type = -1 if flash_attn is None else flash_attn
        fields.cb_eval = ctypes.cast(self._callback, c_void_p)
        if_it_crashes(f"llama.cpp stopped while loading {path}. Check its metadata, or convert it again.")
        self._context = self._mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params)
        if_it_crashes(None)
        if not self._context:
            raise Refusal(
                f"llama.cpp cannot load {path}: {library.complaint()}. Name this model's own mmproj."
            )
        self._width = self._mtmd.llama_model_n_embd_inp(model.handle)
        self._followed = self._mtmd.mtmd_support_vision(self._context) and not (
            self._mtmd.mtmd_decode_use_mrope(self._context) or self._width != model.spec.hidden
        )

    def chunks(self, media: Sequence[Media]) -> list[Chunk]:
        if not self._followed:
            raise Refusal(
                "The llamacpp engine cannot follow an image in this model: its projector reads none, or gives "
                "its tokens positions on several axes. Give a text alone."
            )
        return self._chunks_of(tuple(media))

    def _encode_all(self, media: tuple[Media, ...]) -> list[Chunk]:
        images = [image_of(each) for each in media]
        if_it_crashes("libmtmd crashed on the image. Check the projector file's metadata.")
        chunks = [chunk for image in images for chunk in self._encode(image)]
        if_it_crashes(None)
        return chunks

    def _encode(self, image: Any) -> list[Chunk]:
        mtmd = self._mtmd
        bitmap = c_void_p(mtmd.mtmd_bitmap_init(image.width, image.height, image.tobytes()))
        parts, text = mtmd.mtmd_input_chunks_init(), _Text(_MARKER, len(_MARKER), 0)
        try:
            self._check(mtmd.mtmd_tokenize(self._context, parts, ctypes.byref(text), ctypes.byref(bitmap), 1))
            found = (mtmd.mtmd_input_chunks_get(parts, n) for n in range(mtmd.mtmd_input_chunks_size(parts)))
            return [self._run(part) for part in found if mtmd.mtmd_input_chunk_get_type(part) == _IMAGE]
        finally:
            mtmd.mtmd_input_chunks_free(parts)
            mtmd.mtmd_bitmap_free(bitmap)

    def _run(self, part: int) -> Chunk:
        mtmd, self._pixels = self._mtmd, []
        self._check(mtmd.mtmd_encode_chunk(self._context, part))
        if len({pixels.shape for pixels in self._pixels}) != 1:
            raise Refusal(f"This libmtmd does not show the pixels that its tower is given. {_KNOWN}")
        shape = mtmd.mtmd_input_chunk_get_n_tokens(part), self._width
        embeddings = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), shape).copy()
        causal = not mtmd.mtmd_decode_use_non_causal(self._context, part)
        return Chunk(np.concatenate(self._pixels), embeddings, causal)

    def _check(self, status: int) -> None:
        if status:
            if_it_crashes(None)
            raise Refusal(f"libmtmd cannot take the image: {self._library.complaint()}. Try another size.")

    def _on_node(self, node: Any, ask: bool, _: object) -> bool:
        """It is asked of each node before any has run, when the input still holds the pixels."""
        for source in filter(None, node.contents.src):
            if source.contents.name == _PIXELS and source.contents.type == 0:
                pixels = np.empty(source.contents.ne[::-1], np.float32)
                self._library.ggml_backend_tensor_get(source, pixels.ctypes.data, 0, pixels.nbytes)
                self._pixels.append(pixels)
        return False


def pixels_of(chunks: Sequence[Chunk]) -> dict[str, np.ndarray]:
    """Under transformers' name. Tiles of several sizes make no array."""
    if len({chunk.pixels.shape[1:] for chunk in chunks}) != 1:
        return {}
    return {"pixel_values": np.concatenate([chunk.pixels for chunk in chunks])}


def placed(chunks: Sequence[Chunk], ids: Tokens) -> dict[int, Chunk]:
    """By first position. llama.cpp has no placeholder, so it is the one token whose runs the chunks fill."""
    runs: dict[int, list[range]] = {}
    for token, group in itertools.groupby(range(len(ids)), ids.__getitem__):
        positions = list(group)
        runs.setdefault(token, []).append(range(positions[0], positions[-1] + 1))
    sizes = [len(chunk.embeddings) for chunk in chunks]
    fitting = [found for found in runs.values() if sum(map(len, found)) == sum(sizes)]
    fitting = [found for found in fitting if len(found) <= len(chunks)]
    if len(fitting) == 1:
        positions = list(itertools.chain(*fitting[0]))
        starts = list(itertools.accumulate(sizes, initial=0))
        if all(positions[b - 1] - positions[a] == b - 1 - a for a, b in itertools.pairwise(starts)):
            return {positions[start]: chunk for start, chunk in zip(starts, chunks)}
    raise Refusal(
        f"The prompt's ids have no one place for the {sum(sizes):,} embeddings that llama.cpp makes of the "
        "image. Check that the projector file is this model's, or give a text alone."
    )


def _bind(llama: str) -> Any:
    """libmtmd lies beside libllama, under the same kind of name."""
    name = Path(llama).name.replace("llama", "mtmd")
    beside = (
        sorted(Path(llama).parent.glob(f"{name.partition('.so')[0]}*")) if Path(llama).is_absolute() else []
    )
    try:
        handles = [ctypes.CDLL(str(beside[0]) if beside else name), ctypes.CDLL(llama)]
    except OSError:
        raise Refusal(
            f"There is no libmtmd beside {llama}, and mmproj needs it. Build llama.cpp with its tools."
        ) from None
    functions = typed_functions(handles, _FUNCTIONS)
    if missing := [key for key, function in functions.items() if function is None]:
        raise Refusal(f"The libmtmd beside {llama} has no function {missing[0]}. {_KNOWN}")
    return SimpleNamespace(**functions)
