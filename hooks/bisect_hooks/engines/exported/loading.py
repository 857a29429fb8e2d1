"""Tells an exported decoder from an encoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.settings import Settings
from bisect_hooks.engines.exported import inputs
from bisect_hooks.engines.exported.decoding import Decoder
from bisect_hooks.engines.exported.encoding import Encoder
from bisect_hooks.engines.exported.folders import Folders
from bisect_hooks.engines.exported.graph import Flow, Graph
from bisect_hooks.engines.exported.images import ImageEncoder
from bisect_hooks.engines.exported.reading import has_fixed_grids
from bisect_hooks.engines.exported.runtime import Runtime
from bisect_hooks.engines.exported.units import TABLE, Unit, find_units


def load_exported(runtime: Runtime, settings: Settings) -> Engine:
    graph, folders = runtime.graph, Folders(runtime.path, settings)
    flow = Flow(graph, inputs.source_of(graph, runtime.path.name))
    units = find_units(flow)
    if has_fixed_grids(flow):  # a quantiser that calibrates shifts the biases on purpose
        units = [replace(unit, bias=None) for unit in units]
    output = "logits" if "logits" in graph.outputs else graph.outputs[0]
    if output not in flow.maker:
        raise Refusal(
            f"The graph's output {output} does not depend on {flow.source}. Export the model again."
        )
    if flow.source == inputs.PIXELS:
        return ImageEncoder(runtime, folders, flow, units, output)
    kind = Decoder if _generates(graph, folders, units) else Encoder
    return kind(runtime, folders, flow, units, output)


def _generates(graph: Graph, folders: Folders, units: Sequence[Unit]) -> bool:
    if "logits" not in graph.outputs:
        return False
    if inputs.caches((*graph.inputs, *graph.states)):
        return True
    if classes := folders.config.get("architectures"):
        return str(classes[0]).endswith(("ForCausalLM", "LMHeadModel"))
    # With nothing else to go by: it has a logit for each token that it can look up.
    return any(unit.kind == TABLE and unit.weight.shape == units[-1].weight.shape for unit in units)
