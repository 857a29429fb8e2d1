"""What was compared of the towers, and what was not."""

from __future__ import annotations

from collections.abc import Iterator

from bisect_cli.judge.results import Note
from bisect_cli.judge.towers import TowerEvidence, place_of_point
from bisect_cli.report.model import Coverage


def tower_coverage(coverage: Coverage, towers: TowerEvidence) -> Coverage:
    """The decoder's coverage, with that of the towers."""
    stacks: dict[str, set[int]] = {}
    for point in towers.compared.values():
        if point.layer is not None and point.unit and point.unit.endswith(f".{point.layer}"):
            stacks.setdefault(place_of_point(point)[0], set()).add(point.layer)
    update = {
        "towers": {stack: len(layers) for stack, layers in stacks.items()},
        "compared": coverage.compared + len(towers.compared),
        "weights": coverage.weights + towers.weights,
    }
    return coverage.model_copy(update=update)


def tower_notes(towers: TowerEvidence, live: bool) -> Iterator[Note]:
    rerun = "--rows all" if live else None
    if towers.other_tiles:
        message = "Of the image's tiles, a few were checked in full, and the rest only between the sides."
        yield Note(kind="rows", message=message, rerun_with=rerun)
    elif towers.sampled:
        message = (
            "Inside a tower's layers, a sample of rows was checked. Each layer's output was checked in all."
        )
        yield Note(kind="rows", message=message, rerun_with=rerun)
