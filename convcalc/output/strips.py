"""Positions along an axis or in a plane, drawn with characters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from convcalc.analysis.trace.grids import Grid
from convcalc.indexing import boxes, runs
from convcalc.indexing.regions import Region, shadow
from convcalc.indexing.runs import Runs
from convcalc.output.figures import number_text

ALL, SOME, PADDING, NONE = "█", "▒", "░", "."
SHADES = "░▒▓█"
_ROWS = 24
_CHART_ROWS = 6


class View(NamedTuple):
    """The stretch of an axis that a picture shows, cut into cells of `scale` positions.

    Cell i holds the positions from i·scale on, so no cell straddles the start of the input.
    """

    start: int
    stop: int
    scale: int

    @staticmethod
    def of(shown: Runs, size: int, room: int) -> View:
        """The whole axis, unless `shown` would lose detail or shrink to a speck on it."""
        first, end = (shown[0][0], shown[-1][1]) if shown else (0, size)
        start, stop = min(first, 0), max(end, size)
        if stop - start > room and (end - first <= room or 2 * (end - first) < stop - start):
            spare = room - (end - first)
            margin = min(spare // 2, max(end - first, 4)) if spare >= 0 else (end - first) // 8
            start, stop = max(first - margin, start), min(end + margin, stop)
        view = View(start, stop, -((stop - start) // -room))
        return (
            view if len(view.cells) <= room else View(start, stop, -((stop - start) // (1 - room)))
        )

    @property
    def cells(self) -> range:
        return range(self.start // self.scale, (self.stop - 1) // self.scale + 1)

    def slot(self, position: int) -> int:
        return position // self.scale - self.start // self.scale

    def tally(self, some: Runs) -> list[int]:
        """How many of the positions lie in each cell."""
        cells, scale = self.cells, self.scale
        counts = [0] * len(cells)
        for start, stop in runs.clipped(some, cells.start * scale, cells.stop * scale):
            for cell in range(start // scale, (stop - 1) // scale + 1):
                counts[cell - cells.start] += min(stop, (cell + 1) * scale) - max(
                    start, cell * scale
                )
        return counts

    def edges(self, size: int) -> tuple[int, int]:
        """The first and last position in its cells, with no more padding than the view shows."""
        end = min(self.cells.stop * self.scale, max(size, self.stop))
        return max(self.cells.start * self.scale, min(self.start, 0)), end - 1


def _sign(held: int, real: int, in_field: int) -> str:
    return ALL if held == real > 0 else SOME if held else PADDING if in_field else NONE


def _ruler(view: View, size: int, marks: Sequence[int], cell: int = 1) -> str:
    """Positions under their cells, as many as fit: the ends first, then `marks`."""
    first, last = view.edges(size)
    width = len(view.cells) * cell
    line = [" "] * max(width, len(str(first)))
    for position in dict.fromkeys([first, last, *marks]):
        label = str(position)
        start = view.slot(position) * cell if position != last else max(width - len(label), 0)
        stop = start + len(label)
        if stop <= len(line) and not "".join(line[max(start - 1, 0) : stop + 1]).strip():
            line[start:stop] = label
    return "".join(line).rstrip()


def _marks(held: Runs, view: View) -> list[int]:
    return [*([held[0][0], held[-1][1] - 1] if held else []), *([0] if view.start < 0 else [])]


def _cell_width(view: View, room: int) -> int:
    """Few positions are drawn wider, and apart."""
    return 3 if len(view.cells) * 3 <= room and view.scale == 1 else 1


def strip(held: Runs, field: Runs, size: int, room: int) -> tuple[list[str], list[View]]:
    view = View.of(runs.joined(held + field), size, room)
    signs = map(_sign, view.tally(held), view.tally(boxes.whole(size)), view.tally(field))
    cell = _cell_width(view, room)
    line = "".join(sign if cell == 1 else f"{sign * 2} " for sign in signs)
    return [line.rstrip(), _ruler(view, size, _marks(held, view), cell)], [view]


def _plane(shown: Sequence[Runs], sizes: Sequence[int], room: int) -> list[View]:
    """The views down and across. They share a scale, unless that leaves one too few cells."""
    rooms = _ROWS, max((room - len(str(sizes[0])) - 3) // 2, 2)
    views = list(map(View.of, shown, sizes, rooms))
    alike = [view._replace(scale=max(view.scale for view in views)) for view in views]
    fits = all(8 <= len(view.cells) <= most for view, most in zip(alike, rooms, strict=True))
    return alike if fits else views


def _framed(
    rows: Sequence[str], views: Sequence[View], held: Sequence[Runs], sizes: Sequence[int]
) -> list[str]:
    down, across = views
    first, last = down.edges(sizes[0])
    labels = {down.slot(mark): str(mark) for mark in [first, last, *_marks(held[0], down)]}
    width = max(map(len, labels.values()))
    ruler = _ruler(across, sizes[1], _marks(held[1], across), 2)
    lines = [f"{labels.get(slot, ''):>{width}} {row}".rstrip() for slot, row in enumerate(rows)]
    return [*lines, f"{'':{width}} {ruler}"]


def plane(
    region: Region, fields: Sequence[Runs], sizes: Sequence[int], room: int
) -> tuple[list[str], list[View]]:
    held = [shadow(region, axis) for axis in (0, 1)]
    shown = [runs.joined(some + field) for some, field in zip(held, fields, strict=True)]
    down, across = views = _plane(shown, sizes, room)

    def tally(blocks: Sequence[Sequence[Runs]]) -> list[list[int]]:
        sides = [(down.tally(rows), across.tally(columns)) for rows, columns in blocks]
        return [
            [sum(rows[y] * columns[x] for rows, columns in sides) for x in range(len(across.cells))]
            for y in range(len(down.cells))
        ]

    layers = tally(region), tally([list(map(boxes.whole, sizes))]), tally([fields])
    rows = ["".join(map(_square, map(_sign, *row))) for row in zip(*layers, strict=True)]
    return _framed(rows, views, held, sizes), views


def _square(sign: str) -> str:
    return f"{sign} " if sign == NONE else sign * 2


def chart(counts: Grid, size: int, room: int) -> tuple[list[str], list[View]]:
    """Bars of the mean count in each cell. Any count above zero shows."""
    held = runs.of(index for (index,), _ in counts.items())
    view = View.of(held, size, max(room - 9, 2))
    sums: Counter[int] = Counter()
    for (index,), count in counts.items():
        sums[view.slot(index)] += count
    means = [Fraction(sums[slot], real) for slot, real in enumerate(view.tally(boxes.whole(size)))]
    peak, cell = max(means), _cell_width(view, room - 9)
    label, rows = number_text(peak), min(_CHART_ROWS, ceil(peak))
    heights = [ceil(mean * rows / peak) for mean in means]
    lines = []
    for level in range(rows, 0, -1):
        signs = [ALL if height >= level else NONE if level == 1 else " " for height in heights]
        bars = "".join(sign if cell == 1 else f"{sign * 2} " for sign in signs)
        lines.append(f"{label if level == rows else '':>{len(label)}} {bars}".rstrip())
    return [*lines, f"{'':{len(label)}} {_ruler(view, size, _marks(held, view), cell)}"], [view]


def shaded(
    counts: Grid, region: Region, sizes: Sequence[int], room: int
) -> tuple[list[str], list[View]]:
    """The mean count in each cell, in quarters of the highest."""
    held = [shadow(region, axis) for axis in (0, 1)]
    down, across = views = _plane(held, sizes, room)
    sums: Counter[tuple[int, int]] = Counter()
    for (y, x), count in counts.items():
        sums[down.slot(y), across.slot(x)] += count
    heights, widths = down.tally(boxes.whole(sizes[0])), across.tally(boxes.whole(sizes[1]))
    means = [
        [Fraction(sums[y, x], height * width) for x, width in enumerate(widths)]
        for y, height in enumerate(heights)
    ]
    peak, signs = max(map(max, means)), NONE + SHADES
    rows = ["".join(_square(signs[ceil(mean * 4 / peak)]) for mean in row) for row in means]
    return _framed(rows, views, held, sizes), views


def numbers(counts: Grid, positions: Sequence[Runs], room: int) -> list[str] | None:
    """Every count under its position, where that fits."""
    if any(runs.size(some) > _ROWS for some in positions):
        return None
    *down, across = indices = [list(runs.members(some)) for some in positions]
    rows = counts.nested(indices) if down else [counts.nested(indices)]
    labels = list(map(str, down[0])) if down else ["paths"]
    cell = max(len(str(max(counts.cells))), len(str(across[-1])))

    def lines() -> Iterator[str]:
        for label, row in zip(["" if down else "at", *labels], [across, *rows], strict=True):
            cells = (f"{count if count or row is across else NONE:>{cell}}" for count in row)
            yield f"{label:>{max(map(len, labels))}}  {' '.join(cells)}"

    table = list(lines())
    return table if len(table[0]) <= room else None
