"""MediaPipe's converter takes only true Gemma 2B shapes (1.3 GB), so these files are written here, in its layouts."""

import shutil

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from sentencepiece import SentencePieceTrainer

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import round_to, widen
from bisect_hooks.core.tensorfile import TensorFile, write_tensors
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.engines.litert import engine as litert
from bisect_hooks.engines.mediapipe.engine import load
from tests.conformance import check_engine
from tests.tflites import GEMMA, LOUD, TINY

NAMES = {"embed": "softmax.logits_ffn.w", "final_norm": "final_ln.scale", "attn_norm": "pre_layer_norm.scale"}
NAMES |= {"q": "self_attention.q.w", "k": "self_attention.k.w", "v": "self_attention.v.w"}
NAMES |= {"attn_out": "self_attention.post.w", "mlp_norm": "ff_layer.pre_layer_norm.scale"}
NAMES |= {
    "gate": "ff_layer.ffn_layer1_gate.w",
    "up": "ff_layer.ffn_layer1.w",
    "mlp_out": "ff_layer.ffn_layer2.w",
}
# LlmParameters: hidden 32, MLP 64, head 16, 2 heads, 2 layers, 1 KV head; 260 tokens; start token 1.
PARAMETERS = bytes.fromhex("0a0c 1820 2040 2810 3002 3802 4801 108402 2001")


def _made(kind, **values):
    made = kind()
    vars(made).update(values)
    return made


def _tensors(own, values, backend):
    """The MLP in int4, the rest in int8."""
    if values.ndim == 1:
        return [(own, schema.TensorType.FLOAT32, values)]
    top = 7 if "ffn_layer" in own else 127
    scales = np.abs(values).max(1) / top
    codes = np.rint(values / np.where(scales, scales, 1)[:, None]).astype(np.int16)
    if backend == "gpu":
        codes = codes.reshape(len(codes) // 4, 4, -1, 4).transpose(2, 0, 3, 1)
    codes = (codes + (top + 1) * (top == 7 or backend == "gpu")).astype(np.uint8).reshape(-1)
    stored = (
        (schema.TensorType.INT4, codes[::2] | codes[1::2] << 4)
        if top == 7
        else (schema.TensorType.INT8, codes)
    )
    return [(own, *stored), (f"{own}_quantized_scale", schema.TensorType.FLOAT32, scales)]


def make_bin(folder, backend, model="GEMMA_2B"):
    checkpoint, buffers = Checkpoint(TINY / "gemma"), [schema.BufferT()]

    def buffer(data):
        buffers.append(_made(schema.BufferT, data=np.frombuffer(data, np.uint8)))
        return len(buffers) - 1

    tensors = [
        _made(schema.TensorT, name=own, type=kind, buffer=buffer(values.tobytes()))
        for layer, at in ((None, ""), (0, "transformer.x_layers_0."), (1, "transformer.x_layers_1."))
        for name, weight in checkpoint.weights(layer).items()
        if name != "logits"
        for own, kind, values in _tensors(f"params.lm.{at}{NAMES[name]}", widen(weight.values), backend)
    ]
    SentencePieceTrainer.train(
        sentence_iterator=iter(["hi"]),
        model_prefix=str(folder / "pieces"),
        model_type="char",
        num_threads=1,
        minloglevel=2,
    )
    entries = {"backend": buffer(backend.encode()), "odml.infra.proto.LlmParameters": buffer(PARAMETERS)}
    entries |= {
        "spm_vocab_model": buffer((folder / "pieces.model").read_bytes()),
        "odml.infra.LlmModelType": 6,
    }
    metadata = [_made(schema.MetadataT, name=name, buffer=index) for name, index in entries.items()]
    subgraphs = [_made(schema.SubGraphT, name=model, tensors=tensors)]
    path = folder / f"{backend}.bin"
    flatbuffer_utils.write_model(
        _made(schema.ModelT, subgraphs=subgraphs, buffers=buffers, metadata=metadata), path
    )
    return path


def side(path, **settings):
    return {"engine": "mediapipe", "model": str(path), **settings}


def test_a_cpu_file_conforms(tmp_path):
    # The conformance test wants the very weights, so round the checkpoint's as the file does.
    stored, rounded = TensorFile(TINY / "gemma" / "model.safetensors"), {}
    for key in stored.shapes:
        values = widen(stored[key])
        rounded[key] = (
            values if values.ndim == 1 else round_to(values, f"int{4 if '.mlp.' in key else 8}/row")
        )
    write_tensors(tmp_path / "model.safetensors", rounded, {"format": "pt"})
    shutil.copy(TINY / "gemma" / "config.json", tmp_path)
    check_engine(side(make_bin(tmp_path, "cpu")), tmp_path, watched_atol=1e-5)


def test_a_gpu_file_has_the_same_weights_and_runs_in_float16(tmp_path):
    cpu, gpu = (load(side(make_bin(tmp_path, backend))) for backend in ("cpu", "gpu"))
    for name, weight in cpu.weights(1).items():
        np.testing.assert_array_equal(gpu.weights(1)[name].values, weight.values)
    assert (cpu.describe().dtype, gpu.describe().dtype) == ("float32", "float16")
    assert gpu.tokenizer().decode(gpu.encode("hi")) == "<s> hi"


def test_two_files_show_where_a_norm_in_float16_would_overflow(tmp_path):
    a, b = side(make_bin(tmp_path, "cpu")), side(make_bin(tmp_path, "gpu"), norm_dtype="float16")
    with Pool(cache=False) as pool:
        report = compare_in(
            pool, Case(Side("a", a), Side("b", b), (Prompt(token_ids=(5, LOUD)),), Options(steps=2))
        )
    assert (report.first.layer, report.first.tensor, report.first.position) == (1, "attn_norm", 1)
    assert any("were not tested" in note.message for note in report.not_checked)


def test_each_engine_names_the_other_for_its_file(tmp_path):
    with pytest.raises(Refusal, match="engine=mediapipe"):
        litert.load({"model": str(make_bin(tmp_path, "cpu"))})
    with pytest.raises(Refusal, match="engine=litert"):
        load(side(GEMMA))


def test_other_models_other_formats_and_cut_files_are_refused(tmp_path):
    with pytest.raises(Refusal, match="only Gemma 2B"):
        load(side(make_bin(tmp_path, "cpu", "PHI_2")))
    path = make_bin(tmp_path, "cpu")
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(Refusal, match="cut short"):
        load(side(path))
    path.write_bytes(b"PK\3\4" + bytes(64))
    with pytest.raises(Refusal, match="not a MediaPipe model"):
        load(side(path))
