"""What lies before the first layer and after the last: settings, files, processors, stops and text."""

import itertools

import numpy as np
import pytest

from bisect_cli.case.types import Prompt
from bisect_cli.errors import NoVerdict
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.formats import widen
from bisect_hooks.core.tensorfile import TensorFile, write_tensors
from tests.chat_models import TEMPLATE, edit, edited_copy, make_chat_model

TORCH = {"engine": "torch", "dtype": "float32"}
TEXT = (Prompt(text="the ferry left at dawn and by noon no one on board had seen an island"),)
CHAT = (Prompt(messages=({"role": "user", "content": "Hello"},)),)
LONG = (tuple(range(3, 120)),)
GENERATION = "generation_config.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def copy(model, tmp_path):
    names = itertools.count()
    return lambda file, **changes: edited_copy(model, tmp_path / str(next(names)), file, **changes)


def on(folder, **settings):
    return {"model": str(folder), **settings}


def notes(report, kind):
    return " ".join(note.message for note in report.not_checked if note.kind == kind)


def setting(lab, **values):
    lines = (f"model.generation_config.{key} = {value!r}" for key, value in values.items())
    return {**TORCH, "patch": lab.patch("\n".join(lines))}


def rewrite_weights(folder, change):
    file = TensorFile(folder / "model.safetensors")
    arrays = change({key: np.array(file[key]) for key in file.shapes})
    (folder / "model.safetensors").unlink()
    write_tensors(folder / "model.safetensors", arrays, {"format": "pt"})
    return folder


def test_both_engines_obey_a_penalty_in_the_generation_config(lab, model, copy):
    plain = lab.run(b=TORCH, both=on(model), prompts=LONG)
    report = lab.run(b=TORCH, both=on(copy(GENERATION, repetition_penalty=9.0)), prompts=LONG)
    assert (report.verdict, notes(report, "generation")) == ("agree", "")
    assert report.requests[0].a.tokens == report.requests[0].b.tokens != plain.requests[0].a.tokens


@pytest.mark.parametrize("side", "ab")
def test_the_side_that_drops_the_models_penalty_is_named(lab, copy, side):
    folder = copy(GENERATION, repetition_penalty=9.0)
    report = lab.run(**{side: setting(lab, repetition_penalty=1.0)}, both=on(folder), prompts=LONG)
    assert (report.first.stage, report.first.side) == ("sampling", side)
    assert f"{side.upper()} does not obey" in report.causes[0].evidence


def test_two_penalties_differ_whether_or_not_they_are_declared(lab, model):
    wrap = "import functools\nmodel.generate = functools.partial(model.generate, repetition_penalty={})"
    for sides in (
        [setting(lab, repetition_penalty=penalty) for penalty in (1.6, 5.0)],
        [{**TORCH, "patch": lab.patch(wrap.format(penalty))} for penalty in (1.6, 5.0)],
    ):
        assert lab.run(*sides, both=on(model), prompts=LONG, steps=12).first.stage == "sampling"


def test_the_other_sides_rounding_does_not_excuse_the_choice_of_a_close_second(lab, model, copy):
    best = lab.run(b=TORCH, both=on(model)).requests[0].a.tokens[0]

    def with_a_close_second(arrays):
        arrays = {key: widen(values) for key, values in arrays.items()}
        arrays["lm_head.weight"][-1] = 0.9995 * arrays["lm_head.weight"][best]
        return arrays

    both, b = on(rewrite_weights(copy(GENERATION), with_a_close_second)), {**TORCH, "dtype": "bfloat16"}
    assert lab.run(TORCH, b, both=both, steps=1).verdict == "agree"
    hidden = f"import functools\nmodel.generate = functools.partial(model.generate, suppress_tokens=[{best}])"
    report = lab.run({**TORCH, "patch": lab.patch(hidden)}, b, both=both, steps=1)
    assert report.verdict == "diverge"
    assert (report.first.stage, report.first.side) == ("sampling", "a")


def test_a_side_with_no_end_of_text_is_named_where_the_other_stops(lab, model, copy):
    token = lab.run(b=TORCH, both=on(model)).requests[0].a.tokens[0]
    report = lab.run(b=setting(lab, eos_token_id=None), both=on(copy(GENERATION, eos_token_id=token)))
    assert (report.first.stage, report.first.step, report.first.side) == ("sampling", 0, "b")


def test_a_stop_string_of_one_side_is_found_where_it_is_written(lab, model):
    pieces = lab.run(b=TORCH, both=on(model)).requests[0].a.pieces
    report = lab.run(a=setting(lab, stop_strings=[pieces[0] + pieces[1]]), both=on(model))
    assert (report.first.stage, report.first.step, report.first.side) == ("sampling", 1, "a")


def test_differences_that_the_run_did_not_reach_are_listed(lab, model, copy):
    other = copy(GENERATION, do_sample=True, temperature=5.0, eos_token_id=[2, 4])
    edit(other, "tokenizer_config.json", chat_template=TEMPLATE + " ")
    report = lab.run(on(model), on(other), prompts=TEXT)
    assert report.verdict == "agree"
    assert {found.key for found in report.differences if found.kind == "generation"} == {
        "do_sample",
        "temperature",
        "eos_token_id",
        "chat_template",
    }
    assert "temperature (A unset, B 5.0)" in notes(report, "generation")
    assert "templates differ" in notes(report, "template")


def test_a_tokenizer_with_no_decoder_is_the_cause(lab, model, copy):
    report = lab.run(on(model), on(copy("tokenizer.json", decoder=None), **TORCH), prompts=TEXT)
    assert (report.verdict, report.causes[0].kind) == ("diverge", "tokenizer")


def test_a_side_with_no_chat_template_is_in_the_headline(lab, model, copy):
    report = lab.run(on(model), on(copy("tokenizer_config.json", chat_template=None)), prompts=CHAT)
    assert "B could not apply a chat template" in report.summary


def test_one_step_says_that_nothing_was_decoded(lab):
    assert notes(lab.run(b=TORCH, steps=1), "decode") and not notes(lab.run(b=TORCH), "decode")


@pytest.mark.parametrize("side", "ab")
def test_one_wrong_logit_is_found_though_the_rows_norm_hides_it(lab, side):
    # As in a trained model, the logits share a large offset, and there are many.
    both = {"engine": "torch", "dtype": "bfloat16", "model": lab.model(vocab_size=32768)}
    hook = "model.lm_head.register_forward_hook(lambda m, i, x: x - 0.75 * (torch.arange(32768) == 2).to(x))"
    report = lab.run(**{side: {"patch": lab.patch(f"import torch\n{hook}")}}, both=both)
    assert (lab.place(report), report.first.side) == (("prefill", None, "logits", 5), side)
    assert [cause.kind for cause in report.causes] == ["logit"]
    assert "token 2, which ends the text" in report.causes[0].evidence


def test_a_model_that_a_patch_returns_is_the_one_that_runs(lab):
    body = "import copy\nnew = copy.deepcopy(model)\nnew.model.norm.weight.data *= 2\nreturn new"
    assert lab.run(b={"patch": lab.patch(body)}, both=TORCH).first.tensor == "final_norm"
    assert lab.run(b={"patch": lab.patch("return model.lm_head.float()")}, both=TORCH).verdict == "agree"


@pytest.mark.parametrize(
    "body",
    [
        "return model, None",
        "return lambda ids: model(ids)",
        "model.generation_config.assistant_early_exit = 1",
    ],
)
def test_a_patch_that_cannot_be_followed_is_refused(lab, body):
    with pytest.raises((Refusal, NoVerdict), match="patch"):
        lab.run(b={"patch": lab.patch(body)}, both=TORCH, prompts=[(5, 6, 7, 5, 6, 7, 5, 6)])


def test_weights_under_a_compilers_prefix_and_weights_left_over_are_pointed_out(lab, model, copy):
    def rename(arrays):
        return {f"_orig_mod.{key}": value for key, value in arrays.items()} | {"lm_head.bias": np.ones(128)}

    said = notes(lab.run(on(model), on(rewrite_weights(copy(GENERATION), rename))), "weights")
    assert "`_orig_mod.`" in said and "lm_head.bias" in said


def test_a_large_part_that_never_ran_is_in_the_headline(lab, copy):
    def add_tower(arrays):
        return arrays | {key.replace("model.", "tower."): v for key, v in arrays.items() if "layers.0" in key}

    report = lab.run(b=TORCH, both=on(rewrite_weights(copy(GENERATION), add_tower)))
    assert report.verdict == "agree" and "(tower.layers) never ran" in report.summary


def test_a_model_whose_encoder_never_ran_gets_no_verdict(lab, tmp_path):
    import transformers

    sizes = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "vocab_size": 128}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.BartConfig(
        **sizes, encoder_ffn_dim=32, decoder_ffn_dim=32, tie_word_embeddings=False
    )
    transformers.BartForConditionalGeneration(config).save_pretrained(tmp_path)
    report = lab.run(b={"attention": "eager"}, both=on(tmp_path, **TORCH, model_class="BartForCausalLM"))
    assert report.verdict == "inconclusive" and "model.encoder.layers" in report.summary


def test_layers_that_the_config_leaves_out_are_in_the_headline(lab):
    report = lab.run(b=TORCH, both={"config.num_hidden_layers": 2})
    assert "(model.layers from 2 on) never ran" in report.summary


def test_a_tensor_that_transformers_passes_over_is_listed(lab, model, copy):
    folder = rewrite_weights(copy(GENERATION), lambda arrays: arrays | {"lm_head.bias": np.ones(128)})
    assert "lm_head.bias" in notes(lab.run(on(model), on(folder, **TORCH)), "weights")
