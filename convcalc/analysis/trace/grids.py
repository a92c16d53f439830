"""Whole numbers on a grid of positions, moved through index maps a row at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise, product
from math import prod
from operator import add, sub
from typing import Any, NamedTuple

from convcalc.indexing.maps import IndexMap
from convcalc.limits import Budget

Rows = dict[int, list[int]]
Point = tuple[int, ...]

# What one row, or one position taken on its own, costs beside its additions.
ROW_COST = 16
POINT_COST = 800
# From this many taps in a row, a running sum is cheaper than adding to each tap.
_LONG = 8


class Grid(NamedTuple):
    """A number for every combination of `indices`, the last axis running fastest."""

    indices: tuple[Sequence[int], ...]
    cells: list[int]

    @staticmethod
    def of(counts: Mapping[Point, int], rank: int, budget: Budget) -> Grid:
        indices = tuple(sorted({point[axis] for point in counts}) for axis in range(rank))
        budget.spend(prod(map(len, indices)) * 4)
        return Grid(indices, [counts.get(point, 0) for point in product(*indices)])

    def items(self) -> Iterator[tuple[Point, int]]:
        return (item for item in zip(product(*self.indices), self.cells, strict=True) if item[1])

    def _last_rows(self) -> Rows:
        last = self.indices[-1]
        return {index: self.cells[slot :: len(last)] for slot, index in enumerate(last)}

    def _rotated(self, rows: Rows) -> Grid:
        """With `rows` as the first axis in place of the last. A full turn restores the order."""
        order = sorted(rows)
        return Grid(
            (order, *self.indices[:-1]), list(chain.from_iterable(map(rows.__getitem__, order)))
        )

    def moved(self, maps: Sequence[Sequence[IndexMap]], forward: bool, budget: Budget) -> Grid:
        """Through the given maps on each axis, where paths that meet add up."""
        grid = self
        for along in reversed(maps) if any(maps) else ():
            budget.spend(len(grid.cells) + ROW_COST * len(grid.indices[-1]))
            rows = grid._last_rows()
            for index_map in along if forward else reversed(along):
                rows = rows and _through(rows, index_map, forward, budget)
            grid = grid._rotated(rows)
        return grid

    def on(self, indices: Sequence[Sequence[int]]) -> Grid:
        """The same numbers on other indices, with zero where it had none."""
        if list(map(list, indices)) == list(map(list, self.indices)):
            return self
        grid = self
        for wanted in reversed(indices):
            rows, zeros = grid._last_rows(), [0] * prod(map(len, grid.indices[:-1]))
            grid = grid._rotated({index: rows.get(index, zeros) for index in wanted})
        return grid

    def plus(self, other: Grid, budget: Budget) -> Grid:
        indices = tuple(sorted({*a, *b}) for a, b in zip(self.indices, other.indices, strict=True))
        budget.spend(2 * prod(map(len, indices)) + ROW_COST * sum(map(len, indices)))
        return Grid(indices, list(map(add, self.on(indices).cells, other.on(indices).cells)))

    def summed_onto(self, axes: Sequence[int]) -> Grid:
        """With every other axis summed away."""
        indices = tuple(self.indices[axis] for axis in axes)
        if len(indices) == len(self.indices):
            return self
        sums = dict.fromkeys(product(*indices), 0)
        for point, count in self.items():
            sums[tuple([point[axis] for axis in axes])] += count
        return Grid(indices, list(sums.values()))

    def nested(self, indices: Sequence[Sequence[int]]) -> list[Any]:
        values: list[Any] = self.on(indices).cells
        for size in map(len, reversed(indices[1:])):
            values = [values[start : start + size] for start in range(0, len(values), size or 1)]
        return values


def _targets(index_map: IndexMap, index: int, forward: bool) -> Iterable[Sequence[int]]:
    if forward:
        return [range(*run) for run in index_map.push(((index, index + 1),))]
    return (index_map.real(index),)


def _through(rows: Rows, index_map: IndexMap, forward: bool, budget: Budget) -> Rows:
    zeros = [0] * len(next(iter(rows.values())))
    cost = len(zeros) + ROW_COST
    budget.spend(len(rows) * ROW_COST * (8 if forward else 2))
    moved: Rows = {}
    steps: Rows = {}

    def deposit(targets: Sequence[int], row: list[int]) -> None:
        budget.spend(len(targets) * cost)
        for target in targets:
            moved[target] = list(map(add, moved[target], row)) if target in moved else row

    for index, row in rows.items():
        for some in _targets(index_map, index, forward):
            if isinstance(some, range) and some.step == 1 and len(some) >= _LONG:
                budget.spend(2 * cost)
                steps[some.start] = list(map(add, steps.get(some.start, zeros), row))
                steps[some.stop] = list(map(sub, steps.get(some.stop, zeros), row))
            else:
                deposit(some, row)
    level = zeros
    for start, stop in pairwise(sorted(steps)):
        level = list(map(add, level, steps[start]))
        if any(level):
            deposit(range(start, stop), level)
    return moved
