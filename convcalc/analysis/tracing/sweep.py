"""Carry a set of elements through the graph, either way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convcalc import limits
from convcalc.analysis.network import Network
from convcalc.analysis.strands import Strand
from convcalc.analysis.tracing.regions import united
from convcalc.graph import INPUT, Source
from convcalc.indexing import boxes, runs
from convcalc.indexing.boxes import Box
from convcalc.indexing.runs import Run, Runs, TooScattered
from convcalc.indexing.steps import Along, Opaque, Route
from convcalc.shapes import per_sample


class Link(NamedTuple):
    """One tensor that a layer reads, and its way to one that the layer makes."""

    read: Source
    made: Source
    route: Route


def links_into(network: Network, made: Source) -> list[Link]:
    if made == INPUT:
        return []
    sources, fit = network.graph.nodes[made.node].sources, network.fitted[made.node].fit
    if made.state:
        return [Link(sources[0], made, fit.states[made.state].route)]
    pairs = zip(sources, fit.routes, strict=True)
    return [Link(source, made, route) for source, route in pairs if route is not None]


def links_to(network: Network, source: Source, since: Source = INPUT) -> list[Link]:
    """Every link after `since` that `source` depends on, from the last layer to the first."""
    wanted, links = {source}, []
    for index in range(source.node, since.node, -1):
        for state in ("", *network.fitted[index].states):
            if (made := Source(index, state)) in wanted:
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


class Sweep:
    """The elements of each tensor that `start` reads, or, going forward from the input, reaches."""

    def __init__(
        self,
        network: Network,
        source: Source,
        start: Sequence[Box],
        forward: bool = False,
        since: Source = INPUT,
    ) -> None:
        self.network = network
        self.unknown: int | None = None  # a layer on the way that has no rule
        self._held = {INPUT if forward else source: start}
        self._untidy: set[Source] = set()
        links = links_to(network, source, since)
        work = limits.TRACE_WORK + limits.TRACE_WORK_PER_LAYER * len(links)
        for read, made, route in reversed(links) if forward else links:
            old, new = (read, made) if forward else (made, read)
            if not (some := self.held(old)):
                continue
            if any(isinstance(step, Opaque) for step in route):
                self.unknown = made.node
            moved = through(route, some, forward)
            if new in self._held or len(moved) > 1:
                self._untidy.add(new)
            self._held[new] = [*self._held.get(new, ()), *moved]
            if route:
                work -= len(moved) ** 2 + sum(len(held or ()) for box in moved for held in box)
            if work < 0:
                raise TooScattered

    def held(self, source: Source) -> Sequence[Box]:
        if source in self._untidy:
            self._untidy.remove(source)
            sizes = per_sample(self.network.tensor(source).shape)
            self._held[source] = united(self._held[source], sizes)
        return self._held.get(source, ())


def upstream(network: Network, ends: Sequence[Strand]) -> Iterator[Strand]:
    """The strands that `ends` depend on, each after all that read it."""
    wanted = set(ends)
    for strand in reversed(network.router.strands.made.values()):
        if strand in wanted:
            wanted.update(strand.sources)
            yield strand


def unending_field(network: Network, end: Strand, output: int) -> Runs:
    """What one output would read along an axis if the input went on: padding counts."""
    held: dict[Strand, list[Run]] = {end: [(output, output + 1)]}
    some: Runs = ()
    for strand in upstream(network, [end]):
        some = runs.joined(held.pop(strand))
        read = strand.map.pull_unending(some) if strand.map else some
        for source in strand.sources:
            held.setdefault(source, []).extend(read)
    return some
