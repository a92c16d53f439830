"""Models: a recording suggests the rule, and runs of the model itself put it to the test."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from convcalc import limits
from convcalc.graph import Graph
from convcalc.solver import regions
from convcalc.solver.effort import Budget, Undecided
from convcalc.solver.exploring import Exploration
from convcalc.solver.regions import Box, Point
from convcalc.solver.trials import Trials

_USUAL_SIDES = (224, 256, 32, 28, 64, 128, 512, 384, 299, 1024)
_MOST_GUESSES = 16
_STEPS = (1, 2, 3, 4, 8, 16, 32, 64)


def working_size(trials: Trials) -> Point | None:
    """Each failed recording says what its own layers need, which gets the next one further."""
    frame = trials.frame
    point = frame.size
    for _ in range(_MOST_GUESSES):
        if trials.fits(point):
            return point
        region = []
        with suppress(Undecided):
            region = frame.explored(trials.graph(point), Budget(limits.SOLVE_STEPS, "")).region
        if not region:
            break
        point = regions.nearest_point(regions.main_box(region, frame.size), frame.size)
    return trials.first_fitting((side,) * len(point) for side in _USUAL_SIDES)


def confirm(trials: Trials, anchor: Point, exploration: Exploration, named: list[Point]) -> None:
    """Raises Undecided unless the model does at every size tried what its recording says."""
    graph, region = exploration.graph, exploration.region
    box = regions.main_box(region, anchor)
    others = regions.joined(regions.without(region, [box]))
    ends = [tuple(side.most or side.least for side in other) for other in others]
    named = [*named, *map(regions.corner, others), *ends]
    for point in dict.fromkeys([*named, *_probes(box, anchor)]):
        expected = any(regions.holds(part, point) for part in region)
        if trials.fits(point) != expected or (expected and not _alike(graph, trials.graph(point))):
            raise Undecided("the model's code computes with its input's size")


def _probes(box: Box, anchor: Point) -> Iterator[Point]:
    """Both sides of the least and greatest size of each axis, and other sizes that may work."""
    yield regions.corner(box)
    for axis, side in enumerate(box):
        ends = [
            side.least - 1,
            anchor[axis] + 1,
            *([side.most, side.most + 1] if side.most else []),
        ]
        yield from ((*anchor[:axis], size, *anchor[axis + 1 :]) for size in ends if size)
    yield from (tuple(size + step for size in anchor) for step in _STEPS)
    yield tuple(2 * size for size in anchor)


def _alike(a: Graph, b: Graph) -> bool:
    def layers(graph: Graph) -> list[Any]:
        return [(node.layer.name, node.args, node.sources) for node in graph.nodes]

    return layers(a) == layers(b) and a.output == b.output
