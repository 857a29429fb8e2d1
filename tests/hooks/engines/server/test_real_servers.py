import json
import os
import shutil

import pytest

from bisect_cli.errors import NoVerdict
from tests import ggufs, servers

pytestmark = pytest.mark.environment
slow = pytest.mark.skipif(not os.environ.get("BISECT_TEST_SERVERS"), reason="set BISECT_TEST_SERVERS=1")

TEXT = "The capital of France is"
CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


def kinds(report):
    return [cause.kind for cause in report.causes]


@pytest.mark.parametrize(("type", "said"), [("F32", "F32"), ("Q8_0", "8-bit GGUF"), ("Q4_0", "4-bit GGUF")])
def test_a_healthy_llama_server_agrees_in_the_format_that_its_size_tells(run, model, tmp_path, type, said):
    gguf = ggufs.make_gguf(model, tmp_path / "model.gguf", type)
    with servers.llama_server(gguf) as url:
        report, alone = run(model, url, [TEXT, CHAT], concurrency=4), run(url + "/v1", prompts=())
    assert (report.verdict, alone.verdict, report.sides.b.loaded["dtype"]) == ("agree", "agree", said)
    assert all(way in alone.coverage.replies[0] for way in ("prefill", "cache hit", "among others"))
    assert f"bisect-cli run {model} {gguf}" in report.not_checked[0].message


@pytest.mark.parametrize(
    ("flags", "prompt", "kind", "words"),
    [
        (["--rope-freq-base", 1e6], TEXT, "rope", "base of 1,000,000"),
        (["--rope-scale", 4], TEXT, "rope", "divided by 4"),
        (["--repeat-penalty", 1.3], TEXT, "sampling", "repetition penalty"),
        (["--chat-template", "chatml"], CHAT, "tokenizer", "<|im_start|>"),
        (["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"], TEXT, "tokenizer", "259 at the start"),
        (["--override-kv", "tokenizer.ggml.eos_token_id=int:66"], TEXT, "sampling", "Token 66 ends the text"),
        (["--cache-reuse", 4], TEXT, "cache", "prefix cache"),
    ],
)
def test_a_mistake_in_llama_servers_flags_is_named(run, model, q8, flags, prompt, kind, words):
    with servers.llama_server(q8, *flags) as url:
        report = run(model, url, [prompt])
    assert kinds(report) == [kind] and words in report.causes[0].evidence
    assert len(report.findings) == 1


def test_a_mistake_is_found_inside_the_noise_of_four_bits(run, model, tmp_path):
    with servers.llama_server(
        ggufs.make_gguf(model, tmp_path / "model.gguf", "Q4_0"), "--rope-scale", 4
    ) as url:
        assert kinds(run(model, url)) == ["rope"]


def test_a_penalty_that_tips_no_choice_of_the_request_is_brought_out(run, model, q8):
    with servers.llama_server(q8, "--repeat-penalty", 1.3) as url:
        report = run(model, url, steps=1)
    assert kinds(report) == ["sampling"] and "a further prompt" in report.causes[0].evidence


def test_a_penalty_that_the_model_asks_for_is_no_fault(run, model, q8, tmp_path):
    asking = shutil.copytree(model, tmp_path / "asking")
    (asking / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.3}))
    with servers.llama_server(q8, "--repeat-penalty", 1.3) as url:
        assert run(asking, url).verdict == "agree"


def test_tokens_that_are_parts_of_characters_are_compared_too(run, tmp_path):
    model = servers.talking_model(tmp_path, ascii_only=False)
    with servers.llama_server(ggufs.make_gguf(model, tmp_path / "model.gguf", "F32")) as url:
        report = run(model, url)
    assert report.verdict == "agree" and len(report.requests[0].steps) == 16
    assert any("\\x" in piece for piece in report.requests[0].b.pieces)


def test_mlx_lm_agrees_with_its_model_and_not_with_another_rope_base(run, model):
    with servers.mlx_server(model) as url:
        alone, healthy = run(url), run(model, url, [TEXT, CHAT, {"length": 20}], concurrency=4)
        faulty = run(model, url, only_a=["config.rope_theta=1e6"])
    assert (alone.verdict, healthy.verdict) == (
        "agree",
        "agree",
    ) and "bfloat16 would explain" in healthy.summary
    assert kinds(faulty) == ["rope"] and "base of 10,000" in faulty.causes[0].evidence


@slow
def test_ollama_agrees_and_its_modelfiles_penalty_and_template_are_found(run, model, q8, tmp_path):
    parts = servers.talking_model(tmp_path, ascii_only=False)
    modelfiles = {
        "plain": f"FROM {q8}\n",
        "penalised": f"FROM {q8}\nPARAMETER repeat_penalty 1.3\n",
        "parts": f"FROM {ggufs.make_gguf(parts, tmp_path / 'parts.gguf', 'Q8_0')}\n",
    }
    with servers.ollama_server(modelfiles) as url:
        with pytest.raises(NoVerdict, match="choose one with served_model"):
            run(model, url)
        assert run(model, url, shared=["served_model=plain"], concurrency=4).verdict == "agree"
        assert run(url, shared=["served_model=plain"]).verdict == "agree"
        assert kinds(run(model, url, [CHAT], shared=["served_model=plain"])) == ["tokenizer"]
        assert kinds(run(model, url, shared=["served_model=penalised"])) == ["sampling"]
        for text in (TEXT, "hello", "abc def", "1234"):  # it leaves such tokens out
            assert run(parts, url, [text], shared=["served_model=parts"]).verdict != "diverge"


@slow
@pytest.mark.parametrize("serve", [servers.vllm_server, servers.sglang_server])
def test_vllm_and_sglang_agree_from_the_prompts_positions_on(run, tmp_path, serve):
    model = servers.talking_model(tmp_path, head_dim=32)  # the least that vLLM's CPU kernels take
    with serve(model, "--dtype", "float32") as url:
        healthy, alone = run(model, url, [TEXT, CHAT], concurrency=4, steps=8), run(url, steps=8)
        faulty = run(model, url, only_a=["config.rope_theta=1e6"], steps=8)
    assert (healthy.verdict, alone.verdict) == ("agree", "agree")
    assert "at 71 positions" in healthy.coverage.replies[0] and healthy.impact.kl < 1e-6
    assert not any(note.kind == "tokens" for note in healthy.not_checked)
    assert kinds(faulty) == ["rope"] and faulty.first.position < 10
