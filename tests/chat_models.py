"""Tiny checkpoints with all that surrounds the layers: a tokenizer, a chat template and a generation config."""

import json
import shutil
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.checkpoints import make_checkpoint

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
_SPECIAL = ("<pad>", "<s>", "</s>", "<unk>", "<|turn|>")


def make_chat_model(folder, family="llama", seed=0):
    make_checkpoint(folder, family, seed)
    tokens = [*_SPECIAL, "▁", *string.ascii_letters, *string.digits, *".,:;!?'-"]
    tokens += [f"▁{letter}" for letter in string.ascii_letters]
    merges = [("▁", letter) for letter in string.ascii_letters]
    tokenizer = Tokenizer(
        models.BPE({token: id for id, token in enumerate(tokens)}, merges, unk_token="<unk>")
    )
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), _SPECIAL))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "pad_token_id": 0}', encoding="utf-8")
    return folder


def edit(folder, file, **changes):
    path = folder / file
    written = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(written | changes), encoding="utf-8")
    return folder


def edited_copy(source, folder, file, **changes):
    shutil.copytree(source, folder)
    return edit(folder, file, **changes)
