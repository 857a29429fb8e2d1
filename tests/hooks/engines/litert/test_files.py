import io
import zipfile

import pytest
import sentencepiece

from bisect_cli.case.types import Prompt
from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.litert.bundles import open_bundle
from bisect_hooks.engines.litert.engine import load
from tests.tflites import GEMMA, GEMMA3, LLAMA, TINY, Copy, side, source

# LlmParameters, field by field as the bundler of mediapipe 0.10.35 writes them.
TOKENS = b"*\x05<eos>2\x05<bos>"
ONE_TEMPLATE = b"B\x0f\n\x03SYS\x12\x02U<\x1a\x04>UM<"
BY_ROLE = b"\x8a\x01\x1e\n\x08\x12\x02U<\x1a\x02>U\x12\x08\x12\x02M<\x1a\x02>M\x1a\x08\x12\x02S<\x1a\x02>S"


@pytest.fixture(scope="module")
def vocabulary():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["hi there SYS U< >U M< >M"]),
        model_writer=model,
        **{"model_type": "char", "bos_piece": "<bos>", "eos_piece": "<eos>"},
        **{"num_threads": 1, "minloglevel": 2},
    )
    return model.getvalue()


def task(folder, vocabulary, metadata=TOKENS, model=GEMMA):
    path = folder / "model.task"
    with path.open("wb") as file:
        file.write(bytes(4))
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("TF_LITE_PREFILL_DECODE", bytes(open_bundle(model).model))
            if embedder := open_bundle(model).embedder:
                archive.writestr("TF_LITE_EMBEDDER", bytes(embedder))
            archive.writestr("TOKENIZER_MODEL", vocabulary)
            archive.writestr("METADATA", metadata)
    return path


def test_a_litertlm_brings_its_tokenizer_template_and_stop_token(compare):
    engine = load(side(LLAMA))
    assert engine.tokenizer().decode(engine.encode("hi")) == "<bos>hi"
    assert engine.describe().stop_ids == (257,)
    report = compare(source(LLAMA), side(LLAMA), Prompt(messages=({"role": "user", "content": "hi"},)))
    assert report.verdict == "agree", report.summary
    assert "tokens" not in [note.kind for note in report.not_checked]


def test_a_bare_tflite_takes_the_other_sides_ids(compare):
    report = compare(source(GEMMA), side(GEMMA), Prompt(text="hi"))
    assert report.verdict == "agree", report.summary
    assert "tokens" in [note.kind for note in report.not_checked]


def test_a_task_runs_its_model_with_its_own_tokenizer(compare, tmp_path, vocabulary):
    bundle = side(task(tmp_path, vocabulary))
    report = compare(side(GEMMA), bundle, Prompt(text="hi"))
    assert report.verdict == "agree", report.summary
    pieces = sentencepiece.SentencePieceProcessor(model_proto=vocabulary)
    assert list(report.requests[0].token_ids) == [pieces.bos_id(), *pieces.encode("hi")]
    assert load(bundle).describe().stop_ids == (pieces.eos_id(),)


@pytest.mark.parametrize(
    ("templates", "turns", "text"),
    [
        (ONE_TEMPLATE, ["user"], "SYSU<hi>UM<"),
        (BY_ROLE, ["user", "assistant", "user"], "U<hi>UM<hi>MU<hi>UM<"),
    ],
)
def test_a_tasks_prompt_templates_frame_a_chat(tmp_path, vocabulary, templates, turns, text):
    engine = load(side(task(tmp_path, vocabulary, TOKENS + templates)))
    assert engine.encode([{"role": role, "content": "hi"} for role in turns]) == engine.encode(text)


@pytest.mark.parametrize("share", [0.001, 0.3, 0.7, 0.99])
def test_a_file_that_is_cut_short_gets_one_sentence(tmp_path, vocabulary, share):
    for whole in (GEMMA, LLAMA, task(tmp_path, vocabulary)):
        cut = tmp_path / f"cut{whole.suffix}"
        cut.write_bytes(whole.read_bytes()[: int(share * whole.stat().st_size)])
        with pytest.raises(Refusal, match="cut short or damaged"):
            load(side(cut))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a .tflite"),
        (b"GGUF" + bytes(64), "is not a .tflite"),
        (b"<!DOCTYPE html><title>Sign in</title>", "is not a .tflite"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_foreign_file_is_told_by_its_content(tmp_path, content, message):
    (tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(Refusal, match=message):
        load(side(tmp_path / "model.tflite"))


def test_a_task_may_hold_an_embedder_and_a_model_without_its_own_is_refused(tmp_path, vocabulary):
    assert load(side(task(tmp_path, vocabulary, model=GEMMA3))).spec() == load(side(GEMMA3)).spec()
    with pytest.raises(Refusal, match="Give the whole bundle"):
        load(side(Copy(GEMMA3).save(tmp_path / "half.tflite")))


def test_a_model_that_is_not_a_language_model_is_refused(tmp_path):
    copy = Copy(GEMMA)
    copy.model.parsed.signatureDefs[-1].signatureKey = b"serving_default"
    with pytest.raises(Refusal, match="no decode signature"):
        load(side(copy.save(tmp_path / "other.tflite")))
    with zipfile.ZipFile(tmp_path / "hands.task", "w") as archive:
        archive.writestr("hand_detector.tflite", b"")
    with pytest.raises(Refusal, match="no language model"):
        load(side(tmp_path / "hands.task"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "bfloat16"}, "float32 or float16"),
        ({"config.rope_theta": 5}, "finished graph"),
        ({"model": str(TINY / "gemma")}, "not a checkpoint's folder"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, message):
    with pytest.raises(Refusal, match=message):
        load(side(GEMMA) | settings)
