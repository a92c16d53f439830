"""Sets of tensor elements as unions of boxes, and how each step moves them either way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from convcalc.indexing import runs
from convcalc.indexing.runs import Run, Runs
from convcalc.indexing.steps import Along, Merge, Opaque, Permute, Split, Step

# One set per axis; None is the whole axis, whatever its size. No axis is ever empty.
Box = tuple[Runs | None, ...]


def whole(size: int) -> Runs:
    return ((0, size),)


def forward(step: Step, box: Box) -> list[Box]:
    """The outputs of a step that read anything in `box`."""
    match step:
        case Along(axis, index_map):
            return _along(box, axis, index_map.push, index_map.size_in, index_map.size_out)
        case Permute(order):
            return [tuple(box[axis] for axis in order)]
        case Split(axis, sizes):
            return _split(box, axis, sizes)
        case Merge(axis, sizes):
            return _merged(box, axis, sizes)
        case Opaque(_, shape):
            return [(None,) * len(shape)]


def backward(step: Step, box: Box) -> list[Box]:
    """The inputs of a step that anything in `box` reads."""
    match step:
        case Along(axis, index_map):
            return _along(box, axis, index_map.pull, index_map.size_out, index_map.size_in)
        case Permute(order):
            return [tuple(box[order.index(axis)] for axis in range(len(order)))]
        case Split(axis, sizes):
            return _merged(box, axis, sizes)
        case Merge(axis, sizes):
            return _split(box, axis, sizes)
        case Opaque(shape, _):
            return [(None,) * len(shape)]


def _along(box: Box, axis: int, move: Callable[[Runs], Runs], old: int, new: int) -> list[Box]:
    moved = move(box[axis] or whole(old))
    return [(*box[:axis], _tidy(moved, new), *box[axis + 1 :])] if moved else []


def _tidy(some: Runs, size: int) -> Runs | None:
    return None if some == whole(size) else some


def _merged(box: Box, axis: int, sizes: Sequence[int]) -> list[Box]:
    flat: Runs = whole(1)
    for some, size in zip(box[axis:], sizes, strict=False):
        if some is None:
            flat = tuple((start * size, stop * size) for start, stop in flat)
        else:
            runs.afford(runs.size(flat) * len(some))
            rows = runs.members(flat)
            flat = runs.joined((row * size + a, row * size + b) for row in rows for a, b in some)
    return [(*box[:axis], _tidy(flat, prod(sizes)), *box[axis + len(sizes) :])]


def _split(box: Box, axis: int, sizes: Sequence[int]) -> list[Box]:
    return [(*box[:axis], *piece, *box[axis + 1 :]) for piece in _pieces(box[axis], sizes)]


def _pieces(flat: Runs | None, sizes: Sequence[int]) -> list[Box]:
    """A flat set as boxes over `sizes`: rows that hold the same columns share a box."""
    if flat is None or len(sizes) <= 1:
        return [(flat,) * len(sizes)]
    width = prod(sizes[1:])
    full_rows: list[Run] = []
    partial: dict[int, list[Run]] = {}
    for start, stop in flat:
        first, last = start // width, (stop - 1) // width
        full_rows.append((first + 1, last))
        for row in {first, last}:
            run = (max(start - row * width, 0), min(stop - row * width, width))
            partial.setdefault(row, []).append(run)
    rows_by_columns: dict[Runs, list[Run]] = {whole(width): full_rows}
    for row, columns in partial.items():
        rows_by_columns.setdefault(tuple(columns), []).append((row, row + 1))
    return [
        (_tidy(rows, sizes[0]), *piece)
        for columns, unjoined in rows_by_columns.items()
        if (rows := runs.joined(unjoined))
        for piece in _pieces(_tidy(columns, width), sizes[1:])
    ]
