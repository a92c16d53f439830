"""The sizes of the input that an error about a misfit names. Each is tried before it is named."""

from __future__ import annotations

from functools import reduce
from operator import and_

from convcalc import limits
from convcalc.analysis.fixes.edits import OtherInput, Set, applied
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Rejection
from convcalc.errors import SpecError
from convcalc.graph import Graph
from convcalc.layers.causes import Channels, Elements, Wants
from convcalc.shapes import shape_text
from convcalc.solver import Undecided, regions
from convcalc.solver.regions import Point, Region
from convcalc.solver.sizes import Sizes
from convcalc.solver.trials import OpenInput, open_input_of

_MOST_RECORDINGS = 8  # on each side of the given size
_MULTIPLES = (8, 16, 32, 64, 128)
_POWERS = tuple(2**n for n in reversed(range(13)))


def is_merge(rejection: Rejection) -> bool:
    return any(isinstance(one, Wants) and one.like is not None for one in rejection.misfit.causes)


def nearest_sizes(network: Network) -> str | None:
    """A sentence. None if no size helps, if one helps only by chance, or if finding it is slow."""
    graph, rejection = network.graph, network.rejection
    if rejection is None or not network.position_axes or len(graph.nodes) > limits.SOLVE_HINT_STEPS:
        return None
    if (graph.frozen and not (graph.captured or graph.exported)) or _reads_the_wrong_axis(
        rejection
    ):
        return None
    try:
        opened = open_input_of(graph, network.input)
        sentence = _sentence(_Search(graph, opened), rejection)
    except (Undecided, SpecError):
        return None
    if sentence and len(graph.inputs) > 1:
        return f"for {graph.input.name}, {sentence}, with the other inputs as given"
    return sentence


def _reads_the_wrong_axis(rejection: Rejection) -> bool:
    """Unless they were flattened into features, positions match a layer's width only by chance."""
    call = rejection.call
    flattened = len(call.shape) <= 2 and call.channel_axis != 0
    return not flattened and any(isinstance(one, Channels) for one in rejection.misfit.causes)


def _sentence(search: _Search, rejection: Rejection) -> str | None:
    given, region = search.opened.size, search.region(_keeping_batch(search.graph, rejection))
    bounded = all(side.most for box in region for side in box)
    if region and not bounded:
        return _naming("nearest ", [search.nearest(region, side) for side in (0, 1)])
    if is_merge(rejection):
        # Sizes that a model computed are numbers in its recording, which then shows no rule.
        points = [search.multiple(side) for side in (0, 1)] if search.graph.frozen else []
        return _naming("", points)
    if not region:
        return None
    if (
        len(given) > 1
        and (side := _built_for(region))
        and search.fits(square := (side,) * len(given))
    ):
        return f"it was probably built for {shape_text(square)}, which works"
    point = regions.nearest_point(regions.main_box(region, given), given)
    return _naming("nearest ", [point] if search.fits(point) else [])


def _naming(nearest: str, points: list[Point | None]) -> str | None:
    sizes = [shape_text(point) for point in points if point]
    if len(sizes) == 2:
        return f"{'the ' if nearest else ''}{nearest}sizes that work are {sizes[0]} and {sizes[1]}"
    return f"{'the' if nearest else 'a'} {nearest}size that works is {sizes[0]}" if sizes else None


def _keeping_batch(graph: Graph, rejection: Rejection) -> Graph:
    """The graph with the batch fixed in `view(-1, 400)`, which could fit by changing the batch."""
    node = graph.nodes[rejection.index]
    match rejection.misfit.causes:
        case [Elements([-1, *rest])] if "shape" in node.args and rejection.call.channel_axis != 0:
            return applied(
                graph, [Set(node.name, {"shape": (rejection.call.shape[0], *rest)})]
            ).graph
    return graph


def _built_for(region: Region) -> int | None:
    """The roundest side of a square that works."""
    squares: list[Sizes] = [sides for box in region if (sides := reduce(and_, box))]
    for power in _POWERS:
        for sides in squares:
            side: int = sides.least + -sides.least % power
            if side in sides:
                return side
    return None


class _Search:
    """`side` is 0 for sizes below the given one, and 1 for those above."""

    def __init__(self, graph: Graph, opened: OpenInput) -> None:
        self.graph, self.opened = graph, opened
        self._graphs: dict[Point, Graph] = {opened.size: graph}

    def at(self, point: Point) -> Graph:
        if point not in self._graphs:
            other = OtherInput(self.graph.input.name, self.opened.at(point))
            self._graphs[point] = applied(self.graph, [other]).graph
        return self._graphs[point]

    def fits(self, point: Point) -> bool:
        return self.opened.fits(self.at(point), point)

    def region(self, graph: Graph) -> Region:
        return self.opened.shape_pass(graph, limits.SOLVE_HINT_STEPS).region

    def nearest(self, region: Region, side: int) -> Point | None:
        """A recording ends where the model failed, so each one may only narrow the search."""
        given = self.opened.size
        for _ in range(_MOST_RECORDINGS):
            if not region:
                break
            box = regions.main_box(region, given)
            around = regions.around([box], given)
            point = around[side] if side or any(around) else regions.nearest_point(box, given)
            if point is None or self.fits(point):
                return point
            region = self.region(self.at(point)) if self.graph.frozen else []
        return None

    def multiple(self, side: int) -> Point | None:
        given = self.opened.size
        points = (tuple(n + -n % m if side else n - n % m for n in given) for m in _MULTIPLES)
        return next((point for point in points if all(point) and self.fits(point)), None)
