"""The input with its position axes left open, and the nearest sizes at which it fits."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.analysis import layout
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Rejection, walk
from convcalc.errors import SpecError
from convcalc.graph import Graph, TensorId
from convcalc.shapes import N, Shape, per_sample, shape_text
from convcalc.solver import algebra, regions
from convcalc.solver.effort import Budget, Undecided
from convcalc.solver.regions import Point
from convcalc.solver.shape_pass import ShapePass
from convcalc.solver.sizes import Sizes

_LONGER = 2**12
_MOST_AXES = 5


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
        return _fitted(graph, self.at(point)) == len(graph.nodes)

    def shape_pass(
        self, graph: Graph, budget: Budget, kept: TensorId | None = None, equal_sides: bool = False
    ) -> ShapePass:
        """With `equal_sides`, one variable stands for all the axes."""
        count = len(self.axes)
        sizes = [algebra.alone(algebra.Variable(0 if equal_sides else a)) for a in range(count)]
        box = (Sizes.span(),) * (1 if equal_sides else count)
        return ShapePass(graph, self.at(sizes), box, layout.time_axis(self.layout), budget, kept)


def frame_of(graph: Graph, shape: Shape) -> Frame:
    """An input that is too short may be rejected by the very layer that shows its layout.

    The positions are then the axes that get past that layer when they are made longer.
    """
    frame, reached = Frame(shape, _layout(graph, shape)), _fitted(graph, shape)
    if graph.input.layout or reached == len(graph.nodes) or len(shape) > _MOST_AXES:
        return frame
    start = graph._replace(nodes=graph.nodes[: reached + 1])
    free = [axis for axis, size in enumerate(shape) if size != N]
    for axes in (frame.axes, *map(list, combinations(free, len(frame.axes)))):
        sizes = enumerate(zip(shape, per_sample(shape), strict=True))
        longer = tuple(n + _LONGER if axis in axes else size for axis, (size, n) in sizes)
        with suppress(SpecError):
            other = Frame(shape, _layout(start, longer))
            if other.axes == axes and _fitted(start, longer) > reached:
                return frame if axes == frame.axes else other
    return frame


def _layout(graph: Graph, shape: Shape) -> str:
    return layout.layouts_of(graph.with_input(shape=shape))[graph.wrt]


def _fitted(graph: Graph, shape: Shape) -> int:
    """How many layers fit before one is rejected."""
    try:
        return sum(1 for _ in walk(graph.with_input(shape=shape)))
    except Rejection as rejection:
        return rejection.index


def nearest_sizes(network: Network) -> str | None:
    """A sentence for the error about a misfit; None if no size helps or the search is slow."""
    graph = network.graph
    too_long = len(graph.nodes) > limits.SOLVE_HINT_STEPS
    if network.rejection is None or graph.frozen or too_long or not network.position_axes:
        return None
    try:
        frame = frame_of(graph, network.input)
        region = frame.shape_pass(graph, Budget(limits.SOLVE_HINT_STEPS, "")).region
        if not region:
            return None
        box = regions.main_box(region, frame.size)
        points = [*filter(None, regions.around([box], frame.size))]
        points = points or [regions.nearest_point(box, frame.size)]
        sizes = [shape_text(point) for point in points if frame.fits(graph, point)]
    except (Undecided, SpecError):
        return None
    of = f" of {graph.input.name}" if len(graph.inputs) > 1 else ""
    held = ", with the other inputs as given" if of else ""
    if len(sizes) == 2:
        return f"the nearest sizes{of} that work are {sizes[0]} and {sizes[1]}{held}"
    return f"the nearest size{of} that works is {sizes[0]}{held}" if sizes else None
