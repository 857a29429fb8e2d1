"""Converts a transformers checkpoint with LiteRT's own exporter, to NAME.tflite and NAME.litertlm.

    python scripts/environments.py litert-converter
    .envs/litert-converter/bin/python examples/litert/convert.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2

SmolLM2 takes three minutes and 3.4 GB of memory.
"""

import argparse
import os
import shutil
import sys
import tempfile
import types
from pathlib import Path


def _exporter():
    os.environ["USE_HUB_KERNELS"] = "NO"  # else transformers demands a package that clashes with the exporter
    from ai_edge_litert import schema_py_generated

    # litert-torch 0.10 imports TensorFlow's copy of this module, without depending on TensorFlow.
    packages = ("tensorflow", "tensorflow.lite", "tensorflow.lite.python")
    # These two look for TensorFlow, and must not find the stand-in.
    import torch._dynamo  # noqa: F401
    import transformers.utils  # noqa: F401

    sys.modules.update({name: types.ModuleType(name) for name in packages})
    sys.modules[packages[-1]].schema_py_generated = schema_py_generated
    try:
        from litert_torch.generative.export_hf.export import export
    finally:
        for name in packages:
            del sys.modules[name]
    return export


def convert(model, name, prefill_lengths=(40,), cache_length=64, recipe="", bundle=True, embedder=False):
    """With `embedder`, the embedding is a model of its own, and only the bundle is whole."""
    with tempfile.TemporaryDirectory(dir=Path(name).parent) as folder:
        _exporter()(
            str(model),
            folder,
            prefill_lengths=list(prefill_lengths),
            cache_length=cache_length,
            quantization_recipe=recipe,
            externalize_embedder=embedder,
            keep_temporary_files=True,
        )
        if not embedder:
            shutil.move(max(Path(folder).rglob("model*.tflite"), key=os.path.getmtime), f"{name}.tflite")
        if bundle:
            shutil.move(next(Path(folder).rglob("*.litertlm")), f"{name}.litertlm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a hub id or a checkpoint folder")
    parser.add_argument("name", help="of the files to write, without a suffix")
    parser.add_argument("--prefill", type=int, nargs="+", default=[40], help="a signature for each length")
    parser.add_argument("--cache", type=int, default=64, help="positions in the KV cache")
    parser.add_argument("--quantize", default="", help="a recipe of ai-edge-quantizer: dynamic_wi8_afp32")
    parser.add_argument("--embedder", action="store_true", help="a separate one; writes only the bundle")
    arguments = parser.parse_args()
    convert(
        arguments.model,
        arguments.name,
        arguments.prefill,
        arguments.cache,
        arguments.quantize,
        embedder=arguments.embedder,
    )
