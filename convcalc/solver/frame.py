"""The input with its position axes left open."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from convcalc.analysis import layout
from convcalc.analysis.fitting import Rejection, walk
from convcalc.graph import Graph, Source
from convcalc.shapes import Shape, per_sample
from convcalc.solver import algebra
from convcalc.solver.effort import Budget
from convcalc.solver.exploring import Exploration
from convcalc.solver.regions import Point
from convcalc.solver.sizes import Sizes


class Frame(NamedTuple):
    shape: Shape
    layout: str

    @property
    def axes(self) -> list[int]:
        return layout.position_axes(self.layout)

    @property
    def letters(self) -> list[str]:
        return [self.layout[axis] for axis in self.axes]

    @property
    def size(self) -> Point:
        return tuple(per_sample(self.shape)[axis] for axis in self.axes)

    def at(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """The shape with other sizes on its position axes."""
        changed = dict(zip(self.axes, sizes, strict=True))
        return tuple(changed.get(axis, size) for axis, size in enumerate(self.shape))

    def fits(self, graph: Graph, point: Point) -> bool:
        try:
            for _ in walk(graph, self.at(point), layout.time_axis(self.layout)):
                pass
        except Rejection:
            return False
        return True

    def explored(
        self, graph: Graph, budget: Budget, kept: Source | None = None, equal_sides: bool = False
    ) -> Exploration:
        """With `equal_sides`, one variable stands for all the axes."""
        count = len(self.axes)
        sizes = [algebra.alone(algebra.Variable(0 if equal_sides else a)) for a in range(count)]
        box = (Sizes.span(),) * (1 if equal_sides else count)
        return Exploration(graph, self.at(sizes), box, layout.time_axis(self.layout), budget, kept)
