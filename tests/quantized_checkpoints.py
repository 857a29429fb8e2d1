"""Quantised checkpoints, each written by its makers' own library where that can be done on a CPU.

Some need the environment `quantizers`, in which this file runs as a script:

    python tests/quantized_checkpoints.py SOURCE FORMAT=FOLDER ...
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

# Wide enough for groups of 64 and blocks of 32.
WIDE = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
GROUP = 64
BLOCK = 32
_WRITTEN_ELSEWHERE = ("torchao", "llm-compressor", "GPTQ")
_LOADED_ELSEWHERE = ("torchao", "GPTQ", "AWQ")
_VARIABLES = {"GPTQMODEL_CPU_WORKERS": "2"}  # by itself it takes half the cores, and does not start with one
_LINEARS = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantize(source, folder, format):
    source, folder = Path(source), Path(folder)
    if not folder.exists():
        FORMATS[format](source, folder)
        for path in source.glob("*"):
            if path.name.startswith(("tokenizer", "special_tokens", "chat_template", "generation_config")):
                shutil.copyfile(path, folder / path.name)
    return folder


def needs_environment(format):
    return format.startswith((*_WRITTEN_ELSEWHERE, *_LOADED_ELSEWHERE))


def quantize_anywhere(source, folder, format):
    """In the environment `quantizers`, if the format needs that."""
    if not format.startswith(_WRITTEN_ELSEWHERE):
        return quantize(source, folder, format)
    with tempfile.TemporaryDirectory() as scratch:  # for their logs
        command = [_interpreter(), "-P", __file__, Path(source).absolute(), f"{format}={folder}"]
        subprocess.run(command, check=True, capture_output=True, cwd=scratch, env=os.environ | _VARIABLES)
    return Path(folder)


def side(folder, format):
    settings = {"engine": "torch", "model": str(folder)}
    if format.startswith(_LOADED_ELSEWHERE):
        settings |= {"python": _interpreter(), **{f"env.{key}": value for key, value in _VARIABLES.items()}}
    return settings


@cache
def _interpreter():
    from tests.environments import environment, interpreter

    return str(interpreter(environment("quantizers")))


def _load(source, **arguments):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, **arguments)


def _bitsandbytes(source, folder, **options):
    config = transformers.BitsAndBytesConfig(**options)
    _load(source, quantization_config=config, device_map="cpu").save_pretrained(folder)


def _torchao(source, folder, make):
    from torchao import quantization

    config = transformers.TorchAoConfig(make(quantization))
    _load(source, quantization_config=config, device_map="cpu").save_pretrained(folder)


def _scheme(preset):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    for arguments in filter(None, (scheme.weights, scheme.input_activations)):
        if arguments.group_size == 128:
            arguments.group_size = BLOCK if preset == "FP8_BLOCK" else GROUP
        if arguments.block_structure:
            arguments.block_structure = [BLOCK, BLOCK]
    return scheme


def _calibration(model):
    return torch.randint(3, model.config.vocab_size, (8, 64), generator=torch.Generator().manual_seed(0))


def _compressed_tensors(source, folder, preset):
    """Round to nearest. The scales of static activations go by the peaks on a few random prompts."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    tensors, scheme = load_file(source / "model.safetensors"), _scheme(preset)
    # Each expert is a Linear in the file, and no longer in transformers' model.
    paths = [key.removesuffix(".weight") for key in tensors if key.endswith(_LINEARS)]
    linears = torch.nn.ModuleList(torch.nn.Linear(1, 1, bias=False) for _ in paths)
    for path, module in zip(paths, linears):
        module.weight = torch.nn.Parameter(tensors.pop(f"{path}.weight"), requires_grad=False)
        module.out_features, module.in_features = module.weight.shape
    fixed = scheme.input_activations and scheme.input_activations.dynamic is not True
    peaks = dict(zip(linears, _input_peaks(source, paths))) if fixed else {}
    apply_quantization_config(linears, QuantizationConfig(config_groups={"all": scheme}))
    for module in linears:
        weight, scale = module.weight, module.weight_scale
        rows, columns = scale.shape if scale.ndim == 2 else (1, 1)
        groups = weight.reshape(rows, -1, columns, weight.shape[1] // columns)
        overall = None
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), scheme.weights, overall)
        scale.data.copy_(scales.reshape(scale.shape))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zeros.reshape(scale.shape))
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data = generate_gparam(-peaks[module], peaks[module])
        elif module in peaks:
            module.input_scale.data = calculate_qparams(
                -peaks[module], peaks[module], scheme.input_activations
            )[0]
    compressor = ModelCompressor.from_pretrained_model(linears)
    compressor.compress_model(linears)
    for path, module in zip(paths, linears):
        tensors |= {f"{path}.{name}": values for name, values in module.state_dict().items()}
    _by_hand(source, folder, tensors, {})
    compressor.quantization_config.ignore = ["lm_head", "re:.*gate$"]
    compressor.update_config(folder)


def _input_peaks(source, paths):
    model, peaks = _load(source).requires_grad_(False), {}
    modules = [model.get_submodule(path) for path in paths]
    for module in modules:
        module.register_forward_pre_hook(lambda module, args: peaks.update({module: args[0].abs().max()}))
    model(_calibration(model))
    return [peaks[module].reshape(1) for module in modules]


def _by_hand(source, folder, tensors, quantization):
    folder.mkdir(parents=True)
    save_file(
        {key: value.contiguous() for key, value in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization}), encoding="utf-8"
    )


def _block_fp8(source, folder):
    """As DeepSeek ships it. transformers writes this format only on a GPU."""
    tensors = load_file(source / "model.safetensors")
    for key, weight in list(tensors.items()):
        if key.endswith(_LINEARS):
            blocks = weight.float().reshape(-1, BLOCK, weight.shape[1] // BLOCK, BLOCK)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[key] = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0]
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    _by_hand(source, folder, tensors, config)


def _mxfp4(source, folder):
    """The experts of gpt-oss, as OpenAI ships them. transformers writes this format only with Triton."""
    tensors = load_file(source / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        groups = tensors.pop(key).float().mT.unflatten(-1, (-1, 32))
        exponents = groups.abs().amax(-1, keepdim=True).log2().floor() - 2
        steps = groups / exponents.exp2()
        codes = ((steps.abs()[..., None] - _E2M1).abs().argmin(-1) + 8 * (steps < 0)).to(torch.uint8)
        tensors[f"{key}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{key}_scales"] = (exponents[..., 0] + 127).to(torch.uint8)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _by_hand(source, folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def _awq(source, folder):
    """In AutoAWQ's layout, with scales folded in and peaks clipped. Its libraries write it only on a GPU."""
    tensors = folded(
        load_file(source / "model.safetensors"), json.loads((source / "config.json").read_bytes())
    )
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        groups = tensors.pop(key).float().unflatten(1, (-1, GROUP))
        limit = 0.85 * groups.abs().amax(-1, keepdim=True)
        groups = groups.clamp(-limit, limit)
        scales = ((groups.amax(-1) - groups.amin(-1)) / 15).clamp(min=1e-5)
        zeros = (-groups.amin(-1) / scales).round().clamp(0, 15)
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).flatten(1)
        module = key.removesuffix(".weight")
        tensors[f"{module}.scales"] = scales.T.half()
        for name, values in (("qweight", codes), ("qzeros", zeros)):
            words = values.T.int().unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
            tensors[f"{module}.{name}"] = (words << 4 * torch.arange(8)).sum(-1).int()
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    _by_hand(source, folder, tensors, config)


def folded(tensors, config, but=None):
    """The same model, with a scale for each channel moved from weights into those that read them, as AWQ does.

    The reader `but` is passed over, which is a mistake.
    """
    tensors, random = dict(tensors), torch.Generator().manual_seed(0)
    attention, offset = "self_attn.{}_proj", float(config["model_type"].startswith("gemma"))
    mlp_norm = "pre_feedforward" if any("pre_feedforward" in key for key in tensors) else "post_attention"
    readers = {
        "input_layernorm": tuple(map(attention.format, "qkv")),
        f"{mlp_norm}_layernorm": ("gate_proj", "up_proj", "mlp.gate", "moe.gate", "w1", "w3", "expert_gate"),
        "self_attn.v_proj": ("self_attn.o_proj",),
        "mlp.up_proj": ("mlp.down_proj",),
    }
    for layer, (maker, names) in product(range(config["num_hidden_layers"]), readers.items()):
        at = f"model.layers.{layer}."
        if (weight := tensors.get(f"{at}{maker}.weight")) is None:
            continue
        scales = (0.5 * torch.randn(len(weight), generator=random)).exp()
        divided = weight / scales[:, None] if weight.ndim > 1 else (weight.float() + offset) / scales - offset
        tensors[f"{at}{maker}.weight"] = divided.to(weight.dtype)
        if (bias := tensors.get(f"{at}{maker}.bias")) is not None:
            tensors[f"{at}{maker}.bias"] = (bias / scales).to(bias.dtype)
        if maker.endswith("v_proj"):
            heads = scales.reshape(config["num_key_value_heads"], -1)
            scales = heads.repeat_interleave(config["num_attention_heads"] // len(heads), 0).flatten()
        for key in tensors:
            if key.startswith(at) and key.removesuffix(".weight").endswith(names) and key != but:
                tensors[key] = (tensors[key] * scales).to(weight.dtype)
    return tensors


def fold(source, folder, but=None):
    source, config = Path(source), json.loads((Path(source) / "config.json").read_bytes())
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = folded(load_file(source / "model.safetensors"), config, but)
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})
    return folder


def _folded_w4a16(source, folder):
    with tempfile.TemporaryDirectory() as scratch:
        _compressed_tensors(fold(source, Path(scratch) / "folded"), folder, "W4A16_ASYM")


def _samples(source):
    """Real text where the model has a tokenizer: calibration then moves the weights as it does for people."""
    if not (source / "tokenizer.json").exists():
        return _calibration(_load(source)).tolist()
    text = (Path(__file__).parent.parent / "docs" / "method.md").read_text(encoding="utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(source)(text).input_ids
    return [ids[start : start + 128] for start in range(0, min(len(ids), 1024) - 127, 128)]


def _llm_compressor(source, folder, method):
    import datasets
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    preset = {"GPTQ": "W4A16", "SmoothQuant": "W8A8"}[method]
    what = {"config_groups": {"all": _scheme(preset)}, "ignore": ["lm_head"]}
    recipe = {
        "GPTQ": lambda: [GPTQModifier(**what)],
        "SmoothQuant": lambda: [SmoothQuantModifier(smoothing_strength=0.8), QuantizationModifier(**what)],
    }[method]()
    model, samples = _load(source).float(), _samples(source)
    data = datasets.Dataset.from_dict(
        {"input_ids": samples, "attention_mask": [[1] * len(s) for s in samples]}
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    oneshot(
        model=model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=len(samples)
    )
    model.to(torch.bfloat16).save_pretrained(folder, save_compressed=True)


def _gptqmodel(source, folder, **options):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=GROUP, offload_to_disk=False, **options)
    model = GPTQModel.load(str(source), config)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in _samples(source)])
    model.save(str(folder))


_FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16}
_PRESETS = ("W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "NVFP4", "MXFP4A16")
FORMATS = {
    "NF4": partial(_bitsandbytes, **_FOUR_BITS, bnb_4bit_quant_type="nf4"),
    "NF4 twice": partial(
        _bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "FP4": partial(_bitsandbytes, **_FOUR_BITS, bnb_4bit_quant_type="fp4"),
    "LLM.int8": partial(_bitsandbytes, load_in_8bit=True),
    "torchao int8": partial(_torchao, make=lambda q: q.Int8WeightOnlyConfig()),
    "torchao W8A8": partial(_torchao, make=lambda q: q.Int8DynamicActivationInt8WeightConfig()),
    "torchao int4": partial(_torchao, make=lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32))),
    "torchao FP8": partial(_torchao, make=lambda q: q.Float8WeightOnlyConfig()),
    **{preset: partial(_compressed_tensors, preset=preset) for preset in _PRESETS},
    "block FP8": _block_fp8,
    "MXFP4": _mxfp4,
    **{
        f"llm-compressor {method}": partial(_llm_compressor, method=method)
        for method in ("GPTQ", "SmoothQuant")
    },
    "GPTQ": partial(_gptqmodel, desc_act=False),
    "GPTQ act-order": partial(_gptqmodel, desc_act=True, act_group_aware=False),
    "AWQ": _awq,
    "W4A16 folded": _folded_w4a16,
}

if __name__ == "__main__":
    for wanted in sys.argv[2:]:
        format, _, folder = wanted.partition("=")
        quantize(sys.argv[1], folder, format)
