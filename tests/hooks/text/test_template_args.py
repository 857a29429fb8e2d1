"""What a request hands to the chat template, against transformers' own rendering."""

import pytest
from transformers import AutoTokenizer

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.errors import Refusal
from bisect_hooks.text import load_tokenizer
from bisect_hooks.text.auto import Auto
from tests.hooks.text.test_tokenizers import byte_pairs, configure

PLAIN = (
    "{% for m in messages %}<turn>{{ m.role }} {{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{{ mood }}{{ documents }}{% if add_generation_prompt %}<turn>assistant{% endif %}"
)
TEMPLATES = [
    {"name": "default", "template": PLAIN},
    {"name": "tool_use", "template": "{{ tools | tojson }}" + PLAIN},
]
CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "a cat "}]


@pytest.mark.parametrize(
    "args",
    [
        {"tools": [{"type": "function", "function": {"name": "é"}}]},
        {"mood": "small", "documents": [{"text": "mat"}]},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_both_kinds_of_tokenizer_give_transformers_ids(tmp_path, args):
    byte_pairs().save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path, "PreTrainedTokenizerFast", chat_template=TEMPLATES)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(CHAT, return_dict=True, **{"add_generation_prompt": True, **args})
    for ours in (load_tokenizer(tmp_path), Auto(theirs)):
        assert ours.encode_chat(CHAT, **args) == expected["input_ids"] != ours.encode_chat(CHAT)


def test_an_engine_whose_tokenizer_takes_messages_alone_works_and_drops_no_tools():
    class Outside(Engine):
        describe = run = None

        def tokenizer(self):
            return self

        def encode_chat(self, messages):
            return [len(messages)]

    assert Outside().encode(CHAT) == (2,)
    with pytest.raises(Refusal, match="does not take tools"):
        Outside().encode({"messages": CHAT, "template_args": {"tools": [{}]}})
