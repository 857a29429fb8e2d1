"""The `onnx` engine: ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.errors import Refusal, first_line
from bisect_hooks.core.settings import Settings, family
from bisect_hooks.core.types import Description
from bisect_hooks.engines.exported.folders import graph_file
from bisect_hooks.engines.exported.loading import load_exported
from bisect_hooks.engines.exported.onnx_file import OnnxFile
from bisect_hooks.engines.exported.runtime import Arrays

_LEVELS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_PROVIDER = "ExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def load(settings: Settings) -> Engine:
    return load_exported(OnnxRuntime(settings), settings)


class OnnxRuntime:
    input_format: str | None = None  # the graph's own nodes say what they round
    cache_format: str | None = None

    def __init__(self, settings: Settings) -> None:
        self.path = graph_file(Path(settings["model"]), (".onnx",))
        self._file = OnnxFile(self.path)
        self.graph, self.size = self._file.graph, self._file.size
        if settings.get("dtype", self.graph.format) != self.graph.format:
            raise Refusal(
                f"The graph computes in {self.graph.format}, and ONNX Runtime cannot change that. "
                "Set dtype for the other side alone, or convert the graph."
            )
        self._provider = _provider(settings.get("provider", "cpu"))
        self._provider_options = _as_text(family(settings, "provider_options."))
        self._entries = _as_text(family(settings, "session."))
        self._optimization, self._threads = settings.get("optimization", "all"), settings.get("threads", 0)

    def describe(self) -> Description:
        name = self._provider.removesuffix(_PROVIDER).lower()
        rounds = name in ("cuda", "tensorrt") and self._provider_options.get("use_tf32") != "0"
        return Description(
            engine="onnx",
            dtype=self.graph.format,
            matmul="tf32" if rounds else "float32",
            device=name,
            versions={"onnxruntime": onnxruntime.__version__, "onnx": onnx.__version__},
            settings={"provider": name, "optimization": self._optimization},
        )

    def open(self, tensors: Sequence[str]) -> OnnxSession:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = _LEVELS[self._optimization]
        options.intra_op_num_threads = self._threads
        # Spinning threads would take the cores from the other side.
        entries = {"session.intra_op.allow_spinning": "0"}
        if tensors:
            entries[_DATA_FOLDER] = str(self._file.data_folder)
        for key, value in (entries | self._entries).items():
            options.add_session_config_entry(key, value)
        with _refusing("load the graph"):
            source = self._file.showing(tensors) if tensors else str(self.path)
            providers = [(self._provider, self._provider_options)]
            session = onnxruntime.InferenceSession(source, options, providers, enable_fallback=False)
        if self._provider not in session.get_providers():
            raise Refusal(f"ONNX Runtime could not start its {self._provider}. Its log says what is missing.")
        return OnnxSession(session)


class OnnxSession:
    def __init__(self, session: Any) -> None:
        self._session = session

    def call(self, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]) -> Arrays:
        with _refusing("run the graph"):
            return dict(zip(outputs, self._session.run(outputs, inputs)))

    def reset(self) -> None:
        """An ONNX graph has no state."""


def _provider(asked: str) -> str:
    available = {name.removesuffix(_PROVIDER).lower(): name for name in onnxruntime.get_available_providers()}
    if found := available.get(asked.lower().removesuffix(_PROVIDER.lower())):
        return found
    raise Refusal(
        f"This build of ONNX Runtime has no provider {asked}, only {', '.join(available)}. "
        "Install the build that has it, such as onnxruntime-gpu."
    )


def _as_text(options: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(int(value) if isinstance(value, bool) else value) for key, value in options.items()}


@contextmanager
def _refusing(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no other class
        raise Refusal(
            f"ONNX Runtime cannot {doing}: {first_line(error)}. Try optimization=none, or export the model again."
        ) from error
