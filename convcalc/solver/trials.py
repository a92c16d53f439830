"""The network at other sizes of its input: whether it fits, and what it then is.

A model is recorded anew for each size: one recording suggests its rule, and the others test that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, combinations
from typing import Any, NamedTuple

from convcalc.analysis import layout
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Rejection, walk
from convcalc.errors import SpecError
from convcalc.graph import Graph, TensorId
from convcalc.readers.origin import Origin, Overrides
from convcalc.shapes import N, Shape, per_sample, shape_text
from convcalc.solver import Undecided, algebra, progress, regions
from convcalc.solver.regions import Box, Point
from convcalc.solver.shape_pass import ShapePass
from convcalc.solver.sizes import Sizes

_LONGER = 2**12
_MOST_AXES = 5
_USUAL_SIDES = (224, 256, 32, 28, 64, 128, 512, 384, 299, 1024)
_MOST_GUESSES = 16
_STEPS = (1, 2, 3, 4, 8, 16, 32, 64)
# In rising steps, so that code which loops over a long input is found out before it gets slow.
_HUGE_SIDES = (2**9, 2**13, 2**17, 2**21, 2**25)
_MOST_ELEMENTS = 2**56  # torch counts a tensor's bytes in 63 bits, even if it has no storage


class OpenInput(NamedTuple):
    """The input that is solved for, with the sizes of its position axes left open."""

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
        self,
        graph: Graph,
        steps: int | None = None,
        kept: TensorId | None = None,
        equal_sides: bool = False,
    ) -> ShapePass:
        """With `equal_sides`, one variable stands for all the axes."""
        count = len(self.axes)
        sizes = [algebra.alone(algebra.Variable(0 if equal_sides else a)) for a in range(count)]
        box = (Sizes.span(),) * (1 if equal_sides else count)
        return ShapePass(graph, self.at(sizes), box, layout.time_axis(self.layout), steps, kept)


def open_input_of(graph: Graph, shape: Shape) -> OpenInput:
    """The input with its layout worked out.

    An input that is too short may be rejected by the very layer that would show the layout. The
    position axes are then those that get past that layer when they are made longer.
    """
    opened, reached = OpenInput(shape, _layout(graph, shape)), _fitted(graph, shape)
    if graph.input.layout or reached == len(graph.nodes) or len(shape) > _MOST_AXES:
        return opened
    start = graph._replace(nodes=graph.nodes[: reached + 1])
    free = [axis for axis, size in enumerate(shape) if size != N]
    for axes in (opened.axes, *map(list, combinations(free, len(opened.axes)))):
        sizes = enumerate(zip(shape, per_sample(shape), strict=True))
        longer = tuple(n + _LONGER if axis in axes else size for axis, (size, n) in sizes)
        with suppress(SpecError):
            other = OpenInput(shape, _layout(start, longer))
            if other.axes == axes and _fitted(start, longer) > reached:
                return opened if axes == opened.axes else other
    return opened


def _layout(graph: Graph, shape: Shape) -> str:
    return layout.layouts_of(graph.with_input(shape=shape))[graph.wrt]


def _fitted(graph: Graph, shape: Shape) -> int:
    """How many layers fit before one is rejected."""
    try:
        return sum(1 for _ in walk(graph.with_input(shape=shape)))
    except Rejection as rejection:
        return rejection.index


class Trials:
    """Gives the network at other sizes, and remembers which of them fit."""

    def __init__(
        self, origin: Origin, overrides: Overrides, graph: Graph, opened: OpenInput
    ) -> None:
        self.origin, self.overrides, self.input = origin, overrides, opened
        self.first = graph
        self.tried: dict[Point, bool] = {}
        self._recorded = {tuple(one.shape or () for one in graph.inputs): graph}

    def shapes(self, point: Sequence[int]) -> tuple[Shape, ...]:
        """The shape of every input, with the other inputs as given."""
        inputs = self.first.with_input(shape=self.input.at(point)).inputs
        return tuple(one.shape or () for one in inputs)

    def graph(self, point: Point) -> Graph:
        return self._graph_on(self.shapes(point))

    def _graph_on(self, shapes: tuple[Shape, ...]) -> Graph:
        inputs = [
            one if one.shape == shape else one._replace(shape=shape, example=None)
            for one, shape in zip(self.first.inputs, shapes, strict=True)
        ]
        if not self.first.frozen:
            return self.first._replace(inputs=inputs)
        if shapes not in self._recorded:
            progress.tell("recording other sizes", len(self._recorded))
            overrides = self.overrides._replace(input=inputs, size=None)
            self._recorded[shapes] = self.origin.graph(overrides)
        return self._recorded[shapes]

    def fits(self, point: Point) -> bool:
        if point not in self.tried:
            if not self.first.frozen:
                progress.tell("trying sizes", len(self.tried))
            self.tried[point] = self.input.fits(self.graph(point), point)
        return self.tried[point]

    def network(self, point: Point) -> Network:
        network = Network(self.graph(point).with_input(layout=self.input.layout))
        self.tried[point] = network.rejection is None
        return network

    def fitting(self, shapes: tuple[Shape, ...], layouts: Sequence[str]) -> Network | None:
        """The network on inputs of these shapes, if they are known to fit."""
        with suppress(SpecError):
            graph = self._graph_on(shapes)
            inputs = [
                one._replace(layout=layout)
                for one, layout in zip(graph.inputs, layouts, strict=True)
            ]
            network = Network(graph._replace(inputs=inputs))
            return None if network.rejection else network
        return None

    def huge_sizes(self, graph: Graph, at_least: Callable[[int], Point]) -> Iterator[Point]:
        """Ever larger inputs, which cost a recording no memory, until torch could not hold them."""
        for point in map(at_least, _HUGE_SIDES):
            with suppress(Rejection):
                for fitted in walk(graph.with_input(shape=self.input.at(point))):
                    if fitted.activations + fitted.fit.scratch > _MOST_ELEMENTS:
                        return
            yield point


def working_size(trials: Trials) -> Point | None:
    """A size at which a model runs. Each failed recording suggests the next size to try."""
    opened = trials.input
    point = opened.size
    for _ in range(_MOST_GUESSES):
        if trials.fits(point):
            return point
        region = []
        with suppress(Undecided):
            region = opened.shape_pass(trials.graph(point)).region
        if not region:
            break
        point = regions.nearest_point(regions.main_box(region, opened.size), opened.size)
    return next(filter(trials.fits, ((side,) * len(point) for side in _USUAL_SIDES)), None)


def confirm(
    trials: Trials,
    anchor: Point,
    shapes: ShapePass,
    named: list[Point],
    agrees: Callable[[Graph], bool] | None = None,
) -> None:
    """Raises Undecided unless the model does at every size tried what its recording says.

    `agrees` says whether another recording matches. By default it has to be the same.
    """
    agrees = agrees or partial(_alike, shapes.graph)
    graph, region = shapes.graph, shapes.region
    box = regions.main_box(region, anchor)
    others = regions.joined(regions.without(region, [box]))
    ends = [tuple(side.most or side.least for side in other) for other in others]
    named = [*named, *map(regions.corner, others), *ends]
    huge = trials.huge_sizes(graph, lambda size: tuple(side.above(size) or size for side in box))
    for point in chain(named, _probes(box, anchor), huge):
        expected = any(regions.holds(part, point) for part in region)
        try:
            fits = trials.fits(point)
        except SpecError as error:
            raise Undecided(f"at {shape_text(point)}, {error.problem}") from None
        if fits != expected or (fits and not agrees(trials.graph(point))):
            problem = "the model's code computes with its input's size"
            raise Undecided(f"{problem}: {shape_text(point)} runs unlike {shape_text(anchor)}")


def tied_inputs(trials: Trials, network: Network) -> dict[str, Shape]:
    """Shapes at which the network fits only because other inputs changed along with its own.

    It starts from a network that fits. The result is empty if no such shapes were found.
    """
    graph, first = network.graph, network.input_sizes[0]
    given = tuple(one.shape or () for one in graph.inputs)
    # A mask may have no known layout. Its axes that are as long as the sequence count as positions.
    axes = [
        each.position_axes or [a for a, n in enumerate(each.input) if a and n == first]
        for each in network.by_input
    ]
    others = [index for index, some in enumerate(axes) if some and index != graph.wrt]
    groups = dict.fromkeys([*combinations(others, 1), *combinations(others, 2), tuple(others)])

    def resized(inputs: Sequence[int], resize: Callable[[int], int]) -> tuple[Shape, ...]:
        return tuple(
            tuple(
                resize(int(size)) if index in inputs and axis in axes[index] else size
                for axis, size in enumerate(shape)
            )
            for index, shape in enumerate(given)
        )

    for resize in (lambda n: 2 * n, lambda n: n + first, lambda n: (n + 1) // 2) if others else ():
        if not trials.fitting(resized([graph.wrt], resize), network.layouts):
            for group in groups:
                if trials.fitting(shapes := resized([graph.wrt, *group], resize), network.layouts):
                    return {graph.inputs[i].name: shapes[i] for i in (graph.wrt, *group)}
    return {}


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


def wiring(graph: Graph) -> list[object]:
    """The types of the layers and what each reads, without their arguments."""
    return [graph.outputs, *((node.layer.name, node.sources) for node in graph.nodes)]


def _alike(a: Graph, b: Graph) -> bool:
    return wiring(a) == wiring(b) and [n.args for n in a.nodes] == [n.args for n in b.nodes]
