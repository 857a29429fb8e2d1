import numpy as np
import pytest
from PIL import Image

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.types import Media
from bisect_hooks.media import files
from tests.media import chirp, picture, save_picture, save_sound


def media(kind, path):
    return Media(kind, str(path), files.digest_of(path.read_bytes()))


def pixels(path):
    return np.asarray(files.image_of(media("image", path))).astype(int)


def test_a_photo_is_turned_as_its_tag_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert np.abs(pixels(tmp_path / "a.jpg") - np.asarray(picture())).max() < 8


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.webp", "RGB"), ("wrong.jpg", "RGB")])
def test_an_image_is_the_same_however_it_is_saved(tmp_path, name, mode):
    picture().convert(mode).save(tmp_path / name, "WEBP" if name.endswith("webp") else "PNG", lossless=True)
    assert (pixels(tmp_path / name) == np.asarray(picture())).all()


def test_grey_becomes_three_colours_at_either_depth(tmp_path):
    grey = np.asarray(picture().convert("L"))
    Image.fromarray(grey).save(tmp_path / "8.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16.png")
    assert (pixels(tmp_path / "8.png") == grey[..., None]).all()
    assert (pixels(tmp_path / "16.png") == grey[..., None]).all()


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert (pixels(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 44_100, 2), ("a.flac", 8000, 1), ("a.mp3", 48_000, 2)]
)
def test_a_sound_is_the_same_however_it_is_saved(tmp_path, name, rate, channels):
    samples = files.sound_of(media("audio", save_sound(tmp_path / name, rate, channels)), 16_000)
    assert len(samples) == 16_000
    assert np.abs(samples - chirp(16_000))[500:-500].max() < 0.05


def test_a_broken_or_oversized_file_is_refused_by_name(tmp_path, monkeypatch):
    image, sound = save_picture(tmp_path / "a.jpg").read_bytes(), save_sound(tmp_path / "a.wav").read_bytes()
    for decode, data in (
        (files.decode_image, image[:-300]),
        (files.decode_image, sound),
        (files.decode_sound, image),
    ):
        with pytest.raises(Refusal, match="^mine is broken"):
            decode(data, "mine")
    monkeypatch.setattr(files, "MAX_PIXELS", 1000)
    monkeypatch.setattr(files, "MAX_SAMPLES", 1000)
    for decode, data in ((files.decode_image, image), (files.decode_sound, sound)):
        with pytest.raises(Refusal, match="^mine is over the limit"):
            decode(data, "mine")


def test_a_file_that_changed_is_not_used(tmp_path):
    before = media("image", save_picture(tmp_path / "a.png"))
    save_picture(tmp_path / "a.png", seed=1)
    with pytest.raises(Refusal, match="has changed"):
        files.image_of(before)
