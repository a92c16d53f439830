"""Listing the reads element by element, for what the periodic tables cannot prove.

Beside each tensor, an array holds the first and the last input that each element reads. A
movement moves that array, and a merge or a reduction takes its extremes, so this needs no rule for
masks, windows, loops or index lists. It holds for one input size, and its cost grows with it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from convcalc import limits
from convcalc.analysis.fields.figures import READS_NOTHING, Field
from convcalc.analysis.fields.listing.arrays import Array, Move, Mover, laid_along, varying_axes
from convcalc.analysis.fields.listing.masks import Link, Masks
from convcalc.analysis.fields.listing.placing import ONE, Placer, Spot
from convcalc.analysis.fields.places import Places
from convcalc.analysis.fields.routing import Router
from convcalc.analysis.fields.tracks import MIXED, Doubt
from convcalc.analysis.shapes import Fitted
from convcalc.graph import Graph, TensorId
from convcalc.indexing.maps import Masked, Shuffled
from convcalc.indexing.regions import Block, Region, region_of
from convcalc.indexing.steps import Along, Opaque, Route
from convcalc.shapes import Shape, per_sample


class Reach(NamedTuple):
    """What one tensor reads along one position axis of the input."""

    # Two planes: the input's length less the first read, and the last read plus one.
    ends: Array
    timing: Field | None = None  # the figures of the last tensor in which the position had a place
    global_from: int | None = None
    doubt: Doubt | None = None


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
        self.mover = Mover()
        self.masks = Masks(self.mover, router.masks)
        self.results: dict[TensorId, tuple[Listed, ...]] = {}
        self.links: dict[TensorId, list[Link]] = {}  # those from tensors that read the input
        self.exhausted_at: int | None = None
        shape = per_sample(fitted[graph.wrt].output.shape)
        self.lengths = router.lengths
        self._placer = Placer(self.mover, router, shape[0])
        self._held: dict[TensorId, tuple[list[Reach], list[Spot]]] = {}
        index, last_uses = graph.wrt, graph.last_uses()
        try:
            reaches = [self._of_input(axis, shape) for axis in router.input_axes]
            self._keep(TensorId(index), reaches, self._placer.of_input(len(shape)))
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
        return Reach(np.concatenate(ends))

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
        reaches = [
            self._followed(made, routes, links, position, len(sizes))
            for position in range(len(self.lengths))
        ]
        operands = [(self._held[source][1], route) for source, route in routes]
        self._keep(made, reaches, self._placer.after(made, fitted, sizes, operands))

    def _followed(
        self,
        made: TensorId,
        routes: Sequence[tuple[TensorId, Route]],
        links: Sequence[Link],
        position: int,
        rank: int,
    ) -> Reach:
        operands = [self._held[source][0][position] for source, _ in routes]
        doubts = [one.doubt for one in operands if one.doubt]
        arrays = []
        for source, route in links:
            ends = self._held[source][0][position].ends
            for step in route:
                if reason := _why_unknown(step, ends, self.fitted[made.node]):
                    doubts.append(Doubt(made.node, reason))
                ends = self.mover.forward(ends, [step])
            arrays.append(ends)
        if made.node in self.masks.doubtful:
            doubts.append(Doubt(made.node, str(Masked.doubt)))
        return Reach(
            self.mover.union(arrays or [np.zeros((2, *[1] * rank), np.uint8)]),
            _latest([one.timing for one in operands]),
            min((one.global_from for one in operands if one.global_from is not None), default=None),
            min(doubts, default=None),
        )

    def _keep(self, made: TensorId, reaches: list[Reach], spots: list[Spot]) -> None:
        sizes, masked = self._shape(made), bool(self.masks.applied)
        spots = [
            self._placer.as_output(spots, position, one.ends, sizes, masked)
            for position, one in enumerate(reaches)
        ]
        results = [self._listed(made, p, reaches[p], spot) for p, spot in enumerate(spots)]
        if any(result.field.rf == 0 for result in results):
            results = [Listed(READS_NOTHING, result.labels) for result in results]
        self.results[made] = tuple(results)
        reaches = [
            one._replace(
                timing=field if spot.anchors.placed and not spot.adrift else one.timing,
                global_from=field.global_from,
            )
            for one, spot, (field, _, _) in zip(reaches, spots, results, strict=True)
        ]
        self._held[made] = reaches, spots

    def _listed(self, made: TensorId, position: int, one: Reach, spot: Spot) -> Listed:
        bounds, length, anchors = self.periodic(made), self.lengths[position], spot.shown
        bound, doubts = bounds[position], [some.doubt for some in bounds if some.doubt]
        labels = anchors.labels() if anchors.placed else None
        if not doubts:
            return Listed(bound, labels)
        self.mover.afford(one.ends.shape, anchors.array.shape)
        firsts, lasts = _by_output(one.ends, labels, length)
        if lasts.max() < 0:
            return Listed(READS_NOTHING, labels)
        field = _spans(firsts, lasts, length)._replace(doubt=one.doubt)
        if bound.rf is None and field.rf == length:
            since = made.node if one.global_from is None else one.global_from
            field = field._replace(rf=None, rf_min=None, local_rf=None, global_from=since)
        unplaced = field._replace(doubt=one.doubt or Doubt(min(doubts).node, MIXED))
        # After an operation with no rule, any axis may be time.
        earlier = bound if one.doubt else one.timing or field
        kept = field._replace(
            jump=earlier.jump,
            start=earlier.start,
            lookahead=earlier.lookahead,
            doubt=one.doubt or earlier.doubt,
        )
        if labels is None:
            return Listed(kept if anchors.kind == "gone" else unplaced, None)
        size = int(labels.max()) + 1
        unbounded = bound.lookahead is None and lasts[0] == length - 1 and size > 1
        if spot.adrift and size != length:
            # With no jump the outputs have no stamps. That is of no account if all read alike.
            alike = unbounded and not varying_axes(one.ends)
            return (
                Listed(kept._replace(lookahead=None), labels) if alike else Listed(unplaced, None)
            )
        jump = ONE if spot.adrift else anchors.jump
        stamp = ONE if size == length else jump
        reading = np.flatnonzero(lasts[:size] >= 0)
        ahead = lasts[reading] - (-((reading + 1) * stamp.numerator // -stamp.denominator) - 1)
        field = field._replace(
            jump=jump.numerator if jump.denominator == 1 else jump,
            start=int(firsts[0]) if lasts[0] >= 0 else None,
            lookahead=None if unbounded or not len(ahead) else int(ahead.max()),
        )
        widths = lasts[reading] - firsts[reading]
        telling = [reading[some.argmax()] for some in (ahead, widths) if len(some)]
        return Listed(field, labels, tuple(map(int, telling)))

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


def _spans(firsts: Array, lasts: Array, length: int) -> Field:
    """The widest span, and the narrowest among the outputs that touch neither end."""
    spans = np.where(lasts >= 0, lasts - firsts + 1, 0)
    widest, inner = int(spans.max()), spans[(spans > 0) & (firsts > 0) & (lasts < length - 1)]
    narrowest = int(inner.min(initial=widest))
    return Field(widest, narrowest, widest, None, None, None, None, None, listed=True)


def _why_unknown(step: Move, ends: Array, fitted: Fitted) -> str | None:
    """Why the step makes the reads a bound, if it does."""
    if type(step) is Opaque:
        return f"there is no rule for {fitted.layer.name}"
    if type(step) is not Along or (isinstance(step.map, Masked) and step.map.known):
        return None
    varies = ends.shape[step.axis + 1] > 1
    # Even where all its inputs read alike, another length leaves the jump unknown.
    resizes = step.map.size_in != step.map.size_out > 1 and "P" in fitted.fit.roles
    if type(step.map) is Shuffled and (varies or resizes):
        return f"there is no rule for {fitted.layer.name} along positions"
    return step.map.doubt if varies or step.map.size_in == 1 else None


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
