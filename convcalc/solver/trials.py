"""The network tried at single sizes. A model is recorded anew for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from convcalc import limits
from convcalc.analysis.network import Network
from convcalc.graph import Graph
from convcalc.solver import regions
from convcalc.solver.effort import Budget, Undecided
from convcalc.solver.frame import Frame
from convcalc.solver.regions import Box, Point
from convcalc.solver.shape_pass import ShapePass
from convcalc.sources.origin import Origin, Overrides


class Trials:
    def __init__(self, origin: Origin, overrides: Overrides, graph: Graph, frame: Frame) -> None:
        self.origin, self.overrides, self.frame = origin, overrides, frame
        self.first = graph
        self.tried: dict[Point, bool] = {}
        self._recorded = {frame.size: graph}

    def graph(self, point: Point) -> Graph:
        if not self.first.frozen:
            return self.first._replace(input=self.frame.at(point))
        if point not in self._recorded:
            overrides = self.overrides._replace(input=self.frame.at(point), size=None)
            self._recorded[point] = self.origin.graph(overrides)
        return self._recorded[point]

    def fits(self, point: Point) -> bool:
        if point not in self.tried:
            self.tried[point] = self.frame.fits(self.graph(point), point)
        return self.tried[point]

    def first_fitting(self, points: Iterable[Point]) -> Point | None:
        return next(filter(self.fits, points), None)

    def network(self, point: Point) -> Network:
        graph = self.graph(point)._replace(layout=self.frame.layout)
        network = Network(graph, self.frame.at(point))
        self.tried[point] = network.rejection is None
        return network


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
            region = frame.shape_pass(trials.graph(point), Budget(limits.SOLVE_STEPS, "")).region
        if not region:
            break
        point = regions.nearest_point(regions.main_box(region, frame.size), frame.size)
    return trials.first_fitting((side,) * len(point) for side in _USUAL_SIDES)


def confirm(trials: Trials, anchor: Point, shapes: ShapePass, named: list[Point]) -> None:
    """Raises Undecided unless the model does at every size tried what its recording says."""
    graph, region = shapes.graph, shapes.region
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
