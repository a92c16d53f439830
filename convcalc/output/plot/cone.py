"""The panel for one position axis: what an output reads in each layer, down to the input."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from convcalc.analysis.trace import Trace
from convcalc.indexing import runs
from convcalc.indexing.regions import shadow
from convcalc.indexing.runs import Runs
from convcalc.output.plot import style
from convcalc.output.plot.stages import Stage
from convcalc.output.trace.views import View

_MOST_LINES = 500
_MOST_DOTS = 160
_BAR_CELLS = 300


class _Level:
    """One stage's positions, each drawn over the inputs that it stands for."""

    def __init__(self, trace: Trace, stage: Stage, row: int, causal: bool) -> None:
        self.tensor, self.row = stage.last, row
        (self.size,), region = trace.passing(stage.last)
        self.held = shadow(region, 0)
        field, length = stage.fields[0], trace.sizes[0]
        if field.jump is None or field.start is None or (self.size == 1 and field.rf is None):
            self.step = length / self.size
            self.origin = (self.step - 1) / 2
        else:
            self.step = float(field.jump)
            reach = (field.local_rf or 1) - 1
            self.origin = field.start + (reach if causal else reach / 2)
        if self.size == 1 and self.held and trace.region:
            first, last = trace.runs[0][0][0], trace.runs[0][-1][1] - 1
            self.origin = last if causal else (first + last) / 2

    def x(self, position: float) -> float:
        return self.origin + position * self.step

    def ends(self) -> tuple[float, float]:
        return self.x(self.held[0][0]), self.x(self.held[-1][1] - 1)


def draw_cone(panel: Axes, trace: Trace, stages: Sequence[Stage]) -> None:
    causal = bool(stages[-1].fields[0].causal())
    levels = [_Level(trace, stage, row, causal) for row, stage in enumerate(stages)]
    taking_part = [level for level in levels if level.held]
    length, local = trace.sizes[0], trace.local_fields[0] or ()
    # Below an axis-wide layer a long input is read whole, and the cone above would be a line.
    cut = not trace.fields[0] and _MOST_DOTS <= 8 * runs.size(local) < trace.total
    view = View.of(local if cut else runs.joined(trace.runs[0] + local), length, 48)
    ends = [x for level in taking_part for x in level.ends() if not cut]
    left, right = min([view.start, *ends]), max([view.stop - 1, *ends])
    margin = max((right - left) / 60, 0.5)
    left, right = left - margin, right + margin
    lefts, rights = zip(*(level.ends() for level in taking_part), strict=True)
    rows = [level.row for level in taking_part]
    panel.fill_betweenx(rows, lefts, rights, color=style.BLUE, alpha=0.07, linewidth=0)
    for lower, upper in pairwise(levels):
        lines = _lines(trace, lower, upper)
        width = 0.7 if len(lines) < 130 else 0.4
        panel.add_collection(LineCollection(lines, colors=style.BLUE, linewidths=width, alpha=0.4))
    for level in levels:
        _draw_level(panel, level, left, right)
    for start, stop in ((left, -0.5), (length - 0.5, right)):
        if stop - start > margin:
            panel.axvspan(start, stop, color=style.ORANGE, alpha=0.08, linewidth=0)
            if stop - start > (right - left) / 10:
                middle = (start + stop) / 2
                panel.text(middle, 0, "padding", color=style.ORANGE, ha="center", va="center")
    panel.set_xlim(left, right)
    style.whole_numbers(panel.xaxis, right)
    panel.set_xlabel(f"input position{', near the local field' if cut else ''}")


def _draw_level(panel: Axes, level: _Level, left: float, right: float) -> None:
    row = level.row
    first = max(int((left - level.origin) / level.step), 0)
    stop = min(int((right - level.origin) / level.step) + 1, level.size)
    held = runs.clipped(level.held, first, stop)
    gaps = [later - stop + 1 for (_, stop), (later, _) in pairwise(held)]
    apart = 1 if runs.size(held) > len(held) else min(gaps, default=level.size)
    area = min(max(1100 * apart * level.step / (right - left), 4), 22)
    if stop - first <= _MOST_DOTS:
        idle = [level.x(t) for t in range(first, stop) if not runs.holds(held, t)]
        panel.scatter(
            idle,
            [row] * len(idle),
            s=min(area, 900 / (stop - first or 1)) / 2,
            color="#cbd5e1",
            linewidths=0,
            zorder=2,
        )
    else:
        panel.plot([level.x(first), level.x(stop - 1)], [row, row], color=style.FAINT, zorder=0)
    if runs.size(held) <= _MOST_DOTS:
        xs = list(map(level.x, runs.members(held)))
        panel.scatter(xs, [row] * len(xs), s=area, color=style.BLUE, linewidths=0, zorder=3)
    else:
        _draw_bars(panel, level, held)


def _draw_bars(panel: Axes, level: _Level, held: Runs) -> None:
    """Too many for dots. Stretches too fine to tell apart are drawn paler."""
    scale = -((held[-1][1] - held[0][0]) // -_BAR_CELLS)
    view = View(held[0][0], held[-1][1], scale)
    pieces: list[tuple[Runs, float]] = [(held, 1)]
    if len(held) > _BAR_CELLS / 2:
        cells = list(zip(view.cells, view.tally(held), strict=True))
        pieces = [
            (runs.joined((c * scale, (c + 1) * scale) for c, n in cells if n >= least), alpha)
            for least, alpha in ((1, 0.5), (scale, 1))
        ]
    for some, alpha in pieces:
        bars = [(level.x(start - 0.5), (stop - start) * level.step) for start, stop in some]
        panel.broken_barh(
            bars, (level.row - 0.08, 0.16), color=style.BLUE, alpha=alpha, linewidth=0
        )


def _lines(trace: Trace, lower: _Level, upper: _Level) -> list[list[tuple[float, float]]]:
    """From each position to those that it reads one stage down; none if they are too many."""
    count, layers = runs.size(upper.held), upper.tensor.node - lower.tensor.node
    if count > _MOST_DOTS or count * layers > _MOST_LINES * 4:
        return []
    lines: list[list[tuple[float, float]]] = []
    for position in runs.members(upper.held):
        read = shadow(trace.read_by(upper.tensor, [position], lower.tensor), 0)
        if len(lines) + runs.size(read) > _MOST_LINES:
            return []
        top = (upper.x(position), upper.row)
        lines += [[top, (lower.x(t), lower.row)] for t in runs.members(read)]
    return lines
