"""The stretch of an axis that a picture shows, cut into equal cells."""

from __future__ import annotations

from typing import NamedTuple

from convcalc.indexing import runs
from convcalc.indexing.runs import Runs


class View(NamedTuple):
    """Cell i holds the positions from i·scale on, so no cell straddles the start of the input."""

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
        """The first and last position in its cells; past `size`, only padding that is shown."""
        end = min(self.cells.stop * self.scale, max(size, self.stop))
        return max(self.cells.start * self.scale, min(self.start, 0)), end - 1
