"""The tiny LiteRT models in examples/litert/tiny, and copies of them with a converter's mistakes."""

import os
from pathlib import Path

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils
from litert_lm_builder.litertlm_builder import LitertLmFileBuilder, TfLiteModelType
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from bisect_hooks.engines.litert.bundles import open_bundle
from bisect_hooks.engines.litert.model import Model
from tests.environments import environment

TINY = Path(__file__).parent.parent / "examples" / "litert" / "tiny"
GEMMA, LLAMA = TINY / "gemma.tflite", TINY / "llama.litertlm"
GEMMA3 = TINY / "gemma3.litertlm"  # with a separate embedder
INT8, INT4 = TINY / "llama-int8.tflite", TINY / "llama-int4.tflite"
LOUD = 0  # the token that gives the Gemma a value whose square overflows float16


def side(file, **settings):
    return {"engine": "litert", "model": str(file), **settings}


def source(file):
    """The checkpoint that the file was converted from."""
    return {"engine": "jax", "model": str(TINY / file.stem.split("-")[0])}


def on_gpu():
    """Settings for the GPU accelerator, on software Vulkan."""
    prefix = environment("litert-vulkan") / "usr"
    libraries = [str(prefix / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {
        "accelerator": "gpu",
        "env.VK_ICD_FILENAMES": str(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"))),
        "env.LD_LIBRARY_PATH": os.pathsep.join(libraries),
    }


class Copy:
    """A model whose constants can be changed in place. Its signatures share them."""

    def __init__(self, file):
        bundle = open_bundle(file)
        self.model = Model(memoryview(bytearray(bundle.model)), file.name, bundle.embedder)
        self._anatomy, self._graph = self.model.decode, self.model.decode.graph

    def matrix(self, layer, name):
        """As stored: int4 as bytes."""
        tensor = self._anatomy.linears[layer, name].inputs[1]
        if self._graph.type(tensor) == "INT4":
            return self._graph.bytes(tensor)
        return self._graph.constant(tensor).reshape(self._graph.shape(tensor))

    def norm(self, layer, name):
        return self._graph.constant(self._anatomy.norms[layer, name].weight)

    def scales(self, layer, name):
        """Of a weight with a scale for each row, in each signature."""
        return [
            s.graph.tensors[s.linears[layer, name].inputs[1]].quantization.scale
            for s in (self._anatomy, *self.model.prefills)
        ]

    def constants(self, start):
        """The float constants that begin with these values."""
        sized = (b.data for b in self.model.parsed.buffers if b.data is not None and len(b.data) % 4 == 0)
        floats = (data.view(np.float32) for data in sized if 4 * len(start) <= len(data) <= 64)
        return [values for values in floats if np.allclose(values[: len(start)], start, rtol=1e-4, atol=0)]

    def save(self, path):
        flatbuffer_utils.write_model(self.model.parsed, path)
        return path


def _transposed(copy):
    copy.matrix(1, "attn_out")[:] = copy.matrix(1, "attn_out").T.copy()


def _swapped(copy):
    gate, up = copy.matrix(0, "gate"), copy.matrix(0, "up")
    gate[:], up[:] = up.copy(), gate.copy()


def _permuted(copy):
    q = copy.matrix(1, "q")
    q[:] = q.reshape(4, 2, 8, -1).swapaxes(1, 2).reshape(q.shape)


def _nibbles(copy):
    codes = copy.matrix(0, "up")
    codes[:] = codes >> 4 | codes << 4


def _scale(copy):
    for scales in copy.scales(0, "mlp_out"):
        scales *= 2


def _one_more(copy):
    copy.norm(0, "mlp_norm")[:] += 1


def _one_less(copy):
    copy.norm(0, "mlp_norm")[:] -= 1


def _epsilon(copy):
    for epsilon in copy.constants([1e-6]):
        epsilon[:] = 1e-3


def _rope_base(copy):
    for frequencies in copy.constants([1, 5e4**-0.125]):
        frequencies[:] = 1e4 ** -(np.arange(8) / 8)


# The file, the change, and the stage, layer and tensor that it spoils first.
MISTAKES = {
    "transposed": (GEMMA, _transposed, ("weights", 1, "attn_out")),
    "gate and up swapped": (LLAMA, _swapped, ("weights", 0, "gate")),
    "Q permuted": (LLAMA, _permuted, ("weights", 1, "q")),
    "nibbles swapped": (INT4, _nibbles, ("weights", 0, "up")),
    "scales doubled": (INT8, _scale, ("weights", 0, "mlp_out")),
    "1 added twice": (GEMMA, _one_more, ("weights", 0, "mlp_norm")),
    "1 not added": (GEMMA, _one_less, ("weights", 0, "mlp_norm")),
    "epsilon": (GEMMA, _epsilon, ("prefill", 0, "attn_norm")),
    "RoPE base": (LLAMA, _rope_base, ("prefill", 0, "q_rope")),
}


def mistaken(name, folder):
    file, change, _ = MISTAKES[name]
    copy = Copy(file)
    change(copy)
    return copy.save(Path(folder) / f"{name}.tflite")


def bundled(folder, model, like=LLAMA, start="<bos>", stops=("<eos>",), vocabulary=None, template=None):
    """A .litertlm of a .tflite, with the embedder, tokenizer and template of `like`, or a sentencepiece file."""
    checkpoint, folder = Path(source(like)["model"]), Path(folder)
    metadata = LlmMetadata(
        max_num_tokens=Copy(like).model.slots,
        jinja_prompt_template=template or (checkpoint / "chat_template.jinja").read_text(),
        start_token={"token_str": start} if start else None,
        stop_tokens=[{"token_str": stop} for stop in stops],
        llm_model_type={"generic_model": {}},
    )
    (folder / "metadata.pb").write_bytes(metadata.SerializeToString())
    builder = LitertLmFileBuilder().add_llm_metadata(str(folder / "metadata.pb"))
    if vocabulary:
        builder.add_sentencepiece_tokenizer(str(vocabulary))
    else:
        builder.add_hf_tokenizer(str(checkpoint / "tokenizer.json"))
    builder.add_tflite_model(str(model), TfLiteModelType.PREFILL_DECODE)
    if embedder := open_bundle(like).embedder:
        (folder / "embedder.tflite").write_bytes(embedder)
        builder.add_tflite_model(str(folder / "embedder.tflite"), TfLiteModelType.EMBEDDER)
    with (folder / "model.litertlm").open("wb") as file:
        builder.build(file)
    return folder / "model.litertlm"
