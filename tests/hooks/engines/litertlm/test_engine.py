"""The engine's own answers, beside those of the same graph on the litert engine."""

import io

import numpy as np
import pytest
import sentencepiece
from scipy.special import log_softmax

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.releases import RELEASE
from bisect_hooks.core.types import UNWATCHED, Request
from bisect_hooks.engines.litert import engine as litert
from bisect_hooks.engines.litertlm import engine as litertlm
from bisect_hooks.engines.litertlm.sessions import Sessions
from tests.tflites import GEMMA, GEMMA3, INT4, LLAMA, Copy, bundled


def load(file, **settings):
    return litertlm.load({"model": str(file), **settings})


def greedy(file, ids, steps):
    """The tokens, and their log-probabilities."""
    rows = []

    def tap(site, positions, values, format):
        rows.append(log_softmax(values[0]).max())

    [[tokens]] = litert.load({"model": str(file)}).run([Request(0, (ids,), steps)], UNWATCHED, tap)
    return tokens, rows


def check_answer(file, text, steps):
    engine = load(file)
    ids = engine.encode(text)
    answer, (tokens, logprobs) = engine.answer(ids, steps), greedy(file, ids, steps)
    assert tuple(step.token for step in answer.steps) == tokens
    np.testing.assert_allclose([step.logprob[0] for step in answer.steps], logprobs, atol=1e-4)
    return answer


@pytest.mark.parametrize("text", ["h", "Hello", "a prompt that takes several prefills", "Grüß"])
def test_the_tokens_and_scores_are_the_graphs(text):
    check_answer(GEMMA3, text, 24)


def test_a_stop_sequence_is_found_again_and_the_answer_goes_on(tmp_path):
    said = check_answer(GEMMA3, "Hello", 12).text
    model = Copy(GEMMA3).save(tmp_path / "model.tflite")
    stop = next(said[n : n + 2] for n in range(3, 10) if said.index(said[n : n + 2]) == n)
    answer = check_answer(
        bundled(tmp_path, model, GEMMA3, stops=("<eos>", stop, f"{said[0]}<eos>")), "Hello", 12
    )
    assert [step.stops for step in answer.steps].index(True) == said.index(stop) + 1
    assert answer.notes[0].kind == "swallowed"


def test_a_bundle_with_no_start_token_is_scored_rightly(tmp_path):
    file = bundled(tmp_path, Copy(GEMMA3).save(tmp_path / "model.tflite"), GEMMA3, start=None)
    assert len(load(file).encode("h")) == 1
    check_answer(file, "h", 6)


def test_a_sentencepiece_tokenizer_is_followed(tmp_path):
    """Its start and stop tokens have no text, and its spaces belong to the next word."""
    words = [f"{a}{b}{c}" for a in "bcdfgh" for b in "aeiou" for c in "klmnprstvw"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(words)]),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 260, "bos_piece": "<bos>", "eos_piece": "<eos>"},
        **{"add_dummy_prefix": False, "remove_extra_whitespaces": False, "num_threads": 1, "minloglevel": 2},
    )
    (tmp_path / "vocabulary.model").write_bytes(model.getvalue())
    graph = Copy(GEMMA3).save(tmp_path / "model.tflite")
    check_answer(
        bundled(tmp_path, graph, GEMMA3, vocabulary=tmp_path / "vocabulary.model"), "bak cel dim", 12
    )


def test_a_part_of_a_character_ends_what_can_be_followed():
    engine = load(LLAMA)
    assert [step.token for step in engine.answer(engine.encode("The cat"), 4).steps] == [None]


def test_a_chat_has_the_ids_that_a_conversation_runs_on():
    engine, chat = load(GEMMA3), [{"role": "system", "content": "Be"}, {"role": "user", "content": "hi"}]
    with engine._sessions.engine.create_conversation(messages=chat[:1], max_output_tokens=8) as conversation:
        [said] = conversation.send_message(chat[1])["content"]
    assert len(said["text"]) >= 7
    assert engine.answer(engine.encode(chat), 8).text.startswith(said["text"])


def test_a_template_that_fails_on_parts_is_refused(tmp_path):
    engine = load(bundled(tmp_path, INT4, template="{{ 'user: ' + messages[0]['content'] }}"))
    with pytest.raises(Refusal, match="list of parts"):
        engine.encode([{"role": "user", "content": "hi"}])


def test_the_limit_is_measured_in_the_graphs_own_format(tmp_path):
    rounding = load(bundled(tmp_path, INT4)).as_server().rounding
    assert (rounding.weights, rounding.inputs) == ("int4/32", "uint8/row")


def test_a_newer_release_gets_a_warning_and_one_that_scores_otherwise_is_refused(monkeypatch):
    monkeypatch.setattr(litertlm, "NEWEST_TESTED", "0.1")
    assert RELEASE in [note.kind for note in load(GEMMA3).describe().notes]
    misjudged = not load(GEMMA3)._sessions.scoring_loses_a_token
    monkeypatch.setattr(Sessions, "scoring_loses_a_token", misjudged)
    with pytest.raises(Refusal, match="scores cannot be read"):
        load(GEMMA3)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        (GEMMA, {}, "not a .litertlm bundle"),
        (LLAMA, {"dtype": "bfloat16"}, "float32 or float16"),
        (LLAMA, {"config.rope_theta": 5}, "everything from the bundle"),
        (LLAMA, {"engine_args.nonsense": 1}, "nonsense"),
    ],
)
def test_what_cannot_apply_is_refused(file, settings, message):
    with pytest.raises(Refusal, match=message):
        load(file, **settings)


def test_a_bundle_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "cut.litertlm").write_bytes(LLAMA.read_bytes()[:200_000])
    with pytest.raises(Refusal, match="cut short or damaged"):
        load(tmp_path / "cut.litertlm")


@pytest.mark.parametrize(
    ("ids", "message"), [((5, 6, 7), "after its start token 256"), ((256, *[5] * 46), "room for 46")]
)
def test_a_prompt_that_it_cannot_run_is_refused(ids, message):
    with pytest.raises(Refusal, match=message):
        load(LLAMA).answer(ids, 2)


def test_an_answer_ends_with_the_cache_and_that_is_no_stop():
    answer = check_answer(GEMMA3, "a" * 154, 4)
    assert not any(step.stops for step in answer.steps)
    assert len(load(GEMMA3).answer(load(GEMMA3).encode("a" * 154), 16).steps) == 4
