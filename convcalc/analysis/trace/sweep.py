"""Carry a set of elements through the graph, either way."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_not
from typing import NamedTuple

from convcalc import limits
from convcalc.analysis.fields.strands import Strand
from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.indexing import boxes, runs
from convcalc.indexing.boxes import Box
from convcalc.indexing.maps import Window
from convcalc.indexing.regions import united
from convcalc.indexing.runs import Run, Runs, TooScattered
from convcalc.indexing.steps import Along, Route, Step
from convcalc.shapes import per_sample


class Link(NamedTuple):
    """One tensor that a layer reads, and its way to one that the layer makes."""

    read: TensorId
    made: TensorId
    route: Route


def links_into(network: Network, made: TensorId) -> list[Link]:
    """The links to `made` from the tensors that its layer reads, other than constants."""
    sources, fit = network.graph.nodes[made.node].sources, network.fitted[made.node].fit
    routes = [fit.states[made.state].route] if made.state else fit.routes
    return [
        Link(source, made, route)
        for source, route in zip(sources, routes, strict=False)
        if route is not None and network.reads.depends(source)
    ]


def links_to(network: Network, source: TensorId, since: TensorId | None = None) -> list[Link]:
    """Every link after `since` that `source` depends on, from the last layer to the first."""
    wanted, links = {source}, []
    for index in range(source.node, (since or network.input_id).node, -1):
        for state in ("", *network.fitted[index].states):
            if (made := TensorId(index, state)) in wanted:
                for link in links_into(network, made):
                    wanted.add(link.read)
                    links.append(link)
    return links


def through(route: Route, some: Sequence[Box], forward: bool) -> Sequence[Box]:
    move = boxes.forward if forward else boxes.backward
    for step in route if forward else reversed(route):
        if not (isinstance(step, Along) and step.map.identity):
            some = [new for old in some for new in move(step, old)]
    return some


def _gapless(step: Step) -> Step:
    """A strided window widened until it skips nothing; any other step as it is."""
    if type(step) is not Along or not isinstance(old := step.map, Window):
        return step
    if old.solid or old.stride == 1:
        return step
    kernel = max(old.span, old.stride)
    right = old.right + kernel - old.span
    return Along(step.axis, Window(old.size_in, kernel, old.stride, 1, old.left, right, old.ceil))


def _budget(layers: int) -> limits.Budget:
    return limits.Budget(limits.TRACE_WORK + limits.TRACE_WORK_PER_LAYER * layers, TooScattered)


class Sweep:
    """The elements of each tensor that `start` reads, or, going forward from the input, reaches."""

    def __init__(
        self,
        network: Network,
        source: TensorId,
        start: Sequence[Box],
        forward: bool = False,
        since: TensorId | None = None,
    ) -> None:
        self.network, self.forward = network, forward
        self._held = {network.input_id if forward else source: start}
        self._arriving: dict[TensorId, list[tuple[Route, Sequence[Box]]]] = {}
        links = links_to(network, source, since)
        self._budget = _budget(len(links))
        for read, made, route in reversed(links) if forward else links:
            old, new = (read, made) if forward else (made, read)
            if some := self.held(old):
                self._arriving.setdefault(new, []).append((route, some))

    def held(self, source: TensorId) -> Sequence[Box]:
        if arriving := self._arriving.pop(source, None):
            self._held[source] = self._gathered(source, arriving)
        return self._held.get(source, ())

    def _gathered(
        self, source: TensorId, arriving: Sequence[tuple[Route, Sequence[Box]]]
    ) -> Sequence[Box]:
        def tidy(some: Sequence[Box]) -> Sequence[Box]:
            return united(some, per_sample(self.network.tensor(source).shape)) if some[1:] else some

        held: Sequence[Box] = []
        strided = []
        for route, some in arriving:
            gapless = route if self.forward or not arriving[1:] else list(map(_gapless, route))
            if any(map(is_not, route, gapless)):
                strided.append((route, gapless, some))
            else:
                held = [*held, *self._moved(route, some)]
        held = tidy(held)
        # A strided shortcut reads many separate positions, which is costly to follow. Skip it
        # if the main branch already holds all that it would read even without gaps.
        for route, gapless, some in strided:
            if tidy([*held, *self._moved(gapless, some)]) != held:
                held = tidy([*held, *self._moved(route, some)])
        return held

    def _moved(self, route: Route, some: Sequence[Box]) -> Sequence[Box]:
        moved = through(route, some, self.forward)
        self._budget.spend(len(moved) ** 2 + sum([len(on or ()) for box in moved for on in box]))
        return moved


def unending_field(network: Network, end: Strand, output: int) -> Runs:
    """What one output would read along an axis if the input went on: padding counts."""
    held: dict[Strand, list[Run]] = {end: [(output, output + 1)]}
    some: Runs = ()
    budget = _budget(len(network.fitted))
    for strand in network.reads.upstream([end]):
        some = runs.joined(held.pop(strand))
        read = strand.map.pull_unending(some) if strand.map else some
        budget.spend(len(read) * len(strand.sources))
        for source in strand.sources:
            held.setdefault(source, []).extend(read)
    return some
