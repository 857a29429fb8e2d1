"""ONNX Runtime and OpenVINO: healthy conversions at each level of optimisation, and a mistake in one node."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.accuracy import exports, graph_faults
from benchmarks.accuracy.context import TEXTS, Context, case, trusted
from benchmarks.accuracy.tower_models import tower_model
from benchmarks.accuracy.trial import Place, Trial, Truth, fault_at
from bisect_cli.case.types import Prompt
from bisect_cli.workers.models import resolve
from bisect_hooks.engines.onnx.settings import OPTIMIZATIONS

FAMILIES = ("llama", "gpt2", "qwen3", "gemma3")  # of the built-in decoder
DECODERS = ("gpt_neox", "olmo2", "stablelm", "starcoder2")
ENCODERS = ("bert", "roberta", "electra", "mpnet", "modernbert", "xlm-roberta", "nomic_bert")
MINI_LM, ITS_EXPORTS = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2/onnx"
OPENVINO = {"engine": "openvino", "dtype": "float32"}
STEPS, FAULTS_OF_A_MODEL = 3, 8
_CAUSES = {
    **dict.fromkeys(
        ("a matrix transposed", "a matrix 2% off", "a bias zeroed"), ("weights", "layout", "scale")
    ),
    **dict.fromkeys(("a norm's epsilon", "a norm's root left out"), ("norm", "config")),
    **dict.fromkeys(("softmax over the heads", "the mask left out"), ("mask",)),
    "another activation": ("activation",),
    "attention's scale": ("scale",),
    "RoPE's sign": ("rope",),
    "the cache's order": ("cache",),
}
ROUNDED = Truth(may_round_apart=True)


def trials(context: Context) -> Iterator[Trial]:
    prompts = [replace(context.tokens(length), batch="one") for length in (12, 5)]
    random = context.random("exports")
    groups = (
        random.sample(kinds, min(context.count(len(kinds)), len(kinds)))
        for kinds in (ENCODERS, DECODERS, FAMILIES)
    )
    for name in itertools.chain(*groups):
        path = context.folder / "graphs" / name / "model.onnx"
        if name in ENCODERS:
            graph = exports.export_encoder(model := tower_model(context, name), path)
        else:
            model = context.tiny(name) if name in FAMILIES else context.architecture(name)
            graph = exports.export_decoder(model, path)
        yield from _healthy(name, model, graph, prompts)
        yield from _faulty(context, name, model, graph, prompts)
    if context.hub:
        texts, model = [Prompt(text=text, batch="one") for text in TEXTS.values()], str(resolve(MINI_LM))
        for file, settings in itertools.product(("model", "model_quantized"), ({}, OPENVINO)):
            b = _side(resolve(f"{ITS_EXPORTS}/{file}.onnx"), settings)
            kind = f"healthy, {b['engine']}"
            yield Trial(
                f"MiniLM, {file}, {settings}", kind, case(trusted(model), b, texts, 1), baselines=False
            )


def _runtimes() -> list[dict[str, Any]]:
    return [*({"optimization": level} for level in OPTIMIZATIONS), OPENVINO]


def _side(graph: Path, settings: dict[str, Any]) -> dict[str, Any]:
    return {"engine": "onnx", "model": str(graph), "threads": 1, **settings}


def _healthy(name: str, model: str, graph: Path, prompts: list[Prompt]) -> Iterator[Trial]:
    sides = [("float32", _side(graph, settings)) for settings in _runtimes()]
    sides += [
        ("float32", _side(exports.fused(graph, "bert" if name in ENCODERS else "gpt2", 0, 0), {})),
        ("float16", _side(exports.in_float16(graph), {})),
        ("int8", _side(exports.in_int8(graph), {})),
        ("float16", _side(exports.as_openvino(graph, float16=True), OPENVINO)),
    ]
    for format, b in sides:
        title = f"{name}, {Path(b['model']).name}, {b.get('optimization', b['engine'])}"
        both, truth = case(trusted(model), b, prompts, STEPS), ROUNDED if format == "int8" else Truth()
        yield Trial(title, f"healthy, {b['engine']}", both, truth, format, baselines=False)


def _faulty(context: Context, name: str, model: str, graph: Path, prompts: list[Prompt]) -> Iterator[Trial]:
    """In turn on ONNX Runtime, on it with every name removed, and on OpenVINO."""
    random = context.random("graph faults", name)
    possible = {
        fault: found for fault in graph_faults.FAULTS if (found := list(graph_faults.places(graph, fault)))
    }
    chosen = random.sample(list(possible), min(FAULTS_OF_A_MODEL, len(possible)))
    for number, fault in enumerate(chosen):
        node, layer = random.choice(possible[fault])
        path = graph_faults.planted(graph, fault, node, graph.with_name(f"fault{number}.onnx"))
        b = _side(exports.anonymous(path) if number % 3 == 1 else path, OPENVINO if number % 3 == 2 else {})
        module = graph_faults.module_of(node)
        # An activation has no weight, and the built-in decoder knows it only as a part of the MLP.
        modules = (module, module.rpartition(".")[0]) if fault == "another activation" else (module,)
        truth = fault_at(
            Place(("weights", "prefill", "decode"), layer, None, causes=_CAUSES[fault], modules=modules)
        )
        title, both = f"{name}, {fault}, {node}, {number % 3}", case(trusted(model), b, prompts, STEPS)
        yield Trial(title, f"a wrong node, {b['engine']}", both, truth, baselines=False)
