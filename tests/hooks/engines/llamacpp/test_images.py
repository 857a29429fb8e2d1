"""Images through libmtmd and a projector file."""

import pytest

from benchmarks.accuracy.local import LocalPool
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.errors import NoVerdict
from tests import ggufs
from tests.media import image_at
from tests.projectors import SIDE, make_projector, make_reader

pytestmark = pytest.mark.environment


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return make_reader(tmp_path_factory.mktemp("reader"))


@pytest.fixture(scope="module")
def local():
    with LocalPool() as pool:
        yield pool


@pytest.fixture
def run(local, reader, tmp_path):
    checkpoint, file = reader

    def run(type="F16", change=None, size=(SIDE, SIDE), **settings):
        if type:
            settings["mmproj"] = str(make_projector(checkpoint, tmp_path / "mmproj.gguf", type, change))
        media = (image_at(tmp_path / "picture.png", width=size[0], height=size[1]),) if size else ()
        a = Side("a", {"engine": "torch", "model": str(checkpoint), "dtype": "float32"})
        b, prompt = Side("b", ggufs.side(file, **settings)), Prompt(text="what is this", media=media)
        local.begin(None)
        return compare_in(local, Case(a, b, (prompt,), Options(steps=2)), confirming=False)

    return run


def places(report):
    return [(found.stage, found.layer, found.tensor, found.side) for found in report.findings]


@pytest.mark.parametrize("type", ["F16", "Q8_0"])
def test_a_healthy_projector_agrees_and_the_headline_says_what_was_not_seen(run, type):
    report = run(type)
    assert report.verdict == "agree", report.summary
    assert "B shows nothing inside model.vision_tower and model.multi_modal_projector" in report.summary
    assert "never ran" not in report.summary and not report.warnings


def test_a_wrong_tower_is_found_and_not_blamed_on_the_language_model(run):
    def spoil(conversion):
        conversion.tensors["v.blk.1.attn_out.weight"] = conversion.tensors["v.blk.1.attn_out.weight"].T

    assert places(run(change=spoil)) == [("prefill", None, "image_embeddings", "b")]


def test_a_wrong_language_model_is_not_blamed_on_the_tower(run):
    report = run(**{"config.attention.layer_norm_rms_epsilon": 1e-2})
    assert places(report)[0] == ("prefill", 0, "attn_norm", "b")
    assert "image_embeddings" not in [found.tensor for found in report.findings]


def test_its_own_resampling_is_told_and_is_no_fault(run):
    report = run(size=(200, 200))
    assert not report.findings, report.summary
    assert "resize the image in different ways" in report.warnings[0].message


def test_a_wrong_mean_does_not_pass_for_resampling(run):
    report = run(change=lambda c: c.metadata.update({"clip.vision.image_mean": [0.4] * 3}), size=(200, 200))
    assert (report.first.stage, report.first.tensor) == ("inputs", "pixel_values")


def test_an_image_that_it_pads_where_transformers_stretches_is_a_finding(run):
    first = run(size=(200, 120)).first
    assert first.stage == "inputs" and "only B's is padded" in first.shape


def test_without_an_image_the_headline_names_the_tower(run):
    report = run(size=None)
    assert report.verdict == "agree" and "vision_tower" in report.summary
    assert "B's vision tower never ran" in report.summary


def test_an_image_without_a_projector_file_is_refused(run):
    with pytest.raises(NoVerdict, match="Name it with mmproj="):
        run(type=None)
