"""A model that resizes, crops, pads or reshapes to another tensor's size.

A recording holds such a size as a number. Comparing a few recordings shows which tensor the number
follows, and gives a graph that holds for every size. That is a guess until `confirm` has tested it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import NamedTuple

from convcalc.analysis.shapes import Rejection, walk
from convcalc.graph import Graph, Node, TensorId
from convcalc.layers.declare import Args, Call, Fit, LayerType
from convcalc.layers.kinds import Misfit
from convcalc.shapes import Dim, Shape, elements
from convcalc.solver.regions import Point
from convcalc.solver.trials import Trials, wiring

# The layers whose arguments say what size to give.
_SIZING = (
    "Upsample",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "pad",
    "slice",
    "reshape",
    "expand",
    "constant",
)
_ROUND = 64  # at a size next to a multiple of this, every halving has to round
_MOST_MERGED = 3  # axes that a reshape may flatten into one
_LONGEST_STRIDE = 256
Shapes = dict[TensorId, Shape]


class Like(NamedTuple):
    """The product of some axes of a tensor."""

    tensor: TensorId
    axes: range


class Following(NamedTuple):
    graph: Graph  # good for shapes only, with the nodes of the recording at `point`
    point: Point
    telling: list[Point]  # the sizes at which a wrong guess would show

    def agrees(self, recorded: Graph) -> bool:
        return _outline(self.graph.with_input(shape=recorded.input.shape)) == _outline(recorded)


def following(trials: Trials, anchor: Point) -> Following | None:
    """None unless every size that differs between recordings is that of an earlier tensor."""
    unit = max(anchor) + -max(anchor) % _ROUND

    def point(offset: int, times: int = 2) -> Point:
        """With sides that differ, to tell the axes apart."""
        return tuple(unit * (times + axis) + offset for axis in range(len(anchor)))

    offsets = [offset for offset in (-1, 1) if trials.fits(point(offset))] or [0]
    # Code may resize only where sizes differ, so the longest recording shows the most.
    offset = max(offsets, key=lambda offset: len(trials.graph(point(offset)).nodes))
    points = [point(offset), point(offset, 5), *map(point, offsets), anchor]
    if not all(map(trials.fits, points)):
        return None
    graph, *others = map(trials.graph, dict.fromkeys(points))
    alike = [other for other in others if wiring(other) == wiring(graph)]
    samples = [_shapes(one) for one in (graph, *alike)]
    fixed = [list(_settings(other)) for other in others]
    nodes, followers = list(graph.nodes), dict[int, list[Dim | Like]]()
    earliest: dict[tuple[Dim, ...], Like] = {}
    for index, (node, setting) in enumerate(zip(graph.nodes, _settings(graph), strict=True)):
        if is_sizing(node) and not all(setting in some for some in fixed):
            if (sizes := _explained(node, TensorId(index), samples, earliest)) is None:
                return None
            nodes[index], followers[index] = _follower(node, sizes), sizes
        for like in _likes(TensorId(index), samples[0]):
            earliest.setdefault(tuple(_size(like, shapes) for shapes in samples), like)
    followed = {size for sizes in followers.values() for size in sizes if isinstance(size, Like)}
    if not followed:
        return None
    graph = graph._replace(nodes=nodes)
    line = [point(offset) for offset in range(-1, _LONGEST_STRIDE + 1)]
    if not (steps := _at_each_step(trials, graph, followed, line)):
        return None
    telling = [*points, *steps, *_at_each_amount(trials, graph, followers, line[:_ROUND])]
    return Following(graph, points[0], telling)


def is_sizing(node: Node) -> bool:
    return (node.layer.unranked_name or node.layer.name) in _SIZING


def _settings(graph: Graph) -> Iterator[object]:
    """Each node's type, arguments and place. Places skip sizing layers, which may come and go."""
    place = 0
    for node in graph.nodes:
        place += not is_sizing(node)
        yield place, node.layer.name, node.args


def _shapes(graph: Graph) -> Shapes:
    """Up to the first layer that does not fit."""
    shapes: Shapes = {}
    with suppress(Rejection):
        for index, fitted in enumerate(walk(graph)):
            shapes[TensorId(index)] = fitted.output.shape
            shapes |= {TensorId(index, name): state.shape for name, state in fitted.states.items()}
    return shapes


def _all_fit(graph: Graph, shapes: Shapes) -> bool:
    return TensorId(len(graph.nodes) - 1) in shapes


def _outline(graph: Graph) -> list[object]:
    """What two graphs must share: the output shapes, and all but the sizing layers."""
    shapes = _shapes(graph)
    layers = [
        (node.layer.name, node.args, [shapes.get(source) for source in node.sources])
        for node in graph.nodes
        if not is_sizing(node)
    ]
    return [*layers, *(shapes.get(output.tensor) for output in graph.outputs)]


def _likes(tensor: TensorId, shapes: Shapes) -> Iterator[Like]:
    shape = shapes.get(tensor, ())
    for length in range(1, _MOST_MERGED + 1):
        for first in range(len(shape) - length + 1):
            if all(isinstance(size, int) for size in shape[first : first + length]):
                yield Like(tensor, range(first, first + length))


def _size(like: Like, shapes: Shapes) -> int:
    return elements(shapes.get(like.tensor, ())[like.axes.start : like.axes.stop])


def _explained(
    node: Node, tensor: TensorId, samples: Sequence[Shapes], earliest: dict[tuple[Dim, ...], Like]
) -> list[Dim | Like] | None:
    """For each axis of a layer's output, its fixed size or what it follows."""
    if len({len(shapes.get(tensor, ())) for shapes in samples}) > 1 or len(samples) < 2:
        return None
    if node.layer.name == "pad" and node.args.get("mode") in ("reflect", "circular"):
        return None  # how much they can add depends on the size
    if node.args.get("scale_factor"):
        return None  # in floats, n * (m / n) is sometimes less than m
    found: list[Dim | Like] = []
    for axis, sizes in enumerate(zip(*(shapes.get(tensor, ()) for shapes in samples), strict=True)):
        like = earliest.get(sizes)
        if node.layer.name in ("slice", "expand"):
            own = Like(node.sources[0], range(axis, axis + 1))
            like = own if sizes == tuple(_size(own, shapes) for shapes in samples) else like
        if len(set(sizes)) == 1:
            found.append(sizes[0])
        elif like:
            found.append(like)
        else:
            return None
    return found


def _follower(node: Node, sizes: Sequence[Dim | Like]) -> Node:
    """The node with the tensors that it follows as extra sources, which give it their sizes."""
    sources = (*node.sources, *(size.tensor for size in sizes if isinstance(size, Like)))
    layer = LayerType(node.layer.name, "", (), partial(_rule, sources, sizes))
    layer = layer._replace(unranked_name=node.layer.unranked_name)
    return node._replace(layer=layer, args={}, sources=sources)


def _rule(sources: Sequence[TensorId], sizes: Sequence[Dim | Like], call: Call, args: Args) -> Fit:
    shapes, shape = dict(zip(sources, call.shapes, strict=True)), list[Dim]()
    for axis, size in enumerate(sizes):
        if isinstance(size, Like):
            size = prod(call.size(each, shapes[size.tensor]) for each in size.axes)
            if call.layer.name == "slice":
                size = min(size, call.size(axis))
        shape.append(size)
    if call.layer.name == "reshape" and elements(shape) != elements(call.shape):
        raise Misfit("the number of elements differs")
    return Fit(tuple(shape), (None,) * len(sources))


def _at_each_step(
    trials: Trials, graph: Graph, followed: set[Like], line: Sequence[Point]
) -> list[Point]:
    """Inputs on both sides of a step of each followed size, or none if the line lacks one.

    Two sizes that round at different places agree nearly everywhere, but not on a step.
    """
    found: list[Point] = []
    last: tuple[Point, Shapes] | None = None
    for point in line:
        shapes = _shapes(graph.with_input(shape=trials.input.at(point)))
        if not _all_fit(graph, shapes):
            continue
        if last:
            same = {one for one in followed if _size(one, shapes) == _size(one, last[1])}
            if same != followed:
                found += [last[0], point]
            if not (followed := same):
                return found
        last = point, shapes
    return []


def _at_each_amount(
    trials: Trials, graph: Graph, followers: dict[int, list[Dim | Like]], line: Sequence[Point]
) -> list[Point]:
    """An input for each amount by which a layer has to crop or pad.

    Code may fail for one amount alone, as `x[..., :-n]` does for 0.
    """
    trimming = [
        (Like(graph.nodes[index].sources[0], range(axis, axis + 1)), size)
        for index, sizes in followers.items()
        if graph.nodes[index].layer.name in ("slice", "pad")
        for axis, size in enumerate(sizes)
        if isinstance(size, Like)
    ]
    seen, fitting, failing = set[object](), list[Point](), list[Point]()
    for point in line if trimming else ():
        shapes = _shapes(graph.with_input(shape=trials.input.at(point)))
        # A long table of positions is cropped by another amount at every size. Those count as one.
        amounts = {
            (own, like, min(_size(own, shapes) - _size(like, shapes), _ROUND))
            for own, like in trimming
            if own.tensor in shapes and like.tensor in shapes
        }
        if not amounts <= seen:
            seen |= amounts
            (fitting if _all_fit(graph, shapes) else failing).append(point)
    # Each axis is given another of the amounts, to catch code that mixes the axes up.
    mixed = [
        tuple(fitting[(index + axis) % len(fitting)][axis] for axis in range(len(point)))
        for index, point in enumerate(fitting)
    ]
    return mixed + failing
