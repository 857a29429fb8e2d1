"""Encoders, encoder-decoders and models that read images. The benchmark has more types."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from benchmarks.accuracy.context import Context
from benchmarks.accuracy.tower_models import prompt_for, tower_model
from bisect_cli.case.types import Prompt
from bisect_cli.compare_encoders import AT_ONCE
from bisect_cli.errors import NoVerdict
from bisect_cli.recording.requests import work_for
from bisect_cli.referee import towers
from bisect_cli.report.views import answer
from bisect_hooks.core.manifest import UNWATCHED_FOLDER
from bisect_hooks.core.recording import Job
from bisect_hooks.core.types import UNWATCHED
from bisect_hooks.engines.torch.towers import watcher
from tests.media import word_tokenizer

FLOAT32 = {"dtype": "float32"}
TEXTS = [Prompt(token_ids=ids, batch="one") for ids in ((5, 9, 33, 17, 8), (7, 21), (40, 11, 12))]


@pytest.fixture(scope="module")
def context(lab):
    return Context(lab.folder)


@pytest.fixture
def run(lab, context):
    def run(model_type, b=None, a=FLOAT32, prompts=None, **options):
        both = {"engine": "torch", "model": tower_model(context, model_type)}
        return lab.run(a, b, both, prompts or [prompt_for(context, model_type)], **{"steps": 3, **options})

    return run


def spoilt(context, path, how="scale", size=0.05):
    return {"patch": context.patch("spoil", "tower_faults", path=path, how=how, size=size)}


def blamed(report):
    return [(found.module, found.side, [cause.kind for cause in found.causes]) for found in report.findings]


def with_pooling(context, folder, mode="mean", normalize=True):
    shutil.copytree(tower_model(context, "xlm-roberta"), folder)
    kinds = [("", "Transformer"), ("1_Pooling", "Pooling"), *[("2_Normalize", "Normalize")] * normalize]
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    key = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token"}[mode]
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({key: True}))
    return {"engine": "torch", "model": str(folder)}


@pytest.mark.parametrize("model_type", ["bert", "vit", "siglip", "t5", "bart", "llava", "gemma3"])
def test_a_healthy_model_agrees_in_half_precision_with_its_towers_checked(run, model_type):
    report = run(model_type, {"dtype": "bfloat16"})
    assert report.summary.startswith("AGREES: "), report.summary
    assert report.coverage.referee == "transformers in float32"
    assert list(report.coverage.towers.values()) == [4]


@pytest.mark.parametrize(
    ("model_type", "path", "layer"),
    [
        ("bert", "bert.encoder.layer.2.attention.self.key", 2),
        ("bert", "bert.pooler.dense", None),
        ("bart", "model.encoder.layers.1.fc1", 1),
        ("bart", "model.decoder.layers.1.encoder_attn.k_proj", 1),
        ("bart", "model.decoder.layers.2.encoder_attn.out_proj", 2),
        ("llava", "model.vision_tower.encoder.layers.1.mlp.fc2", 1),
        ("llava", "model.multi_modal_projector.linear_2", None),
    ],
)
def test_a_fault_is_put_on_its_module_alone(run, context, model_type, path, layer):
    report = run(model_type, spoilt(context, path))
    assert blamed(report) == [(path, "b", ["scale"])]
    assert report.first.layer == layer


def test_a_fault_in_a_is_put_on_a_and_one_that_both_have_is_in_the_headline(run, context):
    fault = spoilt(context, "vit.layers.1.layernorm_before")
    assert blamed(run("vit", FLOAT32, a=fault)) == [("vit.layers.1.layernorm_before", "a", ["scale"])]
    report = run("vit", fault | {"attention": "eager"}, a=fault)
    assert report.summary.startswith("AGREES, but A and B make the same error")


def test_an_encoder_that_is_zeroed_is_a_fault_of_its_first_weight(run, lab):
    patch = lab.patch("for parameter in model.model.encoder.parameters():\n    parameter.zero_()")
    first = run("whisper", {"patch": patch}, steps=2).first
    assert (first.stage, first.module, first.side) == ("weights", "model.encoder.conv1", "b")


def test_a_number_of_a_towers_module_is_named(run, lab):
    report = run("bert", {"patch": lab.patch("model.bert.encoder.layer[1].attention.self.scaling *= 1.5")})
    assert blamed(report) == [("bert.encoder.layer.1.attention.self", "b", ["scale", "config"])]


def test_an_image_that_is_merged_in_the_wrong_order_is_the_fault_of_the_module_that_merges(run, lab):
    body = """
        import torch
        def flip(module, args, kwargs):
            embeds = kwargs["inputs_embeds"]
            if embeds.shape[1] > 8:
                kwargs["inputs_embeds"] = torch.cat([embeds[:, :8].flip(1), embeds[:, 8:]], 1)
            return args, kwargs
        model.model.language_model.register_forward_pre_hook(flip, with_kwargs=True)
    """
    assert [found.module for found in run("llava", {"patch": lab.patch(body)}).findings] == ["model"]


def test_a_cross_attentions_cache_that_loses_entries_is_found_when_it_is_first_read(run, lab):
    body = """
        def cut(module, args, kwargs, output):
            entry = output.past_key_values.cross_attention_cache.layers[1]
            entry.keys, entry.values = entry.keys[:, :, -4:], entry.values[:, :, -4:]
        def unmask(module, args, kwargs):
            return args, kwargs | {"attention_mask": None}
        model.model.decoder.layers[1].encoder_attn.register_forward_pre_hook(unmask, with_kwargs=True)
        model.register_forward_hook(cut, with_kwargs=True)
    """
    report = run("bart", {"patch": lab.patch(body)})
    assert blamed(report) == [("model.decoder.layers.1.encoder_attn", "b", ["cache"])]
    assert (report.first.stage, report.first.position) == ("decode", 1)


def test_an_encoder_decoder_is_checked_against_itself_and_in_a_batch(run):
    assert run("t5", FLOAT32).verdict == "agree"
    report = run("t5", {"attention": "eager"}, prompts=TEXTS)
    assert report.summary.startswith("AGREES: "), report.summary
    assert [request.token_ids for request in report.requests] == [list(text.token_ids) for text in TEXTS]


def test_a_padded_batch_is_checked_against_each_text_alone(run, lab):
    assert "padded batches and each text alone" in run("bert", FLOAT32, prompts=TEXTS).summary
    unmasked = (
        "model.register_forward_pre_hook(lambda _, a, k: (a, k | {'attention_mask': None}), with_kwargs=True)"
    )
    both = {"patch": lab.patch(unmasked)}
    first = run("bert", both, a=both, prompts=TEXTS).first
    assert (first.request, first.module, first.side) == (1, "bert.encoder.layer.0.attention.self", "b")


@pytest.mark.parametrize(
    ("change", "module"), [({"mode": "cls"}, "pooling"), ({"normalize": False}, "output")]
)
def test_another_pooling_is_found_and_measured_by_cosine(lab, context, tmp_path, change, module):
    a, b = with_pooling(context, tmp_path / "a"), with_pooling(context, tmp_path / "b", **change)
    report = lab.run(a, b, prompts=[replace(text, batch=None) for text in TEXTS])
    assert (report.output, report.first.module, report.first.side) == ("embedding", module, "b")
    assert (report.impact.cosine < 0.999) == (module == "pooling")
    assert "--steps was passed over" in " ".join(note.message for note in report.not_checked)


def test_a_classifiers_impact_is_its_label(run, lab):
    report = run(
        "bert", {"patch": lab.patch("model.classifier.register_forward_hook(lambda _, a, out: -out)")}
    )
    assert (report.output, report.impact.top1_agreement) == ("label", 0)
    assert report.requests[0].a.text[:7] != report.requests[0].b.text[:7]
    assert answer.headline(report) == "DIVERGES: B gives another label"


def test_a_fault_in_a_tile_that_was_left_out_brings_a_closer_look(run, lab, context, monkeypatch):
    monkeypatch.setattr(watcher, "MOST_TILED_ROWS", 40)
    monkeypatch.setattr(watcher, "LEAST_TILE", 8)
    one = prompt_for(context, "gemma3")
    prompts = [replace(one, text="<boi> <boi> <boi> <boi> what", media=one.media * 4)]
    healthy = run("gemma3", {"dtype": "bfloat16"}, prompts=prompts)
    assert healthy.verdict == "agree" and "tiles" in healthy.not_checked[0].message
    body = """
        def third(module, args, output):
            output[2] *= 1.5
        model.model.vision_tower.encoder.layers[1].mlp.fc1.register_forward_hook(third)
    """
    report = run("gemma3", {"patch": lab.patch(body)}, prompts=prompts)
    assert (report.first.module, report.first.position) == ("model.vision_tower.encoder.layers.1.mlp.fc1", 32)


def test_of_many_requests_the_weights_are_checked_once_and_a_fault_keeps_its_layers(run, lab, monkeypatch):
    check = Mock(wraps=towers.check_tower_weights)
    monkeypatch.setattr(towers, "check_tower_weights", check)
    body = """
        for layer in model.bert.encoder.layer:
            layer.output.dense.register_forward_hook(lambda _, args, out: out * 1.1)
    """
    prompts = [Prompt(token_ids=(5, 9, 10 + number)) for number in range(AT_ONCE + 1)]
    report = run("bert", {"patch": lab.patch(body)}, prompts=prompts)
    assert report.first.layers == list(range(report.coverage.towers["bert.encoder.layer"])) != [0]
    assert check.call_count == 1


def test_a_recording_of_a_tower_is_judged_without_its_image(lab, context, tmp_path):
    image = prompt_for(context, "vit").media[0]
    prompts = [Prompt(text="", media=(replace(image, path=shutil.copy(image.path, tmp_path)),))]
    model = {"engine": "torch", "model": tower_model(context, "vit")}
    job = Job(work_for(prompts, [(0,)], 1).requests)
    sides = lab.side("a", model), lab.side("b", model | spoilt(context, "classifier"))
    traces = [shutil.copytree(lab.pool.runner(side).record(job).path, tmp_path / side.name) for side in sides]
    Path(prompts[0].media[0].path).unlink()
    assert blamed(lab.run(*traces, prompts=())) == [("classifier", "b", ["scale"])]


@pytest.mark.parametrize(
    ("model_type", "prompt", "message"),
    [
        ("vit", Prompt(token_ids=(1, 2)), "reads no text. Give it --image FILE alone"),
        ("whisper", Prompt(token_ids=(1, 2)), r"reads no text. Give it --audio FILE\."),
        ("bert", Prompt(token_ids=(5,) * 600), "does not fit the 512 positions"),
    ],
)
def test_an_input_that_the_model_cannot_take_is_refused(run, model_type, prompt, message):
    with pytest.raises(NoVerdict, match=message):
        run(model_type, {"dtype": "bfloat16"}, prompts=[prompt])


@pytest.mark.parametrize(
    ("model_type", "path", "pattern"),
    [
        ("bert", "bert.encoder.layer.1.attention.self.key", "1.attention.self.key"),
        ("llava", "model.vision_tower.encoder.layers.1.mlp.fc2", "model.vision_tower.*.fc2"),
    ],
)
def test_a_towers_point_can_be_ignored_or_required_and_the_headline_says_so(
    run, context, model_type, path, pattern
):
    report = run(model_type, spoilt(context, path), ignore=(pattern,))
    assert report.verdict == "agree" and report.summary.endswith("apart from what is ignored")
    assert f"Ignored as asked: {pattern}." in [note.message for note in report.not_checked]
    assert run(model_type, {"dtype": "bfloat16"}, require=(pattern,)).verdict == "agree"


def test_under_a_fixed_tolerance_an_ignored_point_hides_no_later_one(run, lab):
    body = """
        model.bert.encoder.layer[0].intermediate.register_forward_hook(lambda _, a, out: out * 1.001)
        model.classifier.register_forward_hook(lambda _, a, out: out * 1.1)
    """
    report = run("bert", {"patch": lab.patch(body)}, ignore=("*.layer.0.*",), threshold=5e-4)
    assert report.verdict == "diverge" and ".layer.0." not in report.first.module


def copy_of_bert(context, folder, **config):
    shutil.copytree(tower_model(context, "bert"), folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return {"engine": "torch", "model": str(folder)}


def test_a_classifier_whose_labels_are_swapped_diverges(lab, context, tmp_path):
    a = copy_of_bert(context, tmp_path / "a", id2label={"0": "bad", "1": "good"})
    b = copy_of_bert(context, tmp_path / "b", id2label={"0": "good", "1": "bad"})
    report = lab.run(a, b)
    assert answer.headline(report) == "DIVERGES: the sides have their labels in another order"
    assert report.causes[0].evidence == "Label 0 is bad on A and good on B."


def test_a_side_that_is_given_no_token_types_does_not_agree(lab, context, tmp_path):
    a, b = copy_of_bert(context, tmp_path / "a"), copy_of_bert(context, tmp_path / "b")
    word_tokenizer(model_input_names=["input_ids", "token_type_ids"]).save_pretrained(a["model"])
    word_tokenizer(model_input_names=["input_ids"]).save_pretrained(b["model"])
    pair = [Prompt(text="what", pair="is this")]
    report = lab.run(a, b, prompts=pair, max_kl=10)
    assert report.verdict == "inconclusive" and "not given the same token_type_ids" in report.summary
    assert lab.run(a, b, prompts=pair, max_kl=10, ignore=("inputs",)).summary.endswith("what is ignored")


def test_a_recorded_encoder_is_held_to_its_unwatched_run(lab, context, tmp_path):
    model = {"engine": "torch", "model": tower_model(context, "bert")}
    requests = work_for([Prompt(token_ids=(5, 9, 33))], [(5, 9, 33)], 1).requests
    watched = lab.pool.runner(lab.side("b", model)).record(Job(requests))
    trace = shutil.copytree(watched.path, tmp_path / "b")
    deployed = lab.pool.runner(lab.side("b", model | spoilt(context, "classifier")))
    shutil.copytree(deployed.record(Job(requests, UNWATCHED)).path, trace / UNWATCHED_FOLDER)
    report = lab.run(model, trace, prompts=())
    assert (report.verdict, report.first.side, report.warnings[0].kind) == ("diverge", "b", "watching")


def test_an_encoder_decoder_that_speculates_is_refused(run):
    with pytest.raises(NoVerdict, match="Leave out prompt_lookup"):
        run("bart", {"prompt_lookup": 2})


@pytest.mark.parametrize(
    ("model_type", "path"),
    [
        ("bert", "bert.encoder.layer.1.attention.self.key"),
        ("bart", "model.decoder.layers.1.encoder_attn.k_proj"),
        ("llava", "model.vision_tower.encoder.layers.1.mlp.fc2"),
    ],
)
def test_a_quantised_tower_is_held_to_its_own_weights(run, context, tmp_path, model_type, path):
    import transformers

    # On some CPUs bitsandbytes takes only matrices of whole blocks, which a head of two classes is not.
    source, folder = tower_model(context, model_type, mlp_width=128), tmp_path / "nf4"
    a = {**FLOAT32, "model": source}
    shutil.copytree(source, folder)
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["classifier", "lm_head"]
    )
    kind.from_pretrained(source, quantization_config=nf4, device_map="cpu").save_pretrained(folder)
    report = run(model_type, {"model": str(folder)}, a, max_kl=10)
    assert report.summary.startswith("AGREES: "), report.summary
    report = run(model_type, {"model": str(folder), **spoilt(context, path, size=0.1)}, a, max_kl=10)
    assert [found.module for found in report.findings] == [path]
