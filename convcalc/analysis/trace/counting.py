"""How many paths join an output to each input.

A path is a chain of positions, one in each layer on the way. Channels decide whether there is a
path, but never multiply it, so the counts are kept as one grid for each set of channels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import product
from math import prod

from convcalc import limits
from convcalc.analysis.fields.places import Places
from convcalc.analysis.network import Network
from convcalc.analysis.trace.grids import POINT_COST, ROW_COST, Grid, Point
from convcalc.analysis.trace.sweep import links_to, through
from convcalc.errors import LimitError, SpecError
from convcalc.graph import TensorId
from convcalc.indexing import runs
from convcalc.indexing.boxes import Box
from convcalc.indexing.maps import IndexMap, Repeat
from convcalc.indexing.regions import Block, filled, volume
from convcalc.indexing.steps import Along, Merge, Permute, Route, Split, Step
from convcalc.limits import Budget


def count_paths(network: Network, source: TensorId, start: Box, forward: bool) -> Grid:
    """From the positions `start` of `source` back to the input, or from those of the input on."""
    reads = network.reads
    if reads.is_listed(source) and (
        reads.listing.masks.applied or reads.places(source)[:3] != reads.periodic_places(source)[:3]
    ):
        raise SpecError(
            "paths are not counted behind a mask, a loop or a reshape that mixes axes",
            fix="leave out --counts, or use an earlier layer",
        )
    places, budget = cache(reads.periodic_places), Budget(limits.COUNT_WORK, _too_much_work)
    first, last = (network.input_id, source) if forward else (source, network.input_id)
    block = filled(start, places(first).sizes)
    budget.spend(volume((block,)) + ROW_COST * sum(map(runs.size, block)))
    ones = Grid(tuple(list(runs.members(some)) for some in block), [1] * volume((block,)))
    held: dict[TensorId, dict[Box, Grid]] = {first: {(None,) * places(first).rank: ones}}
    links = links_to(network, source)
    uses = Counter(link.read if forward else link.made for link in links)
    for read, made, route in reversed(links) if forward else links:
        old, new = (read, made) if forward else (made, read)
        crossing = _Crossing(route, places(read), places(made), forward, budget)
        grids = held.setdefault(new, {})
        for item in held.get(old, {}).items():
            for channels, grid in crossing.moved(*item):
                grids[channels] = grids[channels].plus(grid, budget) if channels in grids else grid
        uses[old] -= 1
        if not uses[old]:
            held.pop(old, None)
    grids = held.get(last) or {(): Grid(([],) * len(start), [])}
    total = reduce(lambda a, b: a.plus(b, budget), grids.values())
    if max(total.cells, default=0).bit_length() > limits.COUNT_BITS:
        raise LimitError(
            f"the number of paths is past the limit of 2**{limits.COUNT_BITS}",
            fix="use an earlier layer",
        )
    return total


def _too_much_work() -> LimitError:
    return LimitError(
        f"counting these paths is past the limit of {limits.COUNT_WORK:,} additions",
        fix="count for one output with --at, or use a smaller input or an earlier layer",
    )


class _Crossing:
    """Counts taken along one route."""

    def __init__(
        self, route: Route, read: Places, made: Places, forward: bool, budget: Budget
    ) -> None:
        self.route, self.forward, self.budget = route, forward, budget
        self.old, self.new = (read, made) if forward else (made, read)
        self.apart = _taken_apart(route, read, made)

    def moved(self, channels: Box, grid: Grid) -> Iterator[tuple[Box, Grid]]:
        if self.apart is None:
            yield from self._point_by_point(channels, grid)
            return
        channel_steps, maps = self.apart
        if (grid := grid.moved(maps, self.forward, self.budget)).cells:
            for moved in through(channel_steps, [channels], self.forward):
                yield moved, grid

    def _point_by_point(self, channels: Box, grid: Grid) -> Iterator[tuple[Box, Grid]]:
        self.budget.spend(len(grid.cells) * POINT_COST)
        reached: Counter[tuple[Block, Box]] = Counter()
        for point, count in grid.items():
            elements = self.old.spread(tuple(((i, i + 1),) for i in point), channels)
            self.budget.spend(ROW_COST * sum(len(some or ()) for box in elements for some in box))
            for target in self.new.located(through(self.route, elements, self.forward)):
                reached[target] += count
        counts: dict[Box, Counter[Point]] = {}
        for (block, moved), count in reached.items():
            self.budget.spend(volume((block,)) * ROW_COST)
            tally = counts.setdefault(moved, Counter())
            for point in product(*map(runs.members, block)):
                tally[point] += count
        for moved, tally in counts.items():
            yield moved, Grid.of(tally, len(grid.indices), self.budget)


def _taken_apart(
    route: Route, read: Places, made: Places
) -> tuple[list[Step], list[list[IndexMap]]] | None:
    """The route as steps on the channels and maps on each position axis, if it never mixes them."""
    if not route and (read.axes, read.unpacking) == (made.axes, made.unpacking):
        return [], []
    if read.unpacking or made.unpacking:
        return None
    held = [read.axes.index(axis) if axis in read.axes else None for axis in range(read.rank)]
    channel_steps: list[Step] = []
    maps: list[list[IndexMap]] = [[] for _ in read.axes]
    for step in route:
        if isinstance(step, Along):
            if isinstance(step.map, Repeat) and held[step.axis] is None:
                held[step.axis] = _regained(step.axis, held, made.axes)
            if (position := held[step.axis]) is not None:
                maps[position] += [] if step.map.identity else [step.map]
                continue
        elif isinstance(step, Permute):
            held = [held[axis] for axis in step.order]
        elif isinstance(step, Split | Merge):
            old, new = (1, len(step.sizes)) if isinstance(step, Split) else (len(step.sizes), 1)
            axes = slice(step.axis, step.axis + old)
            if any(position is not None for position in held[axes]) and prod(step.sizes) > 1:
                return None
            held[axes] = [None] * new
        else:
            return None
        channel_steps.append(step)
    for position, (axis, size) in enumerate(zip(made.axes, made.sizes, strict=True)):
        along = maps[position]
        ends = along[-1].size_out if along else read.sizes[position]
        if ends != size or (size > 1 and (axis is None or held[axis] != position)):
            return None
    return channel_steps, maps


def _regained(axis: int, held: Sequence[int | None], made: Sequence[int | None]) -> int | None:
    """The collapsed position axis that a broadcast along `axis` brings back."""
    return made.index(axis) if axis in made and made.index(axis) not in held else None
