"""The stage `inputs`: the sides' processors are compared before their models."""

import shutil
import zipfile
from dataclasses import replace

import pytest
import transformers

from bisect_cli.bundle.read import open_case
from bisect_cli.bundle.write import Bundler
from bisect_cli.case.build import Arguments
from bisect_cli.case.media import read_media
from bisect_cli.case.prompts import as_chat
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.errors import CaseError, NoVerdict
from bisect_cli.explain.input_causes import Maker, causes_by_trial
from bisect_cli.explain.inputs import compare_inputs
from bisect_cli.judge.recorded import Line
from bisect_cli.progress import silent
from bisect_cli.recording.passes import Passes
from bisect_cli.recording.requests import composite_for, work_for
from bisect_cli.recording.sources import Sources
from bisect_cli.report.views import outputs
from bisect_cli.report.views.answer import headline
from bisect_cli.report.views.html import to_html
from bisect_hooks.core.processed import FED_RATE
from bisect_hooks.engines.torch.processor import Processor
from tests.media import (
    TEMPLATE,
    WORDS,
    make_image_reader,
    save_picture,
    save_sound,
    with_processor,
    word_tokenizer,
)

READER = {"engine": "torch", "model_class": "architectures"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_image_reader(tmp_path_factory.mktemp("reader"))


@pytest.fixture(scope="module")
def prompt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return Prompt(text="what is this", media=(read_media("image", save_picture(folder / "cat.png"), folder),))


def run(lab, model, other, prompt, **options):
    a, b = ({"engine": "torch", "model": str(folder)} for folder in (model, other))
    return lab.run(a, b, prompts=[prompt], steps=2, **options)


def words(ids):
    return " ".join(WORDS[token] for token in ids)


def test_a_text_gets_the_placeholder_that_it_lacks(model, prompt):
    processor, image = Processor(model, False), "<boi> <soft> <soft> <soft> <soft> <eoi>"
    for asked, expected in (
        (prompt, f"<s> {image} what is this"),
        (replace(prompt, text="what <boi> is"), f"<s> what {image} is"),
        (as_chat([prompt])[0], f"<s> user {image} what is this model"),
    ):
        assert words(processor.encode(composite_for(asked))) == expected


def test_what_goes_along_the_tokens_fits_another_side_s_ids(model, prompt):
    ids = (4, 6, 6, 6, 6, 5, 7, 8, 9, 11, 11)  # no start token, and two more at the end
    made = Processor(model, False).inputs(work_for([prompt], [ids], 1).requests[0], 0)
    assert made["token_type_ids"].tolist() == [[int(token == 6) for token in ids]]
    assert made["pixel_values"].shape == (1, 3, 32, 32)


def test_a_pair_has_its_token_types(tmp_path):
    word_tokenizer(model_input_names=["input_ids", "token_type_ids"]).save_pretrained(tmp_path)
    processor, pair = Processor(tmp_path, False), Prompt(text="what", pair="is this")
    ids = processor.encode(composite_for(pair))
    assert words(ids) == "<s> what </s> is this"
    assert processor.inputs(work_for([pair], [ids], 1).requests[0], 0)["token_type_ids"].tolist() == [
        [0, 0, 0, 1, 1]
    ]


@pytest.mark.parametrize(
    ("change", "tensor", "kinds", "said"),
    [
        (
            {"image_mean": [0.485, 0.456, 0.406], "image_seq_length": 9},
            "pixel_values",
            ["normalization"],
            "0.485",
        ),
        ({"resample": 0}, "pixel_values", ["resize"], "0 (nearest) on B"),
        (
            {"size": {"height": 64, "width": 64}, "do_rescale": False},
            "pixel_values",
            ["normalization", "resize"],
            "rescale",
        ),
        (
            {"whole": {"image_seq_length": 3}},
            "placeholders",
            ["placeholders"] * 2,
            "A makes 4 placeholder tokens and B 3",
        ),
    ],
)
def test_another_processor_is_found_with_its_cause(lab, model, prompt, tmp_path, change, tensor, kinds, said):
    lab.pool.begin(None)
    folders = {"a": model, "b": with_processor(model, tmp_path / "b", **change)}
    sides = [Side(name, {**READER, "model": str(folder)}) for name, folder in folders.items()]
    passes = Passes(*map(Sources(lab.pool).add, sides), Case(*sides, (prompt,)), silent)
    passes.prepare()
    (fault,) = compare_inputs(passes, Options()).faults
    assert (fault.finding.stage, fault.finding.tensor) == ("inputs", tensor)
    assert [cause.kind for cause in fault.finding.causes] == kinds
    assert said in fault.finding.causes[0].evidence


def test_the_report_has_both_answers_and_says_that_no_layer_was_compared(lab, model, prompt, tmp_path):
    prompt = replace(prompt, unapplied=("temperature",))
    report = run(lab, model, with_processor(model, tmp_path / "b", do_normalize=False), prompt)
    assert (report.verdict, report.first.stage) == ("diverge", "inputs")
    assert "applied on neither side: temperature" in report.not_checked[1].message
    assert "before the model" in headline(report) and "not compared" in report.not_checked[0].message
    assert outputs.prompt(report.requests[0]) == "[cat.png] <s><boi><soft> x4 <eoi>whatisthis"
    assert report.requests[0].a.tokens and report.requests[0].b.tokens and report.impact.kl > 0


def test_a_trace_s_inputs_are_compared_and_its_image_is_taken_only_unchanged(lab, model, tmp_path):
    cat = read_media("image", save_picture(tmp_path / "cat.png"), tmp_path)
    assert run(lab, model, model, Prompt(text="what", media=(cat,))).verdict == "agree"
    trace = shutil.copytree(lab.pool.watched["b"].path, tmp_path / "a.trace")
    b = {"engine": "torch", "model": str(with_processor(model, tmp_path / "b", resample=0))}
    (cause,) = lab.run(trace, b, prompts=(), steps=2).causes
    assert cause.kind == "resize" and "2 (bilinear)" in cause.evidence

    moved = read_media("image", (tmp_path / "cat.png").rename(tmp_path / "moved.png"), tmp_path)
    save_picture(tmp_path / "cat.png", seed=1)
    with pytest.raises(CaseError, match="Give that file with --image"):
        lab.run(trace, b, prompts=(), steps=2)
    same = {"engine": "torch", "model": str(model)}
    assert lab.run(trace, same, prompts=[Prompt(text="", media=(moved,))], steps=2).verdict == "agree"


def test_a_setting_that_changes_nothing_is_no_fault(lab, model, prompt, tmp_path):
    assert (
        run(lab, model, with_processor(model, tmp_path / "b", do_convert_rgb=False), prompt).verdict
        == "agree"
    )


def test_a_sound_at_the_wrong_rate_is_found_by_trying_it(tmp_path):
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(tmp_path)
    asked = Prompt(
        text="", media=(read_media("audio", save_sound(tmp_path / "a.wav", 44_100, 2, 3), tmp_path),)
    )

    class Side:
        live, recording = True, None

        def __init__(self, **faults):
            self.runner, self.faults, self.processor = self, faults, Processor(tmp_path, False)

        def process(self, prompt, changes, whole):
            return self.processor.process(prompt, self.faults | changes)

    line = Line(0, 0, 0, (0,))
    a, b = Maker("A", Side(), line, asked), Maker("B", Side(**{FED_RATE: 44_100}), line, asked)
    (cause,) = causes_by_trial(a, b, "input_features")
    assert cause.kind == "sample_rate" and "44,100 Hz" in cause.evidence
    assert "lasts 3 s" in a.own.notes[0]


def test_an_engine_that_reads_ids_alone_never_drops_the_image(lab, model, prompt):
    with pytest.raises(NoVerdict, match="jax engine takes no images"):
        lab.run({"engine": "torch"}, {"engine": "jax"}, {"model": str(model)}, prompts=[prompt])


def test_a_bundle_holds_its_image_and_can_name_no_other(lab, model, prompt, tmp_path):
    other, asked = with_processor(model, tmp_path / "b", resample=0), as_chat([prompt])[0]
    sides = (lab.side(name, {"engine": "torch", "model": str(m)}) for name, m in (("a", model), ("b", other)))
    (tmp_path / "bug.zip").write_bytes(Bundler().pack(Case(*sides, (asked,)), run(lab, model, other, asked)))
    (again,) = open_case(Arguments(tmp_path / "bug.zip"))[0].prompts
    assert (again.messages, again.media[0].digest) == (asked.messages, asked.media[0].digest)
    assert again.media[0].path != asked.media[0].path

    with zipfile.ZipFile(tmp_path / "bug.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for old, new in (
        (b'"media/', b'"../media/'),
        (b'"type": "image"', b'"type": "image", "url": "../cat.png"'),
    ):
        with zipfile.ZipFile(tmp_path / "edited.zip", "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data.replace(old, new))
        with pytest.raises(CaseError, match="not as --bundle writes it"):
            open_case(Arguments(tmp_path / "edited.zip"))


def test_a_fault_in_the_tower_is_shown_on_its_patches(lab, model, prompt):
    patch = lab.patch("""
        def spoil(module, args, output):
            output[:, [6, 13]] += 1
        next(m for n, m in model.named_modules() if n.endswith("encoder.layers.1.mlp.fc2")).register_forward_hook(spoil)
    """)
    report = lab.run(
        b={"patch": patch}, both={"engine": "torch", "model": str(model)}, prompts=[prompt], steps=2
    )
    patches = report.first.patches
    assert (patches.rows, patches.columns, patches.extra) == (4, 4, 0)
    assert [place for place, ratio in enumerate(patches.tiles[0].ratios) if ratio > 1] == [6, 13]
    page = to_html(report)
    assert '<path class="over" d="M2 1h1v1h-1zM1 3h1v1h-1z"/>' in page
    assert f'href="data:image/jpeg;base64,{patches.tiles[0].picture}"' in page


def test_a_processor_that_also_reads_videos_needs_no_torchvision(tmp_path, prompt):
    marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    word_tokenizer(extra_special_tokens=marks).save_pretrained(tmp_path)
    transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64).save_pretrained(tmp_path)
    (tmp_path / "processor_config.json").write_text('{"processor_class": "Qwen2VLProcessor"}')
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("<boi>", "".join(marks)))
    made = Processor(tmp_path, False).process(composite_for(prompt), {})
    start, pad, end = range(len(WORDS), len(WORDS) + 3)
    assert made.ids == (1, start, *[pad] * 30, end, 7, 8, 9)
    assert made.arrays["image_grid_thw"].tolist() == [[1, 10, 12]]


def test_a_classifier_s_labels_are_shown_and_it_takes_one_image_and_no_text(lab, prompt, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, num_labels=3, **sizes)
    )
    for name, mean in (("a", 0.5), ("b", 0.2)):
        model.save_pretrained(tmp_path / name)
        transformers.ViTImageProcessorPil(size=32, image_mean=[mean] * 3).save_pretrained(tmp_path / name)
    report = run(lab, tmp_path / "a", tmp_path / "b", replace(prompt, text=""))
    assert (report.output, report.causes[0].kind) == ("label", "normalization")
    assert report.requests[0].b.text.startswith("LABEL_") and report.impact.kl > 0
    for asked, message in (
        (prompt, "no text"),
        (Prompt(text="", media=prompt.media * 2), "one file at a time"),
    ):
        with pytest.raises(NoVerdict, match=message):
            run(lab, tmp_path / "a", tmp_path / "b", asked)


def test_sides_do_not_agree_if_an_input_that_one_lacks_changes_the_output(
    lab, model, prompt, tmp_path, monkeypatch
):
    other, make = with_processor(model, tmp_path / "b"), Processor._with_media

    def without_token_types(self, *arguments):  # as another release of the processor may
        made = make(self, *arguments)
        if self._path != other:
            return made
        return replace(made, arrays={"pixel_values": made.arrays["pixel_values"]}, by_token=())

    monkeypatch.setattr(Processor, "_with_media", without_token_types)
    report = run(lab, model, other, prompt)
    assert report.verdict == "inconclusive" and "not given the same token_type_ids" in report.summary
    assert run(lab, model, other, prompt, ignore=("inputs",)).verdict == "agree"
