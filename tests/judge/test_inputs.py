import numpy as np
import pytest

from bisect_cli.judge.inputs import ANOTHER_LIBRARY, causes_in_arrays, distance
from tests.media import picture

MEAN, STD = np.array([0.485, 0.456, 0.406])[:, None, None], np.array([0.229, 0.224, 0.225])[:, None, None]
RAW = np.stack([np.asarray(picture(seed=seed)).transpose(2, 0, 1) / 255 for seed in range(4)])
TILES = (RAW - MEAN) / STD


@pytest.mark.parametrize(
    ("b", "kind", "words"),
    [
        ((RAW[:, ::-1] - MEAN) / STD, "channels", "order BGR"),
        (RAW * 2 - 1, "normalization", "times [0.458, 0.448, 0.45]"),
        (TILES[..., ::-1], "layout", "mirrored"),
        (TILES.transpose(0, 2, 3, 1), "layout", "[0, 2, 3, 1]"),
        (TILES[[0, 2, 1, 3]], "tiles", "[0, 2, 1, 3]"),
        (TILES[:1], "tiles", "A makes 4 and B 1"),
        (TILES[..., :32, :32], "resize", "48 x 40 pixels, and B to 32 x 32"),
    ],
)
def test_a_cause_is_named_if_it_turns_a_s_array_into_b_s(b, kind, words):
    (cause,) = causes_in_arrays("pixel_values", TILES, b, of_images=True)
    assert cause.kind == kind and words in cause.evidence


def test_the_colours_are_found_in_flat_patches():
    (cause,) = causes_in_arrays("x", RAW.reshape(4, -1), RAW[:, ::-1].reshape(4, -1), of_images=True)
    assert cause.kind == "channels"


def test_noise_has_no_cause():
    noisy = TILES + np.random.default_rng(0).normal(0, 0.05, TILES.shape)
    assert causes_in_arrays("x", TILES, noisy, of_images=True) == []


def test_a_level_at_one_pixel_in_five_is_another_library_s_rounding():
    steps = np.random.default_rng(0).choice([-1, 0, 1], RAW.shape, p=[0.1, 0.8, 0.1]) / 255
    assert distance(TILES, TILES + steps / STD) < ANOTHER_LIBRARY / 1.5
