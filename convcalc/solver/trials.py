"""The network tried at single sizes. A model is recorded anew for each."""

from __future__ import annotations

from collections.abc import Iterable

from convcalc.analysis.network import Network
from convcalc.graph import Graph
from convcalc.solver.frame import Frame
from convcalc.solver.regions import Point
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
