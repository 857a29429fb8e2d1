import pytest

from bisect_cli.case.types import Prompt
from tests import ggufs

pytestmark = pytest.mark.environment
CHAT = Prompt(messages=({"role": "user", "content": "this"},))


@pytest.fixture(scope="module")
def sources(tmp_path_factory, healthy):
    gemma = ggufs.checkpoint(tmp_path_factory.mktemp("gemma"), "gemma")
    return {"llama": healthy, "gemma": ggufs.make_gguf(gemma, gemma / "model.gguf")}


@pytest.mark.parametrize("name", ggufs.MISTAKES)
def test_a_mistake_is_found_where_it_was_made_with_only_two_ggufs(compare, sources, tmp_path, name):
    mistake = ggufs.MISTAKES[name]
    good = sources[mistake.family]
    report = compare(good, ggufs.make_gguf(good.parent, tmp_path / "bad.gguf", change=mistake.change))
    first = report.first
    assert first, report.summary
    assert (first.stage, first.layer, first.tensor) == (mistake.stage, mistake.layer, mistake.tensor)
    if mistake.stage == "prefill":
        assert "config" in [cause.kind for cause in report.causes]


def test_an_override_of_the_metadata_mends_a_wrong_rope_base(compare, llama, tmp_path):
    bad = ggufs.make_gguf(llama, tmp_path / "bad.gguf", change=ggufs.MISTAKES["RoPE base"].change)
    assert compare(llama, bad, **{"config.rope.freq_base": 10000}).verdict == "agree"


def test_a_small_fault_in_a_kernel_shows_through_quantisation(compare, llama, tmp_path):
    file = ggufs.make_gguf(llama, tmp_path / "model.gguf", "Q4_0")
    first = compare(llama, file, **{"engine_args.rope_freq_scale": 0.999}).first
    assert (first.stage, first.layer, first.tensor) == ("prefill", 0, "q_rope")


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return ggufs.with_tokenizer(tmp_path_factory.mktemp("reader"))


def test_text_and_chats_are_tokenized_as_the_checkpoint_does(compare, reader, tmp_path):
    prompts = [
        Prompt(text="thé 123"),
        CHAT,
        Prompt(messages=CHAT.messages, template_args={"tools": [{"a": 1}]}),
    ]
    report = compare(reader, ggufs.make_gguf(reader, tmp_path / "model.gguf"), prompts)
    assert not {"tokens", "template"} & {note.kind for note in report.not_checked}
    assert len(report.requests[2].token_ids) > len(report.requests[1].token_ids)
    assert report.verdict == "agree", report.summary


def test_another_pre_tokeniser_shows_though_the_prompt_has_no_digits(compare, reader, tmp_path):
    bad = ggufs.make_gguf(reader, tmp_path / "bad.gguf", change=ggufs.TOKEN_MISTAKES["pre-tokeniser"])
    assert compare(reader, bad, [Prompt(text="this")]).first.stage == "tokens"


def test_a_doubled_start_token_is_named(compare, reader, tmp_path):
    bad = ggufs.make_gguf(reader, tmp_path / "bad.gguf", change=ggufs.TOKEN_MISTAKES["start token"])
    assert "at the start twice" in compare(reader, bad, [CHAT], keep_template_bos=True).causes[0].evidence
