"""The user's libllama through ctypes, once its functions and structs have been checked."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from bisect_hooks.core.errors import Refusal, if_it_crashes
from bisect_hooks.engines.llamacpp import layouts
from bisect_hooks.engines.llamacpp.header import find_header, read_struct
from bisect_hooks.engines.llamacpp.layouts import Batch, GgmlInit, GgufInit, Layout, Params, Tensor
from bisect_hooks.engines.llamacpp.locate import files_of_build, toolkit_folders

_TENSOR = POINTER(Tensor)
_LOG = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_ERROR_LEVEL = 4
_KNOWN = "Builds from b5649 to that of llama-cpp-python 0.3.38 are known: name one with library=."

# Each function's result, then its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_log_set": (None, _LOG, c_void_p),
    "llama_model_default_params": (Params,),
    "llama_context_default_params": (Params,),
    "llama_model_load_from_file": (c_void_p, c_char_p, Params),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_model_is_recurrent": (c_bool, c_void_p),
    "llama_model_is_hybrid": (c_bool, c_void_p),
    "llama_model_chat_template": (c_char_p, c_void_p, c_char_p),
    "llama_init_from_model": (c_void_p, c_void_p, Params),
    "llama_free": (None, c_void_p),
    "llama_n_batch": (c_int32, c_void_p),
    "llama_n_ubatch": (c_int32, c_void_p),
    "llama_set_causal_attn": (None, c_void_p, c_bool),
    "llama_batch_get_one": (Batch, c_void_p, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_batch_init": (Batch, c_int32, c_int32, c_int32),
    "llama_batch_free": (None, Batch),
    "llama_decode": (c_int32, c_void_p, Batch),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int32),
    "llama_state_seq_get_size": (c_size_t, c_void_p, c_int32),
    "llama_state_seq_get_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "llama_token_to_piece": (c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool),
    **dict.fromkeys(
        ("llama_vocab_type", "llama_vocab_n_tokens", "llama_vocab_bos", "llama_vocab_eos"),
        (c_int32, c_void_p),
    ),
    "llama_vocab_get_add_bos": (c_bool, c_void_p),
    "llama_vocab_is_eog": (c_bool, c_void_p, c_int32),
    "ggml_version": (c_char_p,),
    "ggml_commit": (c_char_p,),
    "ggml_init": (c_void_p, GgmlInit),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_3d": (_TENSOR, c_void_p, c_int32, c_int64, c_int64, c_int64),
    "ggml_add": (_TENSOR, c_void_p, _TENSOR, _TENSOR),
    "ggml_get_name": (c_void_p, _TENSOR),
    "ggml_get_tensor": (_TENSOR, c_void_p, c_char_p),
    "ggml_op_name": (c_char_p, c_int32),
    "ggml_op_desc": (c_char_p, _TENSOR),
    "ggml_type_name": (c_char_p, c_int32),
    "ggml_nbytes": (c_size_t, _TENSOR),
    "ggml_backend_tensor_get": (None, _TENSOR, c_void_p, c_size_t, c_size_t),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_name": (c_char_p, c_void_p),
    "ggml_backend_dev_type": (c_int32, c_void_p),
    "ggml_backend_dev_description": (c_char_p, c_void_p),
    "gguf_init_from_file": (c_void_p, c_char_p, GgufInit),
    "gguf_free": (None, c_void_p),
    **dict.fromkeys(("gguf_get_n_kv", "gguf_get_n_tensors", "gguf_get_data_offset"), (c_int64, c_void_p)),
    **dict.fromkeys(
        ("gguf_get_key", "gguf_get_val_str", "gguf_get_tensor_name"), (c_char_p, c_void_p, c_int64)
    ),
    **dict.fromkeys(("gguf_get_kv_type", "gguf_get_arr_type"), (c_int32, c_void_p, c_int64)),
    **dict.fromkeys(("gguf_get_val_data", "gguf_get_arr_data"), (c_void_p, c_void_p, c_int64)),
    **dict.fromkeys(("gguf_get_arr_n", "gguf_get_tensor_offset"), (c_size_t, c_void_p, c_int64)),
}
_OPTIONAL = ("ggml_version", "ggml_commit", "llama_model_is_hybrid")


class Library:
    """Each C function is an attribute; one that an old build may lack is None there."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.log: deque[str] = deque(maxlen=2000)
        self._errors: deque[str] = deque(maxlen=8)
        for file in files_of_build(path):
            file.open("rb").close()  # so that a recording expires with them: only Linux lists what was loaded
        self._functions, self._header = _bind(path), find_header(Path(path))
        if_it_crashes(f"{path} crashed while its structs were being checked. {_KNOWN}")
        self._check_tensor()
        self._check_batch()
        self.model_params()
        self.context_params()
        if_it_crashes(None)
        self.logger = _LOG(self._on_log)
        self.llama_log_set(self.logger, None)
        folder = Path(path).parent
        for place in (folder, folder.parent / "bin", None):
            if not self.ggml_backend_dev_count():  # a build whose backends are plug-ins
                self.ggml_backend_load_all_from_path(place and os.fsencode(place))
        self.llama_backend_init()

    def __getattr__(self, name: str) -> Any:
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        return self._functions[name]

    def model_params(self) -> tuple[Params, Any]:
        """The defaults, and a view of their fields."""
        return self._viewed(self.llama_model_default_params(), layouts.MODEL_LAYOUTS, "llama_model_params")

    def context_params(self) -> tuple[Params, Any]:
        defaults = self.llama_context_default_params()
        return self._viewed(defaults, layouts.CONTEXT_LAYOUTS, "llama_context_params")

    def version(self) -> str:
        if not (self.ggml_version and self.ggml_commit):
            return "unknown"
        return f"{self.ggml_version().decode()} ({self.ggml_commit().decode()})"

    def type_name(self, type: int) -> str:
        """As the gguf package spells it: F16, Q4_K."""
        return self.ggml_type_name(type).decode().upper()

    def gpu(self) -> str | None:
        devices = map(self.ggml_backend_dev_get, range(self.ggml_backend_dev_count()))
        # Type 0 is the CPU. The other numbers have changed meaning, and BLAS is among them.
        found = (
            d for d in devices if self.ggml_backend_dev_type(d) and self.ggml_backend_dev_name(d) != b"BLAS"
        )
        return next((self.ggml_backend_dev_description(d).decode(errors="replace") for d in found), None)

    def complaint(self) -> str:
        """The first error that llama.cpp logged since the last call, without its functions' names."""
        first = self._errors[0] if self._errors else "it gave no reason"
        self._errors.clear()
        plain = re.sub(r"\b\w+_\w+: |error loading model[a-z ]*: ", "", first)
        return " ".join(plain.split())[:300].rstrip(".")

    def _on_log(self, level: int, message: bytes, _: object) -> None:
        text = message.decode(errors="replace")
        self.log.append(text)
        if level == _ERROR_LEVEL:
            self._errors.append(text)
        if level in (_ERROR_LEVEL - 1, _ERROR_LEVEL):
            sys.stderr.write(text)

    def _viewed(self, params: Params, known: Sequence[Layout], struct: str) -> tuple[Params, Any]:
        declared = read_struct(self._header, struct) if self._header else []
        view = layouts.overlay(params, [layouts.with_defaults(declared, known), *known])
        if view is None:
            advice = f"{self._header} does not fit it. " if self._header else ""
            raise self._unknown(struct, f"{advice}Put this build's own llama.h beside the library. ")
        return params, view

    def _check_batch(self) -> None:
        """A batch that the library makes of our tokens has them, and nothing else, where our struct says."""
        tokens = (c_int32 * 3)()
        batch = self.llama_batch_get_one(tokens, len(tokens))
        declared = [name for name, _ in read_struct(self._header, "llama_batch")] if self._header else None
        fits = (batch.n_tokens, _address(batch.token), _address(batch.logits)) == (3, _address(tokens), None)
        if not fits or (declared and declared != [field[0] for field in Batch._fields_]):
            raise self._unknown("llama_batch")

    def _check_tensor(self) -> None:
        """Make a small graph with ggml's own functions, and see that our struct reads it back."""
        context = self.ggml_init(GgmlInit(1 << 16, None, True))
        first, second = (self.ggml_new_tensor_3d(context, 1, 3, 5, 7) for _ in range(2))
        total = self.ggml_add(context, first, second)
        node = total.contents
        fits = (
            self.ggml_get_name(total) == ctypes.addressof(node) + Tensor.name.offset
            and (node.type, *node.ne, *node.nb) == (1, 3, 5, 7, 1, 2, 6, 30, 210)
            and [_address(source) for source in node.src[:3]] == [_address(first), _address(second), None]
            and self.ggml_op_name(node.op) == b"ADD"
        )
        self.ggml_free(context)
        if not fits:
            raise self._unknown("ggml_tensor")

    def _unknown(self, struct: str, advice: str = "") -> Refusal:
        return Refusal(
            f"{self.path} (ggml {self.version()}) has a layout of {struct} that is not known, so it is not run. "
            + advice
            + _KNOWN
        )


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, c_void_p).value


def _bind(path: str) -> dict[str, Any]:
    if sys.platform == "win32":  # Python does not search PATH for what a DLL needs
        for folder in toolkit_folders():
            os.add_dll_directory(str(folder))
    try:
        handles = [ctypes.CDLL(path)]
    except OSError as error:
        raise Refusal(
            f"{path} cannot be loaded ({error}). Set library= to a libllama for this system."
        ) from None
    if sys.platform == "win32":  # elsewhere, a library's handle also reaches the libraries that it needs
        for name in ("ggml", "ggml-base"):
            with contextlib.suppress(OSError):
                handles.append(ctypes.CDLL(str(Path(path).with_name(f"{name}.dll"))))
    functions = typed_functions(handles, _FUNCTIONS)
    for name, function in functions.items():
        if function is None and name not in _OPTIONAL:
            raise Refusal(f"{path} has no function {name}: it is no libllama, or too old. {_KNOWN}")
    return functions


def typed_functions(handles: Sequence[ctypes.CDLL], types: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Each from the first library that has it, else None. `types` has its result, then its arguments."""
    functions = {}
    for name, (result, *arguments) in types.items():
        function = next((getattr(handle, name) for handle in handles if hasattr(handle, name)), None)
        if function is not None:
            function.restype, function.argtypes = result, arguments
        functions[name] = function
    return functions
