"""A Rich table that never cuts a cell short, and stays quick for many thousands of rows."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table

from convcalc.output import text

_GAP = 2
_ROWS_AT_ONCE = 2_000
# Where a word that is too long for its column breaks.
_PIECES = re.compile(r"[^_=.,×→]*[_=.,×→]|.+")
_NUMBERS = re.compile(r"\d[\d.]*.?")


class Column(NamedTuple):
    header: str
    cells: Sequence[str]
    right: bool = False
    style: str = ""
    styles: Mapping[int, str] = {}  # by row, in place of `style`
    least: int | None = None  # it may wrap down to this width; by default it never wraps


def _length(cell: str) -> int:
    return len(cell) if cell.isascii() else cell_len(cell)


def _natural(column: Column) -> int:
    return max(_length(text.printable(cell)) for cell in {column.header, *column.cells})


def _narrowest(column: Column) -> int:
    """The least width to which a column wraps without breaking a number."""
    if column.least is None:
        return _natural(column)
    numbers = _NUMBERS.findall(" ".join(set(column.cells)))
    return min(_natural(column), max([column.least, *map(len, numbers)]))


def fits(columns: Sequence[Column], wrapping: bool) -> bool:
    """Whether the terminal has room, as it is or with every column at its narrowest."""
    room = text.width()
    if room is None:
        return True
    widths = map(_narrowest if wrapping else _natural, columns)
    return sum(widths) + (1 if wrapping else _GAP) * (len(columns) - 1) <= room


def _widths(columns: Sequence[Column], gap: int) -> list[int]:
    widths = [_natural(column) for column in columns]
    excess = sum(widths) + gap * (len(widths) - 1) - (text.width() or sys.maxsize)
    if excess > 0:
        least = [_narrowest(column) for column in columns]
        for _ in range(min(excess, sum(widths) - sum(least))):
            widths[max(range(len(widths)), key=lambda i: widths[i] - least[i])] -= 1
    return widths


def _wrapped(cell: str, width: int) -> list[str]:
    indent = " " * min(len(cell) - len(cell.lstrip()), width // 2)
    lines = [""]
    for word in cell.split():
        fitting = len(indent) + _length(word) <= width
        for index, piece in enumerate([word] if fitting else _PIECES.findall(word)):
            joined = lines[-1] + " " * (index == 0) + piece if lines[-1] else indent + piece
            if _length(joined) <= width:
                lines[-1] = joined
            else:
                chopped = [indent + part for part in chop_cells(piece, width - len(indent))]
                lines[len(lines) - (not lines[-1]) :] = chopped
    return lines


def print_grid(columns: Sequence[Column]) -> None:
    gap = _GAP
    widths, tight = _widths(columns, gap), _widths(columns, 1)
    saves_wrapping = widths != tight == [_natural(column) for column in columns]
    if saves_wrapping or sum(widths) + gap * (len(widths) - 1) > (text.width() or sys.maxsize):
        gap, widths = 1, tight
    stacks = []
    for column, width in zip(columns, widths, strict=True):
        shown = {cell: text.printable(cell) for cell in set(column.cells)}
        lines = {
            cell: [s] if _length(s) <= width else _wrapped(s, width) for cell, s in shown.items()
        }
        stacks.append([lines[cell] for cell in column.cells])
    heights = [max(map(len, row)) for row in zip(*stacks, strict=True)]
    colour = text.coloured(sys.stdout)
    console = Console(
        width=sum(widths) + _GAP * len(widths),
        force_terminal=colour,
        force_jupyter=False,
        color_system="standard" if colour else None,
    )
    for start in range(0, len(heights) or 1, _ROWS_AT_ONCE):
        rows = range(start, min(start + _ROWS_AT_ONCE, len(heights)))
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=not start, padding=0)
        body = []
        for index, (column, width, stack) in enumerate(zip(columns, widths, stacks, strict=True)):
            margin = " " * (gap - 1) * (index > 0)  # the box draws one space of the gap
            header = _segments(
                column, width, margin, [([text.printable(column.header)], 1, "bold")]
            )
            table.add_column(header, width=width + len(margin))
            cells = [(stack[r], heights[r], column.styles.get(r, column.style)) for r in rows]
            body.append(_segments(column, width, margin, cells))
        # Rich measures and wraps cell by cell, so each column goes in as one ready-made cell.
        table.add_row(*body)
        with console.capture() as capture:
            console.print(table, crop=False)
        print("\n".join(line.rstrip(" ") for line in capture.get().split("\n")[:-1]))


def _segments(
    column: Column, width: int, margin: str, cells: list[tuple[list[str], int, str]]
) -> Segments:
    """Each cell is its lines, its row's height and its style."""
    segments = []
    for style, alike in groupby(cells, key=itemgetter(2)):
        lines = [line for own, height, _ in alike for line in own + [""] * (height - len(own))]
        fills = (" " * (width - _length(line)) for line in lines)
        pairs = zip(fills, lines, strict=True)
        aligned = "".join(
            f"{margin}{f + line if column.right else line + f}\n" for f, line in pairs
        )
        segments.append(Segment(aligned, Style.parse(style)))
    return Segments(segments)
