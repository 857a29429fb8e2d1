"""A transformers checkpoint folder, mapped into memory, as a Spec and weights in our names and layout."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import read_json, shard_names
from bisect_hooks.core.formats import STORED
from bisect_hooks.core.model_files import token_ids
from bisect_hooks.core.stacked import Stacked
from bisect_hooks.core.tensorfile import TensorFile
from bisect_hooks.core.types import Weight
from bisect_hooks.decoder.config import override, read_spec
from bisect_hooks.decoder.families import FAMILIES

_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # saved by old releases; not weights


def required_weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.is_file():
        names = shard_names(index)
        if any(Path(name).name != name or "\0" in name for name in names):
            raise Refusal(f"{index} must list files of its own folder. Download it again.")
        return [folder / name for name in names]
    if paths := sorted(folder.glob("*.safetensors")):
        return paths
    raise Refusal(f"{folder} has no .safetensors weights. Pickled ones are never read: convert them.")


class Checkpoint:
    """Weights are read on request, and only of a model that the decoder can express."""

    def __init__(
        self, folder: Path, overrides: Mapping[str, Any] | None = None, on_disk: bool = False
    ) -> None:
        """With `on_disk`, no layer is to be copied into memory, not even to stack its experts."""
        self.folder, self.on_disk = folder, on_disk
        self.config = override(read_json(folder / "config.json"), overrides or {})
        self.spec = read_spec(self.config)
        if self.spec.unsupported:
            raise Refusal(
                f"The built-in decoder does not implement {', '.join(self.spec.unsupported)}. "
                "Run this model with -s engine=torch."
            )
        self._opened = [TensorFile(path) for path in required_weight_files(folder)]
        self._files = {key: file for file in self._opened for key in file.shapes}
        self._gpt2 = self.spec.family == "gpt2"
        embedding = "wte.weight" if self._gpt2 else "embed_tokens.weight"
        found = sorted((key for key in self._files if key.endswith(embedding)), key=len)
        self.prefix = found[0].removesuffix(embedding) if found else "model."
        self._used: set[str] = set()

    def stop_ids(self) -> tuple[int, ...] | None:
        path = self.folder / "generation_config.json"
        ids = (read_json(path) if path.is_file() else {}).get("eos_token_id", self.config.get("eos_token_id"))
        return token_ids(ids) or None

    def weights(self, layer: int | None) -> dict[str, Weight]:
        if layer is None:
            return self._outside()
        at = f"{self.prefix}{'h' if self._gpt2 else 'layers'}.{layer}."
        weights = self._gpt2_layer(at) if self._gpt2 else self._attention(at) | self._mlp(at, layer)
        for key in self._files:
            if key.startswith(at) and key not in self._used and not key.endswith(_BUFFERS):
                raise Refusal(
                    f"{self.folder} holds {key}, for which its config gives the built-in decoder no use. "
                    "Correct the config, or run the model with -s engine=torch."
                )
        return weights

    def unused(self) -> list[str]:
        """The tensors that no call of `weights` has read so far."""
        return sorted(key for key in self._files if key not in self._used and not key.endswith(_BUFFERS))

    def release(self) -> None:
        for file in self._opened:
            file.release()

    def _read(self, key: str, *shape: int) -> Weight:
        if key not in self._files:
            raise Refusal(
                f"{self.folder} lacks the weight {key}. Check its config.json, or download it again."
            )
        values = self._files[key][key]
        if values.shape != shape:
            raise Refusal(
                f"{key} has the shape {values.shape}, but the config says {shape}. Correct the config."
            )
        if values.dtype == np.float64:
            values = values.astype(np.float32)
        if values.dtype not in STORED:
            raise Refusal(
                f"{key} is stored as {values.dtype}. Use a float32, float16 or bfloat16 checkpoint."
            )
        self._used.add(key)
        return Weight(values, STORED[values.dtype], key)

    def _module(self, name: str, module: str, *shape: int, bias: bool = False) -> dict[str, Weight]:
        weights = {name: self._read(f"{module}.weight", *shape)}
        return weights | ({f"{name}.bias": self._read(f"{module}.bias", shape[0])} if bias else {})

    def _outside(self) -> dict[str, Weight]:
        spec, at = self.spec, self.prefix
        weights = self._module(
            "embed", at + ("wte" if self._gpt2 else "embed_tokens"), spec.vocab, spec.hidden
        )
        weights |= self._module(
            "final_norm", at + ("ln_f" if self._gpt2 else "norm"), spec.hidden, bias=self._gpt2
        )
        if self._gpt2:
            weights |= self._module("embed.positions", at + "wpe", spec.context or 0, spec.hidden)
        # A head that the file holds is used even when the config says that it is tied.
        head = next((key for key in self._files if key.endswith("lm_head.weight")), None)
        if head is None and spec.tied:
            return weights | {"logits": weights["embed"]}
        return weights | {"logits": self._read(head or "lm_head.weight", spec.vocab, spec.hidden)}

    def _attention(self, at: str) -> dict[str, Weight]:
        spec, bias = self.spec, bool(self.config.get("attention_bias"))
        widths = {"q": spec.heads * spec.head_dim, "k": spec.kv_heads * spec.head_dim}
        widths["v"] = widths["k"]
        weights = self._module("attn_norm", at + "input_layernorm", spec.hidden)
        if f"{at}self_attn.qkv_proj.weight" in self._files:
            weights |= _split(
                self._read(f"{at}self_attn.qkv_proj.weight", sum(widths.values()), spec.hidden), widths
            )
        else:
            qkv_bias = bias or FAMILIES[spec.family].qkv_bias
            for name, width in widths.items():
                weights |= self._module(name, f"{at}self_attn.{name}_proj", width, spec.hidden, bias=qkv_bias)
        for name in ("q_norm", "k_norm") if spec.qk_norm else ():
            weights |= self._module(name, f"{at}self_attn.{name}", spec.head_dim)
        weights |= self._module("attn_out", at + "self_attn.o_proj", spec.hidden, widths["q"], bias=bias)
        norms = {"mlp_norm": "post_attention"}
        if spec.post_norms:
            norms = {
                "post_attn_norm": "post_attention",
                "mlp_norm": "pre_feedforward",
                "post_mlp_norm": "post_feedforward",
            }
        for name, module in norms.items():
            weights |= self._module(name, f"{at}{module}_layernorm", spec.hidden)
        return weights

    def _mlp(self, at: str, layer: int) -> dict[str, Weight]:
        hidden, count = self.spec.hidden, self.spec.layers[layer].experts
        if not count:
            return self._gated(at + "mlp.", self.spec.mlp_width)
        at += "block_sparse_moe." if f"{at}block_sparse_moe.gate.weight" in self._files else "mlp."
        default = FAMILIES[self.spec.family].defaults.get("moe_intermediate_size", self.spec.mlp_width)
        width = self.config.get("moe_intermediate_size", default)
        weights = self._module("router", at + "gate", count, hidden)
        if f"{at}experts.gate_up_proj" in self._files:
            fused = self._read(f"{at}experts.gate_up_proj", count, 2 * width, hidden)
            weights["mlp_out"] = self._read(f"{at}experts.down_proj", count, hidden, width)
            return weights | _split(fused, {"gate": width, "up": width}, axis=1)
        each = [self._gated(f"{at}experts.{expert}.", width) for expert in range(count)]
        for name, first in each[0].items():
            stack: Any = Stacked if self.on_disk else np.stack
            stacked = stack([expert[name].values for expert in each])
            weights[name] = Weight(stacked, first.format, first.name.replace("experts.0.", "experts.*."))
        return weights

    def _gated(self, at: str, width: int) -> dict[str, Weight]:
        hidden, bias = self.spec.hidden, bool(self.config.get("mlp_bias"))
        numbered = f"{at}w1.weight" in self._files
        gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        if f"{at}gate_up_proj.weight" in self._files:
            weights = _split(
                self._read(f"{at}gate_up_proj.weight", 2 * width, hidden), {"gate": width, "up": width}
            )
        else:
            weights = self._module("gate", at + gate, width, hidden, bias=bias)
            weights |= self._module("up", at + up, width, hidden, bias=bias)
        return weights | self._module("mlp_out", at + down, hidden, width, bias=bias)

    def _gpt2_layer(self, at: str) -> dict[str, Weight]:
        hidden, width = self.spec.hidden, self.spec.mlp_width

        def transposed(name: str, module: str, out: int, into: int) -> dict[str, Weight]:
            weight = self._read(f"{at}{module}.weight", into, out)
            bias = self._read(f"{at}{module}.bias", out)
            return {name: Weight(weight.values.T, weight.format, weight.name), f"{name}.bias": bias}

        fused = transposed("qkv", "attn.c_attn", 3 * hidden, hidden)
        return {
            **self._module("attn_norm", at + "ln_1", hidden, bias=True),
            **_split(fused["qkv"], dict.fromkeys(("q", "k", "v"), hidden)),
            **_split(fused["qkv.bias"], dict.fromkeys(("q.bias", "k.bias", "v.bias"), hidden)),
            **transposed("attn_out", "attn.c_proj", hidden, hidden),
            **self._module("mlp_norm", at + "ln_2", hidden, bias=True),
            **transposed("up", "mlp.c_fc", width, hidden),
            **transposed("mlp_out", "mlp.c_proj", hidden, width),
        }


def _split(fused: Weight, widths: Mapping[str, int], axis: int = 0) -> dict[str, Weight]:
    parts = np.split(fused.values, np.cumsum(list(widths.values()))[:-1], axis=axis)
    return {name: Weight(part, fused.format, fused.name) for name, part in zip(widths, parts)}
