"""The C structs that we share with llama.cpp. They change between builds, and the library tells no version.

A layout comes from the build's own header, else from the lists here. It is trusted only when, laid over the
library's own default parameters, every field holds its known default. The runs of 4, -1 and 1 among the zeros
make a field that was added or dropped show as a mismatch.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_double,
    c_float,
    c_int8,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_void_p,
)
from typing import Any

Field = tuple[str, Any, tuple[float, ...]]  # its name, its C type, and every default that a build has had
Layout = tuple[Field, ...]


def _fields(type: Any, **defaults: float | tuple[float, ...]) -> Layout:
    return tuple((name, type, v if isinstance(v, tuple) else (v,)) for name, v in defaults.items())


_SIZES = _fields(c_int32, n_ctx=512, n_batch=2048, n_ubatch=512, n_seq_max=1)
_THREADS = _fields(c_int32, n_threads=4, n_threads_batch=4)
_KINDS = _fields(c_int32, rope_scaling_type=-1, pooling_type=-1, attention_type=-1)
_FLASH = _fields(c_int32, flash_attn_type=-1)
_ROPE = (
    *_fields(c_float, rope_freq_base=0, rope_freq_scale=0, yarn_ext_factor=-1, yarn_attn_factor=(1, -1)),
    *_fields(c_float, yarn_beta_fast=(32, -1), yarn_beta_slow=(1, -1)),
    *_fields(c_int32, yarn_orig_ctx=0),
)
_DEFRAG = _fields(c_float, defrag_thold=-1)
_CALLBACK = (*_fields(c_void_p, cb_eval=0, cb_eval_user_data=0), *_fields(c_int32, type_k=1, type_v=1))
_ABORT = (
    *_fields(c_void_p, abort_callback=0, abort_callback_data=0),
    *_fields(c_uint8, embeddings=0, offload_kqv=1),
)
_FLAGS = _fields(c_uint8, no_perf=1, op_offload=1, swa_full=1)
_UNIFIED = _fields(c_uint8, kv_unified=0)
_OLD_FLASH = (
    *_SIZES,
    *_THREADS,
    *_KINDS,
    *_ROPE,
    *_DEFRAG,
    *_CALLBACK,
    *_ABORT,
    *_fields(c_uint8, flash_attn=0),
)
_RECURRENT, _CONTEXT_TYPE = _fields(c_int32, n_rs_seq=0), _fields(c_int32, ctx_type=0)

# Fields after the last one listed are passed back as the library gave them.
CONTEXT_LAYOUTS: tuple[Layout, ...] = (
    # b5649 to b6191. The earlier builds have padding in place of kv_unified, and always a unified cache.
    (*_OLD_FLASH, *_FLAGS, ("kv_unified", c_uint8, ())),
    # b6402 to b8646
    (*_SIZES, *_THREADS, *_KINDS, *_FLASH, *_ROPE, *_DEFRAG, *_CALLBACK, *_ABORT, *_FLAGS, *_UNIFIED),
    # b9222
    (
        *_SIZES,
        *_RECURRENT,
        *_THREADS,
        *_CONTEXT_TYPE,
        *_KINDS,
        *_FLASH,
        *_ROPE,
        *_DEFRAG,
        *_CALLBACK,
        *_ABORT,
        *_FLAGS,
        *_UNIFIED,
    ),
    # The build in llama-cpp-python 0.3.38
    (
        *_SIZES,
        *_RECURRENT,
        *_fields(c_int32, n_outputs_max=0, n_outputs_max_per_seq=1),
        *_THREADS,
        *_CONTEXT_TYPE,
        *_KINDS,
        *_FLASH,
        *_ROPE,
        *_CALLBACK,
        *_fields(c_size_t, moe_cache_size=0),
        *_fields(c_float, moe_cache_cpu_share=0),
        *_ABORT,
        *_FLAGS,
        *_UNIFIED,
    ),
)

_DEVICES = (
    *_fields(c_void_p, devices=0, tensor_buft_overrides=0),
    *_fields(c_int32, n_gpu_layers=(0, 999, -1), split_mode=1),
)
_OVERRIDES = (
    *_fields(c_int32, main_gpu=0),
    *_fields(c_void_p, tensor_split=0, progress_callback=0, progress_callback_user_data=0, kv_overrides=0),
    *_fields(c_uint8, vocab_only=0),
)
MODEL_LAYOUTS: tuple[Layout, ...] = (
    # b5649 to b9222
    (*_DEVICES, *_OVERRIDES, *_fields(c_uint8, use_mmap=1)),
    # The build in llama-cpp-python 0.3.38
    (
        *_DEVICES,
        *_fields(c_int32, load_mode=(), lazy_mode=()),
        *_OVERRIDES,
        *_fields(c_uint8, check_tensors=0, use_extra_bufts=1),
    ),
)


def with_defaults(fields: Sequence[tuple[str, Any]], known: Sequence[Layout]) -> Layout:
    """A header's fields, each with the defaults that it has in `known`. Empty if it lacks one that all builds have."""
    defaults = {name: values for layout in known for name, _, values in layout}
    always = set.intersection(*({name for name, _, _ in layout} for layout in known))
    if not always <= {name for name, _ in fields}:
        return ()
    return tuple((name, type, defaults.get(name, ())) for name, type in fields)


class Params(ctypes.Structure):
    """Room for either struct of any build. A struct this large travels through memory, so spare room is harmless."""

    _fields_ = [("words", c_int64 * 128)]


def overlay(params: Params, layouts: Sequence[Layout]) -> Any:
    """A view of the default `params` through the one layout that fits them, or None."""
    for layout in filter(None, layouts):
        struct: Any = type("Fields", (ctypes.Structure,), {"_fields_": [field[:2] for field in layout]})
        view = struct.from_buffer(params)
        if all(not defaults or (getattr(view, name) or 0) in defaults for name, _, defaults in layout):
            return view
    return None


class Tensor(ctypes.Structure):
    """`ggml_tensor`, up to its name."""


Tensor._fields_ = [
    ("type", c_int32),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", POINTER(Tensor) * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
]


class Batch(ctypes.Structure):
    _fields_ = [
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(POINTER(c_int32))),
        ("logits", POINTER(c_int8)),
    ]


class OverrideValue(ctypes.Union):
    _fields_ = [("int", c_int64), ("float", c_double), ("bool", c_bool), ("str", c_char * 128)]


class Override(ctypes.Structure):
    """`llama_model_kv_override`. Its tag is the index of the value's field."""

    _fields_ = [("tag", c_int32), ("key", c_char * 128), ("value", OverrideValue)]


class GgmlInit(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


class GgufInit(ctypes.Structure):
    _fields_ = [("no_alloc", c_bool), ("ctx", POINTER(c_void_p))]
