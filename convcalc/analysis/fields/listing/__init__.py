"""Listing the reads element by element, for what the periodic tables cannot prove.

Beside each tensor, an array holds the first and the last input that each element reads. A
movement moves that array, and a merge or a reduction takes its extremes, so this needs no rule for
masks, windows, loops or index lists. It holds for one input size, and its cost grows with it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from convcalc import limits
from convcalc.analysis.fields.figures import READS_NOTHING, Field
from convcalc.analysis.fields.flows import BATCH
from convcalc.analysis.fields.listing import anchors as anchoring
from convcalc.analysis.fields.listing.anchors import Anchors
from convcalc.analysis.fields.listing.arrays import Array, Move, Mover, laid_along, varying_axes
from convcalc.analysis.fields.listing.masks import Link, Masks
from convcalc.analysis.fields.places import Places
from convcalc.analysis.fields.routing import Router
from convcalc.analysis.fields.tracks import Doubt
from convcalc.analysis.shapes import Fitted, slid_axes
from convcalc.graph import Graph, TensorId
from convcalc.indexing.maps import Masked, Segment, Shuffled, Window
from convcalc.indexing.regions import Block, Region, region_of
from convcalc.indexing.steps import Along, Opaque, Route, sizes_made
from convcalc.shapes import Shape, per_sample


class Reach(NamedTuple):
    """What one tensor reads along one position axis of the input."""

    # Two planes: the input's length less the first read, and the last read plus one.
    ends: Array
    anchors: Anchors
    timing: Field | None = None  # the figures of the last tensor in which the position had a place
    global_from: int | None = None
    doubt: Doubt | None = None
    regrown: bool = False  # an axis of the input's length was made while the position had no place
    age: int = 0  # how many layers ago the position last had its place
    torn: bool = (
        False  # a reshape has spread the position over a second axis, of the input's length
    )


class Listed(NamedTuple):
    """The result for one tensor and one position axis."""

    field: Field
    labels: Array | None  # the output that each element belongs to; None where there is only one
    telling: tuple[int, ...] = ()  # the outputs that read furthest ahead and widest


class Listing:
    """One pass over the graph. `results` lacks the tensors past the limit on work."""

    def __init__(
        self,
        graph: Graph,
        fitted: Sequence[Fitted],
        router: Router,
        periodic: Callable[[TensorId], tuple[Field, ...]],
    ) -> None:
        """`periodic` gives the tables' figures."""
        self.graph, self.fitted, self.router, self.periodic = graph, fitted, router, periodic
        self.axes = axes = router.input_axes
        self.mover = Mover()
        self.masks = Masks(self.mover, router.masks)
        self.results: dict[TensorId, tuple[Listed, ...]] = {}
        self.links: dict[TensorId, list[Link]] = {}  # those from tensors that read the input
        self.exhausted_at: int | None = None
        shape = per_sample(fitted[graph.wrt].output.shape)
        self.lengths = [shape[axis] for axis in axes]
        self._held: dict[TensorId, list[Reach]] = {}
        index, last_uses = graph.wrt, graph.last_uses()
        try:
            self._keep(TensorId(index), [self._of_input(axis, shape) for axis in axes])
            for index in range(len(graph.inputs), len(fitted)):
                self._visit(index)
                for source in graph.nodes[index].sources:
                    if last_uses[source] == index:
                        self._held.pop(source, None)
                        self.masks.known.pop(source, None)
        except limits.Exhausted:
            self.exhausted_at = index
        self._held.clear()

    def _of_input(self, axis: int, shape: Sequence[int]) -> Reach:
        self.mover.afford((8, shape[axis]))  # the anchors are wider than the ends
        counts = np.arange(1, shape[axis] + 1, dtype=np.min_scalar_type(shape[axis]))
        ends = [laid_along(plane, axis + 1, len(shape) + 1) for plane in (counts[::-1], counts)]
        anchors = anchoring.along_axis(axis, shape[axis], len(shape), Fraction(1))
        return Reach(np.concatenate(ends), anchors)

    def _visit(self, index: int) -> None:
        node, fitted = self.graph.nodes[index], self.fitted[index]
        pairs = zip(node.sources, fitted.fit.routes, strict=True)
        routes = [(s, route) for s, route in pairs if route is not None and s in self._held]
        links = [
            link for link in self.masks.links(index, node, fitted) if link.source in self._held
        ]
        if routes:
            self._make(TensorId(index), fitted.fit.shape, routes, links)
            for name, state in fitted.fit.states.items() if node.sources[0] in self._held else ():
                link = Link(node.sources[0], state.route)
                self._make(TensorId(index, name), state.shape, [(link.source, state.route)], [link])

    def _make(
        self,
        made: TensorId,
        shape: Shape,
        routes: Sequence[tuple[TensorId, Route]],
        links: list[Link],
    ) -> None:
        """`routes` are the layer's own, and `links` are what is left of them beside its masks."""
        self.links[made], fitted, sizes = links, self.fitted[made.node], per_sample(shape)
        source = routes[0][0]
        if links == [(source, ())] and len(routes) == 1 and made.node not in self.masks.doubtful:
            self._held[made], self.results[made] = self._held[source], self.results[source]
            return
        along = [self._followed(made, routes, links, p, len(sizes)) for p in range(len(self.axes))]
        before = [
            [self._held[source][p].anchors for source, _ in routes] for p in range(len(along))
        ]
        moved = [one.anchors for one in along]
        for position, one in enumerate(along):
            others = moved[:position] + moved[position + 1 :]
            if not (any(one.anchors is old for old in before[position]) and one.anchors.axes):
                one = one._replace(anchors=anchoring.located(one.anchors, others, sizes))
            if _slid_to_one(before[position][0], routes[0][1]):
                one = one._replace(anchors=one.anchors._replace(kind="axis"))
            # Where the router still knows the position's axis and jump, it has the last word.
            if place := self.router.own_axis(made, position):
                one = one._replace(anchors=anchoring.put(one.anchors, *place, sizes))
            if not one.anchors.placed:
                taken = {
                    axis
                    for other in along
                    if other is not along[position]
                    for axis in _own_axes(other)
                }
                one = self._rebuilt(one, position, routes, fitted, sizes, taken)
            beside = set(one.anchors.axes) - set(_own_axes(one))
            torn = any(sizes[axis] == self.lengths[position] for axis in beside)
            along[position] = one._replace(torn=one.torn or torn)
        self._keep(made, along)

    def _followed(
        self,
        made: TensorId,
        routes: Sequence[tuple[TensorId, Route]],
        links: Sequence[Link],
        position: int,
        rank: int,
    ) -> Reach:
        fitted = self.fitted[made.node]
        operands = [self._held[source][position] for source, _ in routes]
        doubts = [one.doubt for one in operands if one.doubt]
        arrays = []
        for source, route in links:
            ends = self._held[source][position].ends
            for step in route:
                if reason := _why_unknown(step, ends, fitted.layer.name):
                    doubts.append(Doubt(made.node, reason))
                ends = self.mover.forward(ends, [step])
            arrays.append(ends)
        if made.node in self.masks.doubtful:
            doubts.append(Doubt(made.node, str(Masked.doubt)))
        weighted = bool(fitted.fit.weights)
        anchors = [
            anchoring.moved(self.mover, one.anchors, route, weighted)
            for one, (_, route) in zip(operands, routes, strict=True)
        ]
        piece = next((s for s in routes[0][1] if type(s) is Along and type(s.map) is Segment), None)
        age = (max if piece else min)(one.age for one in operands)
        if piece and anchors[1:]:
            before = [one.anchors for one in operands]
            anchors = [anchoring.joined(self.mover, anchors, before, piece)]
        elif not any(one.axes for one in anchors):
            # In a loop, a state stands at the step that was last fed to it, whichever way it runs.
            anchors = [new for new, old in zip(anchors, operands, strict=True) if old.age == age]
        return Reach(
            self.mover.union(arrays or [np.zeros((2, *[1] * rank), np.uint8)]),
            anchoring.merged(self.mover, anchors) if anchors[1:] else anchors[0],
            _latest([one.timing for one in operands]),
            min((one.global_from for one in operands if one.global_from is not None), default=None),
            min(doubts, default=None),
            any(one.regrown for one in operands),
            0 if any(one.placed and one.axes for one in anchors) else age + 1,
            any(one.torn for one in operands),
        )

    def _rebuilt(
        self,
        one: Reach,
        position: int,
        routes: Sequence[tuple[TensorId, Route]],
        fitted: Fitted,
        sizes: Sequence[int],
        taken: set[int],
    ) -> Reach:
        """A position that is gone gets the axis that the layer slides along, if there is one."""
        length, rank = self.lengths[position], len(sizes)
        same_axes = len(fitted.inputs[0].shape) == rank
        slid = slid_axes(fitted, routes[0][1]) if same_axes and one.anchors.kind == "gone" else ()
        for axis in (axis for axis in slid if axis not in taken and sizes[axis] > 1):
            if sizes[axis] != length:  # then any jump would be a guess
                return one._replace(anchors=one.anchors._replace(kind="lost"))
            return one._replace(anchors=anchoring.along_axis(axis, length, rank, Fraction(1)))
        made = any(length in sizes_made(step) for _, route in routes for step in route)
        return one._replace(regrown=length in sizes and (one.regrown or made))

    def _keep(self, made: TensorId, along: list[Reach]) -> None:
        results = [self._listed(made, along, position) for position in range(len(along))]
        if any(result.field.rf == 0 for result in results):
            results = [Listed(READS_NOTHING, result.labels) for result in results]
        self.results[made] = tuple(results)
        self._held[made] = [
            one._replace(
                timing=field if one.anchors.placed else one.timing,
                global_from=field.global_from,
                regrown=one.regrown and not one.anchors.placed,
            )
            for one, (field, _, _) in zip(along, results, strict=True)
        ]

    def _listed(self, made: TensorId, along: Sequence[Reach], position: int) -> Listed:
        one, bounds = along[position], self.periodic(made)
        bound, first_doubt = (
            bounds[position],
            min((b.doubt for b in bounds if b.doubt), default=None),
        )
        anchors = self._as_output(made, along, position)
        labels = anchors.labels() if anchors.placed else None
        if first_doubt and labels is not None and self._has_rival(made, along, position, labels):
            anchors, labels = anchors._replace(kind="mixed"), None
        if not first_doubt:
            return Listed(bound, labels)
        length, doubt = self.lengths[position], one.doubt
        self.mover.afford(one.ends.shape, anchors.array.shape)
        firsts, lasts = _by_output(one.ends, labels, length)
        reading = np.flatnonzero(lasts >= 0)
        if not len(reading):
            return Listed(READS_NOTHING, labels)
        spans = lasts[reading] - firsts[reading] + 1
        inner = spans[(firsts[reading] > 0) & (lasts[reading] < length - 1)]
        widest, is_global = int(spans.max()), bound.rf is None and spans.max() == length
        field = Field(
            None if is_global else widest,
            None if is_global else int(inner.min(initial=widest)),
            None if is_global else widest,
            (made.node if one.global_from is None else one.global_from) if is_global else None,
            None,
            None,
            None,
            doubt,
            listed=True,
        )
        if labels is None:
            if anchors.kind != "gone":
                reason = "its reshape mixes positions with other axes"
                return Listed(field._replace(doubt=doubt or Doubt(first_doubt.node, reason)), None)
            # After an operation with no rule, any axis may be time.
            timing = bound if doubt else one.timing or field
            figures = {key: getattr(timing, key) for key in ("jump", "start", "lookahead")}
            return Listed(field._replace(**figures, doubt=doubt or timing.doubt), None)
        size, jump = int(labels.max()) + 1, anchors.jump
        stamp = Fraction(1) if size == length else jump
        reading = reading[reading < size]
        ahead = lasts[reading] - (-((reading + 1) * stamp.numerator // -stamp.denominator) - 1)
        unbounded = bound.lookahead is None and lasts[0] == length - 1 and size > 1
        field = field._replace(
            jump=jump.numerator if jump.denominator == 1 else jump,
            start=int(firsts[0]) if lasts[0] >= 0 else None,
            lookahead=None if unbounded or not len(ahead) else int(ahead.max()),
        )
        widths = lasts[reading] - firsts[reading]
        telling = [reading[some.argmax()] for some in (ahead, widths) if len(some)]
        return Listed(field, labels, tuple(map(int, telling)))

    def _as_output(self, made: TensorId, along: Sequence[Reach], position: int) -> Anchors:
        """An axis of the input's length stands for a position that has no other place."""
        one, length, sizes = along[position], self.lengths[position], self._shape(made)
        placed = one.anchors.placed
        framed = len(varying_axes(one.anchors.array)) > 1
        if placed and (len(along) > 1 or not framed):
            return one.anchors
        long = self._long_axes(made, along, position)
        varying = [axis for axis in long if axis in varying_axes(one.ends)]
        if placed:  # only the steps inside its frames can be mistaken for it
            frames = one.anchors.labels().max() + 1
            varying = [axis for axis in long if _count_along(one.anchors.array, axis) > frames]
        if axes := varying or (long if one.regrown else []):
            axis = self.axes[position] if self.axes[position] in axes else axes[0]
            if (
                varying
                and one.anchors.kind != "mixed"
                and _count_along(one.ends, axis) ** 2 < length
            ):
                return one.anchors._replace(kind="mixed")  # rather channels that hold a few steps
            return anchoring.along_axis(axis, length, len(sizes), Fraction(1))
        return one.anchors

    def _has_rival(
        self, made: TensorId, along: Sequence[Reach], position: int, labels: Array
    ) -> bool:
        """Whether another axis than that of the labels may just as well run over positions."""
        one, own = along[position], set(varying_axes(labels))
        varying = set(varying_axes(one.ends)).difference(*map(_own_axes, along))
        # Behind a mask, the axis along which the reads move is the one that holds the queries.
        if self.masks.applied and own and varying and own.isdisjoint(varying_axes(one.ends)):
            return True
        long = self._long_axes(made, along, position)
        short = labels.max() + 1 != self.lengths[position]
        return bool(short and long and (one.torn or varying.intersection(long)))

    def _long_axes(self, made: TensorId, along: Sequence[Reach], position: int) -> list[int]:
        """The axes of the input's length that hold neither another position nor the batch."""
        others = [*along[:position], *along[position + 1 :]]
        taken, sizes = {axis for other in others for axis in _own_axes(other)}, self._shape(made)
        wrt = TensorId(self.graph.wrt)
        if self.router.flows[wrt].roles[0] == BATCH and sizes[:1] == self._shape(wrt)[:1]:
            taken.add(0)
        length = self.lengths[position]
        return [axis for axis, size in enumerate(sizes) if size == length > 1 and axis not in taken]

    def _shape(self, tensor: TensorId) -> tuple[int, ...]:
        fitted = self.fitted[tensor.node]
        return per_sample((fitted.states[tensor.state] if tensor.state else fitted.output).shape)

    def places(self, tensor: TensorId) -> Places:
        labels = [result.labels for result in self.results[tensor]]
        axes = [None if some is None else next(iter(varying_axes(some)), None) for some in labels]
        sizes = [1 if some is None else int(some.max()) + 1 for some in labels]
        shape = self._shape(tensor)
        plain = all(
            some is None
            or (some.size == size and len(set(axes) - {None}) == len(axes) - axes.count(None))
            for some, size in zip(labels, sizes, strict=True)
        )
        return Places(len(shape), axes, sizes, [], None if plain else labels)

    def region(self, tensor: TensorId, held: Array) -> Region:
        """The outputs of the tensor to which any of the `held` elements belongs."""
        labels = [result.labels for result in self.results[tensor]]
        indices = [np.zeros([1] * held.ndim, np.int64) if some is None else some for some in labels]
        features = [a for a in range(held.ndim) if all(some.shape[a] == 1 for some in indices)]
        held, *indices = np.broadcast_arrays(held.any(tuple(features), keepdims=True), *indices)
        grid = np.zeros([some.max() + 2 for some in indices], bool)
        grid[tuple(some[held] for some in indices)] = True
        return region_of(_blocks(grid[(slice(-1),) * grid.ndim]))

    def sweep(
        self, tensor: TensorId, at: Sequence[int | None], forward: bool
    ) -> dict[TensorId, Array]:
        """The elements of each tensor that output `at` of `tensor` reads, or input `at` reaches."""
        self.mover.budget.left = limits.LISTED_WORK
        near = TensorId(self.graph.wrt) if forward else tensor
        start = np.ones([1] * (len(self._shape(near)) + 1), bool)
        for result, index in zip(self.results[near], at, strict=True):
            if result.labels is not None and index is not None:
                start = start & (result.labels == index)
        if forward:
            held = {TensorId(self.graph.wrt): start}
            for made, links in self.links.items():
                arrays = [self.mover.forward(held[s], route) for s, route in links if s in held]
                if arrays and made.node <= tensor.node:
                    held[made] = self.mover.union(arrays)
            return held
        held = {tensor: start}
        for made, links in reversed(self.links.items()):
            for source, route in links if made in held else ():
                array = self.mover.backward(held[made], route)
                held[source] = self.mover.union([held[source], array]) if source in held else array
        return held


def _blocks(grid: Array) -> list[Block]:
    """The true entries, with the indices of the first axis that have equal rests together."""
    if grid.ndim == 1:
        edges = np.flatnonzero(np.diff(grid, prepend=False, append=False)).tolist()
        return [(tuple(zip(edges[::2], edges[1::2], strict=True)),)] if edges else []
    rests, which = np.unique(grid, axis=0, return_inverse=True)
    return [
        (*rows, *block)
        for number, rest in enumerate(rests)
        for rows in _blocks(which.ravel() == number)
        for block in _blocks(rest)
    ]


def _slid_to_one(before: Anchors, route: Route) -> bool:
    """Whether a window leaves one output along the position's axis. That is no summary."""
    steps = takewhile(lambda step: type(step) is Along, route)
    ones = [
        s.axis
        for s in steps
        if isinstance(s, Along) and type(s.map) is Window and s.map.size_out == 1 < s.map.kernel
    ]
    return before.kind == "axis" and len(before.axes) == 1 and before.axes[0] in ones


def _count_along(array: Array, axis: int) -> int:
    """How many different values the array has along an axis of its tensor, in its richest plane."""
    others = tuple(other for other in range(array.ndim - 1) if other != axis)
    return max(len(np.unique(np.fmax.reduce(plane, others))) for plane in array)


def _own_axes(one: Reach) -> list[int]:
    return varying_axes(one.anchors.labels()) if one.anchors.placed else []


def _why_unknown(step: Move, ends: Array, layer: str) -> str | None:
    """Why the step makes the reads a bound, if it does."""
    if type(step) is Opaque:
        return f"there is no rule for {layer}"
    if type(step) is not Along or (isinstance(step.map, Masked) and step.map.known):
        return None
    if type(step.map) is Shuffled and ends.shape[step.axis + 1] > 1:
        return f"there is no rule for {layer} along positions"
    return step.map.doubt if ends.shape[step.axis + 1] > 1 or step.map.size_in == 1 else None


def _latest(timings: Sequence[Field | None]) -> Field | None:
    """The timing of a summary of several tensors."""
    known = [timing for timing in timings if timing and timing.rf != 0]
    if len(known) < 2:
        return known[0] if known else None
    aheads = [timing.lookahead for timing in known]
    return known[0]._replace(
        jump=max((timing.jump for timing in known if timing.jump), default=None),
        start=min((timing.start for timing in known if timing.start is not None), default=None),
        lookahead=None if None in aheads else max(ahead or 0 for ahead in aheads),
        doubt=min((timing.doubt for timing in known if timing.doubt), default=None),
    )


def _by_output(ends: Array, labels: Array | None, length: int) -> tuple[Array, Array]:
    """Each output's first and last input. Elements of no output, as a class token, come last."""
    if labels is None:
        most = ends.reshape(2, -1).max(1, keepdims=True).astype(np.int64)
    else:
        features = tuple(axis for axis in range(1, ends.ndim) if labels.shape[axis] == 1)
        planes = np.broadcast_to(ends.max(features, keepdims=True), (2, *labels.shape[1:]))
        most = np.zeros((2, labels.max() + 2), np.int64)
        for plane, values in zip(most, planes, strict=True):
            np.maximum.at(plane, labels.ravel(), values.ravel())
    return length - most[0], most[1] - 1
