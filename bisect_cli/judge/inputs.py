"""What two processors made of one file: how far apart it is, and what the arrays alone say of why."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from bisect_cli.judge.results import Cause

# Both are relative errors. The first allows for a spectrogram's sums in float32, on another processor.
EXACT = 1e-4
# Two libraries round a resized pixel to either side. This is two thirds of one level in 255, at every pixel.
ANOTHER_LIBRARY = 1e-2
_USUAL_SIZE = 0.5  # of a normalised value: a grey image, whose own are near 0, is not judged more finely
_SAMPLE = 60_000  # values that a fit looks at
_COLOURS = "RGB"
_MOST_TILES = 64
_BLOCKS = 4  # along each side of a plane


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """Infinite for another shape, or for values that are not finite."""
    if np.squeeze(a).shape != np.squeeze(b).shape:
        return np.inf
    a, b = (array.astype(np.float32).ravel() for array in (a, b))
    with np.errstate(all="ignore"):
        squares = [np.square(array).mean(dtype=np.float64) for array in (a - b, a)]
        error = np.sqrt(squares[0] / max(squares[1], _USUAL_SIZE**2))
    return float(error) if np.isfinite(error) else np.inf


def coarse(pixels: np.ndarray) -> np.ndarray:
    """The means of a few blocks of each colour's plane, which depend little on how an image was resampled."""
    for axis in (-2, -1):
        blocks = np.array_split(pixels, min(_BLOCKS, pixels.shape[axis]), axis)
        pixels = np.concatenate([block.mean(axis, keepdims=True) for block in blocks], axis)
    return pixels


def padded_alone(a: np.ndarray, b: np.ndarray) -> list[str]:
    """The side, if any, whose image has opposite edges of one colour that the other's lacks."""

    def flat_edges(pixels: np.ndarray) -> set[int]:
        is_image = pixels.ndim >= 3 and pixels.shape[-3] == len(_COLOURS)
        edges = {axis: pixels.take([0, -1], axis) for axis in (-2, -1) if is_image}
        return {axis for axis, edge in edges.items() if not np.ptp(edge, axis=(-2, -1)).any()}

    first, second = flat_edges(a), flat_edges(b)
    if first > second:
        return ["A"]
    return ["B"] if second > first else []


def causes_in_arrays(key: str, a: np.ndarray, b: np.ndarray, of_images: bool) -> list[Cause]:
    """A cause counts if it turns A's array into B's."""
    a, b = np.squeeze(a), np.squeeze(b)
    if a.shape != b.shape:
        return list(_other_shape(key, a, b, of_images))[:1]
    if a.dtype.kind != "f" or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return []
    tests = (_rearranged(key, a, b), _by_colour(key, a, b)) if of_images else ()
    return list(itertools.islice(itertools.chain(*tests, _as_a_whole(key, a, b)), 1))


def _other_shape(key: str, a: np.ndarray, b: np.ndarray, of_images: bool) -> Iterator[Cause]:
    if a.ndim == b.ndim >= 2 and sorted(a.shape) == sorted(b.shape):
        for axes in itertools.islice(itertools.permutations(range(a.ndim)), 120):
            if distance(a.transpose(axes), b) <= EXACT:
                yield Cause(
                    kind="layout", evidence=f"B's {key} is A's with its axes in the order {list(axes)}."
                )
    if of_images and min(a.ndim, b.ndim) >= 3 and a.shape[-3] == b.shape[-3] == len(_COLOURS):
        tiles = [array.size // int(np.prod(array.shape[-3:])) for array in (a, b)]
        sizes = [f"{array.shape[-1]} x {array.shape[-2]}" for array in (a, b)]
        if sizes[0] != sizes[1]:
            evidence = f"A brings the image to {sizes[0]} pixels, and B to {sizes[1]}."
            yield Cause(kind="resize", evidence=evidence, advice="Give both processors one size.")
        evidence = f"Of tiles of {sizes[0]} pixels, A makes {tiles[0]} and B {tiles[1]}."
        yield Cause(kind="tiles", evidence=evidence, advice="Let both processors cut the image alike.")


def _rearranged(key: str, a: np.ndarray, b: np.ndarray) -> Iterator[Cause]:
    if a.ndim < 3:
        return
    moves = {
        "mirrored": a[..., ::-1],
        "upside down": a[..., ::-1, :],
        "transposed": a.swapaxes(-1, -2),
        **{f"turned by {90 * turns} degrees": np.rot90(a, turns, (-2, -1)) for turns in (1, 2, 3)},
    }
    for name, moved in moves.items():
        if distance(moved, b) <= EXACT:
            yield Cause(kind="layout", evidence=f"B's {key} is A's, {name}.")
    if a.ndim == 4 and len(a) <= _MOST_TILES:
        places = {tile.tobytes(): number for number, tile in enumerate(a)}
        order = [places.get(tile.tobytes()) for tile in b]
        if None not in order:
            yield Cause(kind="tiles", evidence=f"B has A's tiles in the order {order}.")


def _by_colour(key: str, a: np.ndarray, b: np.ndarray) -> Iterator[Cause]:
    for first, second in zip(_colour_planes(a), _colour_planes(b)):
        for order in itertools.permutations(range(len(_COLOURS))):
            lines = [_line(first[source], second[place]) for place, source in enumerate(order)]
            if None in lines:
                continue
            if order == tuple(range(len(_COLOURS))):
                scales, shifts = ([round(line[part], 4) + 0.0 for line in lines if line] for part in (0, 1))
                yield Cause(
                    kind="normalization",
                    evidence=f"Colour by colour, B's {key} is A's times {scales}, plus {shifts}.",
                    advice="Check B's mean, its standard deviation, and that it divides by 255 once.",
                )
            yield Cause(
                kind="channels",
                evidence=f"B's {key} has A's colours in the order {''.join(_COLOURS[n] for n in order)}.",
                advice="Give B's model the colours as RGB.",
            )


def _colour_planes(array: np.ndarray) -> Iterator[np.ndarray]:
    """[colour, value], for each place where the colours may be: an axis, or either end of a flat patch."""
    count = len(_COLOURS)
    for axis in (axis for axis, size in enumerate(array.shape) if size == count):
        yield np.moveaxis(array, axis, 0).reshape(count, -1)
    if array.ndim == 2 and array.shape[1] % count == 0:
        yield array.reshape(len(array), count, -1).swapaxes(0, 1).reshape(count, -1)
        yield array.reshape(-1, count).T


def _as_a_whole(key: str, a: np.ndarray, b: np.ndarray) -> Iterator[Cause]:
    if line := _line(a.ravel(), b.ravel()):
        evidence = f"B's {key} is A's times {line[0]:.4g}, plus {round(line[1], 4) + 0.0:.4g}."
        yield Cause(kind="normalization", evidence=evidence, advice="Check how B scales the file's values.")


def _line(a: np.ndarray, b: np.ndarray) -> tuple[float, float] | None:
    """The scale and the shift that make `b` of `a`, apart from padding."""
    kept = np.flatnonzero((a != 0) | (b != 0))
    sample = kept[:: max(len(kept) // _SAMPLE, 1)]
    if len(np.unique(a[sample])) < 3 or not np.ptp(b[sample]):
        return None  # a line goes through any two points
    scale, shift = np.polyfit(a[sample].astype(np.float64), b[sample].astype(np.float64), 1)
    fits = all(
        np.abs(a[some] * scale + shift - b[some]).max() <= 10 * EXACT * np.ptp(b[sample])
        for some in (sample, kept)
    )
    return (float(scale), float(shift)) if fits else None
