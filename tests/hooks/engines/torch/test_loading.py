import json

import pytest
import tokenizers

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.types import Request
from tests.checkpoints import make_checkpoint
from tests.hooks.engines.torch.recompute import errors


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"config.rope_thet": 5.0}, "Did you mean config.rope_theta"),
        ({"config.intermediate_size": 32}, "config and weights match"),
        ({"cache": "statik"}, "no cache named statik.*static"),
        ({"attention": "fast"}, "cannot load.*fast"),
        ({"attention": "some/kernel"}, "code from the hub"),
        ({"device": "abacus"}, "cannot use the device abacus"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, words, tiny, load_torch):
    with pytest.raises(Refusal, match=words):
        load_torch(tiny("llama"), **settings)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "cut short"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "convert them to safetensors"),
        (lambda file: file.with_name("config.json").write_text("{"), "cannot read the config"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, words, tmp_path, load_torch):
    damage(make_checkpoint(tmp_path) / "model.safetensors")
    with pytest.raises(Refusal, match=words):
        load_torch(tmp_path)


def test_code_in_a_checkpoint_does_not_run(tmp_path, load_torch):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (make_checkpoint(tmp_path) / "config.json").write_text(json.dumps(config))
    with pytest.raises(Refusal, match="custom code"):
        load_torch(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_prompt_past_the_learned_positions_is_refused(tmp_path, load_torch, run):
    engine = load_torch(make_checkpoint(tmp_path / "model", "gpt2", n_positions=8))
    assert len(run(engine, Request(0, ((1,) * 6,), 3)).output(0, 0).tokens) == 3
    with pytest.raises(Refusal, match="8 positions"):
        run(engine, Request(0, ((1,) * 6,), 4))


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("llama", {}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        (
            "gemma3",
            {
                "rope_scaling": None,
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                },
            },
        ),
    ],
)
def test_an_override_reaches_the_model_in_either_spelling(family, written, tmp_path, load_torch, run):
    engine = load_torch(make_checkpoint(tmp_path / "model", family, **written), **{"config.rope_theta": 50.0})
    assert engine.spec().layers[1].rope.base == 50
    assert max(errors(engine, run(engine, Request(0, ((5, 6, 7),), 1))).values()) < 5e-5


def test_the_description_holds_what_transformers_chose(tiny):
    from bisect_hooks.engines.torch.engine import load

    description = load({"model": str(tiny("llama")), "device": "cpu"}).describe()
    assert description.settings == {"dtype": "bfloat16", "attention": "sdpa", "cache": "default"}


def test_the_folder_s_tokenizer_encodes_text_and_chats(tmp_path, tiny, load_torch):
    assert load_torch(tiny("llama")).tokenizer() is None
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hi": 1, "user": 2, "bot": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}bot"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    engine = load_torch(tiny("llama"), tokenizer=str(tmp_path))
    assert engine.encode("hi hi") == (1, 1)
    assert engine.encode([{"role": "user", "content": "hi"}]) == (2, 1, 3)
    assert engine.tokenizer().pieces([1, 99]) == ["hi", "<99>"]


def test_a_dotted_engine_argument_reaches_inside_a_table(tiny, load_torch):
    with pytest.raises(Refusal, match="(?i)unknown quantization type, got abacus"):
        load_torch(tiny("llama"), **{"engine_args.quantization_config.quant_method": "abacus"})
