"""A table that never cuts a cell short, drawn with Rich's boxes, cell widths and styles.

Rich's own `Table` measures cell by cell, which is slow for thousands of rows, and its `Console`
takes longer to import than most answers take to compute.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from rich import box
from rich.cells import cell_len, chop_cells

from convcalc.output import text

_GAP = 2
# Where a word that is too long for its column breaks.
_PIECES = r".*?(?:[_=.,×→]|[a-z](?=[A-Z]))|.+"
_NUMBERS = r"\d[\d.]*.?"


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
    numbers = re.findall(_NUMBERS, " ".join(set(column.cells)))
    return min(_natural(column), max([column.least, *map(len, numbers)]))


def fits(columns: Sequence[Column], wrapping: bool) -> bool:
    """Whether the terminal has room, as it is or with every column at its narrowest."""
    room = text.width()
    if room is None:
        return True
    widths = map(_narrowest if wrapping else _natural, columns)
    return sum(widths) + (1 if wrapping else _GAP) * (len(columns) - 1) <= room


def breaks_words(columns: Sequence[Column]) -> bool:
    """Whether some word would be split over two lines."""
    return any(
        _length(cell) - _length(cell.lstrip()) + _length(word) > width
        for column, width in zip(columns, _spacing(columns)[1], strict=True)
        for cell in set(column.cells)
        for word in cell.split()
    )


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
        for index, piece in enumerate([word] if fitting else re.findall(_PIECES, word)):
            joined = lines[-1] + " " * (index == 0) + piece if lines[-1] else indent + piece
            if _length(joined) <= width:
                lines[-1] = joined
            else:
                chopped = [indent + part for part in chop_cells(piece, width - len(indent))]
                lines[len(lines) - (not lines[-1]) :] = chopped
    return lines


def print_grid(columns: Sequence[Column]) -> None:
    gap, widths = _spacing(columns)
    frame = box.SIMPLE_HEAD if text.takes_unicode(sys.stdout) else box.ASCII
    divider = frame.mid_vertical.ljust(gap)
    coloured = text.coloured(sys.stdout)
    cells = (_drawn(*pair, coloured) for pair in zip(columns, widths, strict=True))
    blanks = [" " * width for width in widths]
    lines = [
        divider.join(part or blank for part, blank in zip(parts, blanks, strict=True)).rstrip(" ")
        for row in zip(*cells, strict=True)
        for parts in zip_longest(*row)
    ]
    spans = [widths[0], *(width + gap - 1 for width in widths[1:])]
    lines.insert(1, frame.get_row(spans, "head", edge=False))
    print("\n".join(lines))


def _spacing(columns: Sequence[Column]) -> tuple[int, list[int]]:
    """The gap between columns, and their widths. The gap shrinks if that makes the table fit."""
    widths, tight = _widths(columns, _GAP), _widths(columns, 1)
    saves_wrapping = widths != tight == [_natural(column) for column in columns]
    too_wide = sum(widths) + _GAP * (len(widths) - 1) > (text.width() or sys.maxsize)
    return (1, tight) if saves_wrapping or too_wide else (_GAP, widths)


def _drawn(column: Column, width: int, coloured: bool) -> list[list[str]]:
    """The lines of the header and of each cell, filled to the width."""

    def filled(line: str, style: str) -> str:
        fill = " " * (width - _length(line))
        line = _styled(line, style) if coloured else line
        return fill + line if column.right else line + fill

    @cache
    def lines_of(cell: str, style: str) -> list[str]:
        shown = text.printable(cell)
        lines = [shown] if _length(shown) <= width else _wrapped(shown, width)
        return [filled(line, style) for line in lines]

    styles = (column.styles.get(row, column.style) for row in range(len(column.cells)))
    return [[filled(text.printable(column.header), "bold")], *map(lines_of, column.cells, styles)]


def _styled(line: str, style: str) -> str:
    from rich.style import Style

    return Style.parse(style).render(line)
