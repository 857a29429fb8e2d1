"""Runs llama.cpp's own converter on checkpoints that have no tokenizer.

    python convert_gguf.py LLAMA_CPP_SOURCE OUT_FOLDER CHECKPOINT...

A process of its own, since the converter needs the `gguf` package of its own source tree. For each checkpoint it
writes NAME.gguf in float32, or NAME.error with the reason why the converter could not.
"""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path
from typing import Any


def convert(checkpoint: Path, target: Path) -> None:
    gguf, conversion = importlib.import_module("gguf"), importlib.import_module("conversion")
    config = json.loads((checkpoint / "config.json").read_bytes())
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = True  # transformers saves no layers for multi-token prediction
    hparams = _as_on_the_hub(kind.load_hparams(checkpoint, False))
    model = kind(checkpoint, gguf.LlamaFileType.ALL_F32, target, eager=True, hparams=hparams)

    def without_vocabulary(*_: Any) -> None:
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(config.get("text_config", config)["vocab_size"])

    model.set_vocab = without_vocabulary
    model.write()


def _as_on_the_hub(config: dict[str, Any]) -> dict[str, Any]:
    """With the keys that published configs have, and that transformers no longer writes."""
    share = (config.get("rope_parameters") or {}).get("partial_rotary_factor", 1.0)
    older = {"rotary_pct": share}
    if config.get("num_attention_heads"):
        width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        older |= {"head_dim": width, "rotary_dim": int(width * share)}
    if "mamba_d_state" in config and config.get("layer_types"):
        config = config | {"layer_types": [kind.removeprefix("full_") for kind in config["layer_types"]]}
    return older | config


def main(source: str, out: str, *checkpoints: str) -> None:
    sys.path[:1] = [source, str(Path(source) / "gguf-py")]
    for checkpoint in map(Path, checkpoints):
        target = Path(out) / f"{checkpoint.name}.gguf"
        try:
            convert(checkpoint, target)
        except Exception as error:
            target.unlink(missing_ok=True)
            target.with_suffix(".error").write_text(f"{type(error).__name__}: {error}", encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
