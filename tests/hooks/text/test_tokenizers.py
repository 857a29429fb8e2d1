"""Our ids against transformers' own, on tiny vocabularies in each form that checkpoints use."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from bisect_hooks.core.errors import Refusal
from bisect_hooks.text import from_json_text, from_sentencepiece, load_tokenizer

CORPUS = [
    "The capital of France is Paris.",
    "a small cat sat on the mat",
    "user assistant 123 hello there",
] * 5
TEXTS = [
    "The capital of France",
    " a  cat\n\nsat ",
    "héllo 世界 1234",
    "<s>the</s> cat<turn>sat <turn> on",
    "it'S",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n<turn>{{ m.role }} {% generation %}{{ m.content | tojson }}"
    "{% endgeneration %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<turn>assistant{% endif %}"
)
CHAT = [{"role": "user", "content": "héllo <there>"}]
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}


def pieces_model(dummy_prefix=True):
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=data,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        add_dummy_prefix=dummy_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return data.getvalue()


def byte_pairs():
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(
        CORPUS, 300, special_tokens=["<unk>", "<s>", "</s>", "<turn>"], show_progress=False
    )
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return inner


def configure(folder, kind, **config):
    config = {"tokenizer_class": kind, "chat_template": TEMPLATE, **SPECIAL, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def assert_as_transformers(folder, texts=TEXTS):
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in texts:
        assert ours.encode(text) == theirs(text)["input_ids"], text
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert ours.encode_chat(CHAT) == expected
    assert expected.count(theirs.bos_token_id) == 1


@pytest.mark.parametrize(
    "kind, config",
    [
        ("LlamaTokenizer", {"add_bos_token": True, "legacy": False}),
        ("LlamaTokenizer", {"add_bos_token": True, "legacy": True}),
        ("LlamaTokenizer", {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": False}),
        ("GemmaTokenizer", {"add_bos_token": True, "mask_token": "<unk>"}),
    ],
)
def test_a_sentencepiece_checkpoint_gives_transformers_ids(tmp_path, kind, config):
    (tmp_path / "tokenizer.model").write_bytes(pieces_model(kind == "LlamaTokenizer"))
    configure(tmp_path, kind, added_tokens_decoder={"330": {"content": "<turn>", "special": True}}, **config)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocabulary_with_merges_gives_transformers_ids(tmp_path, kind):
    byte_pairs().save_model(str(tmp_path))
    configure(tmp_path, kind, additional_special_tokens=["<turn>"])
    assert_as_transformers(tmp_path)


def test_a_tokenizer_json_gives_transformers_ids_though_saved_with_truncation(tmp_path):
    inner = byte_pairs()
    inner.enable_truncation(3)
    inner.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path, "PreTrainedTokenizerFast", chat_template="outdated")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert_as_transformers(tmp_path)


@pytest.mark.download
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_tokenizers_give_transformers_ids(model):
    from bisect_cli.workers.models import resolve_tokenizer

    folder = resolve_tokenizer(model)
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    texts = [*TEXTS, "one<|endoftext|>two"]
    assert [ours.encode(text) for text in texts] == theirs(texts)["input_ids"]


def test_a_bare_model_file_gives_sentencepieces_own_ids_after_the_start_token(tmp_path):
    (tmp_path / "any.model").write_bytes(data := pieces_model())
    own = sentencepiece.SentencePieceProcessor(model_proto=data).encode(" the cat")
    assert load_tokenizer(tmp_path / "any.model").encode(" the cat") == [1, *own]


@pytest.mark.parametrize("form", ["sentencepiece", "json"])
def test_an_embedded_tokenizer_decodes_spaces_special_tokens_and_unknown_ids(form):
    make, data = (
        (from_json_text, byte_pairs().to_str()) if form == "json" else (from_sentencepiece, pieces_model())
    )
    tokenizer = make(data, start=1, template="{{ bos_token }}{{ messages[0].content }}")
    ids = tokenizer.encode("a cat")
    assert tokenizer.encode_chat([{"role": "user", "content": "a cat"}]) == ids
    assert tokenizer.decode([ids[-1], 2, 9999, -1]) == " cat</s><id 9999><id -1>"
    assert tokenizer.pieces([1, ids[-1]]) == ["<s>", " cat"]
    assert len(set(tokenizer.pieces(tokenizer.encode("世")[-3:]))) == 3


def test_a_folder_without_a_tokenizer_has_none(tmp_path):
    assert load_tokenizer(tmp_path) is None


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("tokenizer.json", '{"version": "1', "cannot be read"),
        ("tokenizer.model", "junk", "cannot be read"),
        ("tokenizer.model", "", "cannot be read"),
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    with pytest.raises(Refusal, match=f"{name}.*{expected}"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "template, expected",
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 'a' * 10**8 }}", "more than 1,000,000"),
        ("{% for i in range(9999) %}{{ 'a' * 9999 }}{% endfor %}", "characters"),
        (
            "{% set n = namespace(s='a') %}{% for i in range(27) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "characters",
        ),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "seconds"),
    ],
)
def test_a_template_that_fails_or_overreaches_is_refused(template, expected, monkeypatch):
    if expected == "seconds":
        monkeypatch.setattr("bisect_hooks.text.chat.MAX_SECONDS", 0.05)
    with pytest.raises(Refusal, match=expected):
        from_json_text(byte_pairs().to_str(), template=template).encode_chat(CHAT)
