"""The `openvino` engine."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import coarsest, widen
from bisect_hooks.core.settings import Settings, family
from bisect_hooks.core.types import Description, Note
from bisect_hooks.engines.exported.folders import graph_file
from bisect_hooks.engines.exported.loading import load_exported
from bisect_hooks.engines.exported.runtime import Arrays
from bisect_hooks.engines.openvino.ir import FORMATS, IntermediateRepresentation

_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "uint8": "u8"}
_PROPERTIES = {
    "dtype": "INFERENCE_PRECISION_HINT",
    "cache_dtype": "KV_CACHE_PRECISION",
    "threads": "INFERENCE_NUM_THREADS",
    "execution_mode": "EXECUTION_MODE_HINT",
}
_WHOLE_ROW = 2**20  # a group of at least this many channels stands for all of a row
_WHERE_IT_WAS_RAISED = re.compile(r"Exception from |Check '.*' failed at ")


def load(settings: Settings) -> Engine:
    return load_exported(OpenVINO(settings), settings)


class OpenVINO:
    def __init__(self, settings: Settings) -> None:
        self.path = graph_file(Path(settings["model"]), (".xml", ".onnx"))
        self._core = openvino.Core()
        self._device = _device(settings.get("device", "cpu").upper(), self._core.available_devices)
        self._properties = _properties(settings)
        self._asked_dtype = settings.get("dtype")
        self._ir: IntermediateRepresentation | None = None
        if self.path.suffix.lower() == ".onnx":
            from bisect_hooks.engines.exported.onnx_file import OnnxFile  # late: an .xml has no use for onnx

            file = OnnxFile(self.path)
            self.graph, self.size = file.graph, file.size
        else:
            self.size = _size_of_weights(self.path)
            self._ir = IntermediateRepresentation(self._read())
            self.graph = self._ir.graph
        self._untouched: Any = self._compile(self._read())
        self._chosen = _what_it_chose(self._untouched)
        self.input_format = self._input_format()
        self.cache_format = self._cache_format() if self.graph.states else None

    def describe(self) -> Description:
        precision = FORMATS.get(self._chosen.get("INFERENCE_PRECISION_HINT", ""), "float32")
        shown = {"device": self._device.lower()}
        if self.cache_format:
            shown["cache_dtype"] = self.cache_format.partition("/")[0]
        ignored = (
            f"This {self._device} does not compute in {self._asked_dtype}, so OpenVINO used {precision}."
        )
        return Description(
            engine="openvino",
            dtype=coarsest([precision, self.graph.format]),
            device=self._device.lower(),
            versions={"openvino": openvino.__version__.partition("-")[0]},
            settings=shown,
            notes=(Note("dtype", ignored),) if self._asked_dtype not in (None, precision) else (),
            narrowest=self.cache_format or "float32",
        )

    def open(self, tensors: Sequence[str]) -> OpenVINOSession:
        if tensors:
            return OpenVINOSession(self._compile(self._showing(tensors)))
        compiled = self._untouched or self._compile(self._read())
        self._untouched = None  # so that it is freed with its session
        return OpenVINOSession(compiled)

    def _showing(self, tensors: Sequence[str]) -> Any:
        if self._ir:
            return self._ir.showing(tensors)
        # Its reader of ONNX keeps the tensors' names.
        model = self._read()
        names = {name for node in model.get_ops() for output in node.outputs() for name in output.get_names()}
        model.add_outputs([name for name in tensors if name in names])
        return model

    def _read(self) -> Any:
        with _refusing(f"read {self.path.name}"):
            return self._core.read_model(self.path)

    def _compile(self, model: Any) -> Any:
        with _refusing("compile the graph"):
            return self._core.compile_model(model, self._device, self._properties)

    def _input_format(self) -> str | None:
        group = self._chosen.get("DYNAMIC_QUANTIZATION_GROUP_SIZE")
        if not group:
            return None
        return "int8/row" if group >= _WHOLE_ROW else f"int8/{group}"

    def _cache_format(self) -> str:
        kind = self._chosen.get("KV_CACHE_PRECISION", "")
        if kind in ("u4", "i4"):
            raise Refusal(
                "OpenVINO shows a cache of 4 bits without its scales, so it cannot be judged. Use 8 bits."
            )
        return "uint8/row" if kind in ("u8", "i8") else FORMATS.get(kind, "float32")


class OpenVINOSession:
    def __init__(self, compiled: Any) -> None:
        self._request = compiled.create_infer_request()
        self._outputs = {name: n for n, output in enumerate(compiled.outputs) for name in output.get_names()}

    def call(self, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]) -> Arrays:
        with _refusing("run the graph"):
            self._request.infer(inputs, share_outputs=True)
            found = {
                name: self._request.get_output_tensor(self._outputs[name])
                for name in outputs
                if name in self._outputs
            }
            found |= {
                state.name: state.state for state in self._request.query_state() if state.name in outputs
            }
            return {name: _copy(tensor) for name, tensor in found.items()}

    def reset(self) -> None:
        self._request.reset_state()


def _device(asked: str, available: Sequence[str]) -> str:
    is_one_device = re.fullmatch(r"(CPU|GPU|NPU)(\.\d+)?", asked)  # and not AUTO, or several
    if not is_one_device or not any(each.startswith(asked) for each in available):
        raise Refusal(f"OpenVINO has no device {asked} here. Set device to one of {', '.join(available)}.")
    return asked


def _properties(settings: Settings) -> dict[str, str]:
    ours = {
        name: _TYPES.get(settings[key]) or str(settings[key]).upper()
        for key, name in _PROPERTIES.items()
        if key in settings
    }
    return ours | {name: _as_text(value) for name, value in family(settings, "properties.").items()}


def _what_it_chose(compiled: Any) -> dict[str, Any]:
    wanted = ("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION", "DYNAMIC_QUANTIZATION_GROUP_SIZE")
    known = compiled.get_property("SUPPORTED_PROPERTIES")
    found = {name: compiled.get_property(name) for name in wanted if name in known}
    return {k: v.get_type_name() if isinstance(v, openvino.Type) else v for k, v in found.items()}


def _copy(tensor: Any) -> np.ndarray:
    is_bfloat16 = tensor.element_type == openvino.Type.bf16
    return widen(tensor.data.view(np.uint16)) if is_bfloat16 else tensor.data.copy()


def _size_of_weights(path: Path) -> int:
    try:
        with path.with_suffix(".bin").open("rb") as file:  # opened, so that the store sees it change
            return file.seek(0, 2)
    except OSError:
        raise Refusal(
            f"{path} needs its weights beside it, in {path.stem}.bin. Copy that file too."
        ) from None


def _as_text(value: Any) -> str:
    return ("YES" if value else "NO") if isinstance(value, bool) else str(value)


@contextmanager
def _refusing(doing: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, openvino.frontend.OpConversionFailure, openvino.frontend.GeneralFailure) as error:
        lines = [line.strip() for line in str(error).splitlines() if not _WHERE_IT_WAS_RAISED.match(line)]
        reason = " ".join(filter(None, lines))[:400].rstrip(".")
        raise Refusal(
            f"OpenVINO cannot {doing}: {reason}. Check the settings, or export the model again."
        ) from error
