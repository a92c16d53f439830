"""Unions of boxes in one canonical form, so that a rectangle is always a single box."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod

from convcalc.indexing import boxes, runs
from convcalc.indexing.boxes import Box
from convcalc.indexing.runs import Run, Runs

# A box with every axis spelt out. The blocks of a region never overlap.
Block = tuple[Runs, ...]
Region = tuple[Block, ...]


def filled(box: Box, sizes: Sequence[int]) -> Block:
    return tuple([some or boxes.whole(size) for some, size in zip(box, sizes, strict=True)])


def region_of(blocks: Iterable[Block]) -> Region:
    """The union: indices of the first axis that hold the same rest share a block."""
    blocks = tuple(dict.fromkeys(blocks))
    if len(blocks) < 2:
        return blocks
    if len(blocks[0]) == 1:
        return ((runs.joined(run for (some,) in blocks for run in some),),)
    rows_by_rest: dict[Block, list[Run]] = {}
    for holders, rows in _rows_by_holders([block[0] for block in blocks]).items():
        for rest in region_of(blocks[index][1:] for index in holders):
            rows_by_rest.setdefault(rest, []).extend(rows)
    return tuple(sorted((runs.joined(rows), *rest) for rest, rows in rows_by_rest.items()))


def _rows_by_holders(sets: Sequence[Runs]) -> dict[frozenset[int], list[Run]]:
    if len(set(sets)) == 1:
        return {frozenset(range(len(sets))): list(sets[0])}
    edges: dict[int, set[int]] = {}
    for index, some in enumerate(sets):
        for run in some:
            for edge in run:
                edges.setdefault(edge, set()).add(index)
    rows: dict[frozenset[int], list[Run]] = {}
    holders: frozenset[int] = frozenset()
    for start, stop in pairwise(sorted(edges)):
        if holders := holders ^ edges[start]:
            rows.setdefault(holders, []).append((start, stop))
    return rows


def united(some: Sequence[Box], sizes: Sequence[int]) -> list[Box]:
    """The same elements in few boxes."""
    whole = [boxes.whole(size) for size in sizes]
    return [
        tuple([None if held == every else held for held, every in zip(block, whole, strict=True)])
        for block in region_of(filled(box, sizes) for box in some)
    ]


def volume(region: Region) -> int:
    return sum(prod(map(runs.size, block)) for block in region)


def shadow(region: Region, axis: int) -> Runs:
    """The indices of one axis at which the region holds anything."""
    return runs.joined(run for block in region for run in block[axis])
