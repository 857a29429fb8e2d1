"""Lays the rows of a tower's faulty tensor on the patches of the image that the model was given."""

from __future__ import annotations

import base64
import io
import math

import numpy as np
from PIL import Image

from bisect_cli.judge.recorded import Line
from bisect_cli.judge.results import MOST_PATCHES, MOST_TILES, Patches, Tile
from bisect_cli.judge.towers import Measurement
from bisect_hooks.core.processed import recorded_inputs
from bisect_hooks.core.towers import INPUTS, tower_site
from bisect_hooks.core.trace import Trace

THUMBNAIL = 256  # pixels
_MOST_EXTRA = 8  # rows of a tile that are no patch: a class token, and registers
_FIRST_POINTS = 6  # among which is the one that cuts the image into patches
_LARGEST_RATIO = 1e6

Grid = tuple[int, int]  # patches down and across


def patches_of(trace: Trace, line: Line, measured: Measurement) -> Patches | None:
    """None where the rows are not one for each patch, or the processor itself cuts the image into patches."""
    pixels = _pixels(trace, line)
    if pixels is None or (cut := _first_grid(trace, line, pixels)) is None:
        return None
    each, rest = divmod(int(measured.positions.max()) + 1, len(pixels))
    if rest or (grid := _grid_of(each, cut)) is None or math.prod(grid) > MOST_PATCHES:
        return None
    with np.errstate(all="ignore"):
        known = np.minimum(measured.errors / measured.allowances, _LARGEST_RATIO)
    ratios = np.full(len(pixels) * each, np.nan)
    ratios[measured.positions] = known
    extra = each - math.prod(grid)
    ratios = ratios.reshape(len(pixels), each)[:, extra:]
    over = (ratios > 1).sum(1)
    judged = [tile for tile in np.argsort(-over, kind="stable").tolist() if not np.isnan(ratios[tile]).all()]
    tiles = [
        Tile(
            number=tile,
            picture=_thumbnail(pixels[tile], pixels.min(), pixels.max()),
            ratios=[float(f"{ratio:.3g}") for ratio in ratios[tile]],
        )
        for tile in sorted(judged[:MOST_TILES])
    ]
    return Patches(rows=grid[0], columns=grid[1], extra=extra, of_tiles=len(pixels), tiles=tiles)


def _pixels(trace: Trace, line: Line) -> np.ndarray | None:
    """[tile, colour, row, column]"""
    pixels = recorded_inputs(trace, line.request, line.sequence).get("pixel_values")
    if pixels is None or pixels.ndim < 4 or pixels.shape[-3] not in (1, 3) or not np.isfinite(pixels).all():
        return None
    return pixels.reshape(-1, *pixels.shape[-3:])


def _first_grid(trace: Trace, line: Line, pixels: np.ndarray) -> Grid | None:
    """Of the first point with a row for each square of several pixels."""
    height, width = pixels.shape[-2:]
    names = [name for name in trace.points(line.request, line.sequence) if not name.startswith(INPUTS)]
    for name in [name for name in names if ":input" not in name][:_FIRST_POINTS]:
        pieces = trace.pieces(tower_site(line.request, line.sequence, name))
        count = max((int(piece.positions.max(initial=0)) + 1 for piece in pieces), default=0)
        for side in range(2, min(height, width) // 2 + 1):
            if len(pixels) * (height // side) * (width // side) == count:
                return height // side, width // side
    return None


def _grid_of(count: int, cut: Grid) -> Grid | None:
    """The patches as they were cut, or as squares of them were later pooled."""
    if 0 <= count - math.prod(cut) <= _MOST_EXTRA:
        return cut
    for side in range(2, min(cut) // 2 + 1):
        if not (cut[0] % side or cut[1] % side) and math.prod(cut) == count * side * side:
            return cut[0] // side, cut[1] // side
    return None


def _thumbnail(tile: np.ndarray, low: float, high: float) -> str:
    levels = (255 * (tile.astype(np.float32) - low) / (high - low or 1)).astype(np.uint8)
    image = Image.fromarray(np.broadcast_to(levels, (3, *levels.shape[1:])).transpose(1, 2, 0))
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file := io.BytesIO(), "JPEG")
    return base64.b64encode(file.getvalue()).decode()
