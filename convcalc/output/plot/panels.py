"""The panels of a plot: the field's growth, the cone of one output, and its path counts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import isnan, nan
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, PowerNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import (
    FuncFormatter,
    MaxNLocator,
    NullLocator,
    PercentFormatter,
    StrMethodFormatter,
)
from numpy.typing import NDArray

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.network import Network
from convcalc.analysis.trace import Trace
from convcalc.errors import SpecError
from convcalc.graph import TensorId
from convcalc.indexing import boxes, runs
from convcalc.indexing.regions import shadow, volume
from convcalc.indexing.runs import Runs
from convcalc.output.figures import number_text, rf_text
from convcalc.output.strips import View

INK, MUTED, FAINT = "#1f2937", "#6b7280", "#e5e7eb"
BLUE, ORANGE = "#2563eb", "#ea580c"
AXIS_COLOURS = (BLUE, "#0d9488", "#9333ea")
# An input this many times the field would flatten the curve on a linear scale.
_LOGARITHMIC = 12
_MOST_LINES = 500
_MOST_DOTS = 160
_BAR_CELLS = 300
_PIXELS = 400
# It starts well above white, so that the least read input differs from one that is not read.
_COLOURS = ListedColormap(colormaps["YlGnBu"](np.linspace(0.1, 1, 256))).with_extremes(bad="white")


SETTINGS = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # a layer's name may hold dollar signs
    "axes.edgecolor": MUTED,
    "axes.labelcolor": MUTED,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "convcalc",  # the same network gives the same file
}


def _whole_numbers(axis: Axis, largest: float) -> None:
    axis.set_major_locator(
        MaxNLocator(7 if largest < 1e5 else 4, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    )
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


class Stage(NamedTuple):
    """A row of the picture: layers in sequence that have the same field."""

    tensors: Sequence[TensorId]  # the first changed the field, and names the stage
    fields: tuple[Field, ...]

    @property
    def last(self) -> TensorId:
        """The last tensor that has this field, with any shortcut added."""
        return self.tensors[-1]


def draw_growth(panel: Axes, network: Network, stages: Sequence[Stage]) -> None:
    """The field layer by layer, against the size of the input."""
    curves: dict[tuple[tuple[float, bool], ...], list[str]] = {}
    sizes: dict[int, list[str]] = {}
    for axis, size in enumerate(network.input_sizes):
        fields = [stage.fields[axis] for stage in stages]
        # A listed field that is global has no local part, and spans the input.
        points = tuple((f.local_rf or (size if f.listed else nan), f.rf is None) for f in fields)
        letter = network.layout[network.position_axes[axis]]
        curves.setdefault(points, []).append(letter)
        sizes.setdefault(size, []).append(letter)
    for index, (points, letters) in enumerate(curves.items()):
        colour = AXIS_COLOURS[index % len(AXIS_COLOURS)]
        spans, rows = [float(span) for span, _ in points], range(len(points))
        label = f"along {', '.join(letters)}" if len(curves) > 1 else None
        panel.plot(spans, rows, color=colour, linewidth=1.4, label=label)
        faces = ["white" if unbounded else colour for _, unbounded in points]
        panel.scatter(spans, rows, s=18, c=faces, edgecolors=colour, zorder=3, clip_on=False)
    if any(unbounded for points in curves for _, unbounded in points):
        listed = any(field.listed for field in stages[-1].fields)
        label = "global" if listed else "global; local part"
        panel.scatter([], [], s=18, c="white", edgecolors=BLUE, label=label)
    for dashes, (size, letters) in enumerate(sizes.items(), start=1):
        label = f"input{' ' + ', '.join(letters) if len(sizes) > 1 else ''}: {size:,}"
        panel.axvline(float(size), color=ORANGE, linewidth=1, dashes=(4 / dashes, 2), label=label)
    widest = max([1, *(span for points in curves for span, _ in points if not isnan(span))])
    if max(sizes) > _LOGARITHMIC * widest:
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter(FuncFormatter(lambda x, _: number_text(x)))
        panel.xaxis.set_minor_locator(NullLocator())
    else:
        panel.set_xlim(0, 1.06 * max(widest, *sizes))
        _whole_numbers(panel.xaxis, max(widest, *sizes))
    panel.grid(axis="y", color=FAINT, linewidth=0.6)
    panel.set_axisbelow(True)
    panel.set_xlabel("span in input positions")
    holds = "\nfor this input size alone" * any(field.listed for field in stages[-1].fields)
    panel.set_title(f"receptive field: {rf_text(stages[-1].fields)}{holds}")
    panel.legend(loc="best", fontsize=8, frameon=True, edgecolor="none", framealpha=0.9)


class _Level:
    """One stage's positions, each drawn over the inputs that it stands for."""

    def __init__(self, trace: Trace, stage: Stage, row: int, causal: bool) -> None:
        self.tensor, self.row = stage.last, row
        # A stage may end in the queries, of which far fewer are read than of the keys.
        if trace.listed and stage.last != trace.source:
            self.tensor = max(reversed(stage.tensors), key=lambda t: volume(trace.passing(t)[1]))
        (self.size,), region = trace.passing(self.tensor)
        self.held = shadow(region, 0)
        field, length = stage.fields[0], trace.sizes[0]
        if field.jump is None or field.start is None or (self.size == 1 and field.rf is None):
            self.step = length / self.size
            self.origin = (self.step - 1) / 2
        elif field.listed:  # its start leaves out the padding, so each output stands at its frame
            self.step = float(field.jump)
            self.origin = (self.step - 1) / (1 if causal else 2)
        else:
            self.step = float(field.jump)
            reach = (field.local_rf or 1) - 1
            self.origin = field.start + (reach if causal else reach / 2)
        if self.size == 1 and self.held and trace.region:
            # Each step of a loop stands over its own inputs.
            own = Trace(trace.network, self.tensor, (0,), forward=False) if trace.listed else trace
            read = own.runs[0] or trace.runs[0]
            first, last = read[0][0], read[-1][1] - 1
            self.origin = last if causal else (first + last) / 2

    def x(self, position: float) -> float:
        return self.origin + position * self.step

    def ends(self) -> tuple[float, float]:
        return self.x(self.held[0][0]), self.x(self.held[-1][1] - 1)


def draw_cone(panel: Axes, trace: Trace, stages: Sequence[Stage]) -> None:
    """For one position axis: what an output reads in each stage, down to the input."""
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
    panel.fill_betweenx(rows, lefts, rights, color=BLUE, alpha=0.07, linewidth=0)
    for lower, upper in pairwise(levels):
        lines = _lines(trace, lower, upper)
        width = 0.7 if len(lines) < 130 else 0.4
        panel.add_collection(LineCollection(lines, colors=BLUE, linewidths=width, alpha=0.4))
    for level in levels:
        _draw_level(panel, level, left, right)
    for start, stop in ((left, -0.5), (length - 0.5, right)):
        if stop - start > margin:
            panel.axvspan(start, stop, color=ORANGE, alpha=0.08, linewidth=0)
            if stop - start > (right - left) / 10:
                middle = (start + stop) / 2
                panel.text(middle, 0, "padding", color=ORANGE, ha="center", va="center")
    panel.set_xlim(left, right)
    _whole_numbers(panel.xaxis, right)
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
        panel.plot([level.x(first), level.x(stop - 1)], [row, row], color=FAINT, zorder=0)
    if runs.size(held) <= _MOST_DOTS:
        xs = list(map(level.x, runs.members(held)))
        panel.scatter(xs, [row] * len(xs), s=area, color=BLUE, linewidths=0, zorder=3)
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
        panel.broken_barh(bars, (level.row - 0.08, 0.16), color=BLUE, alpha=alpha, linewidth=0)


def _lines(trace: Trace, lower: _Level, upper: _Level) -> list[list[tuple[float, float]]]:
    """From each position to those that it reads one stage down; none if they are too many."""
    # A listed trace goes back to the input for each position.
    layers = upper.tensor.node - (0 if trace.listed else lower.tensor.node)
    count = runs.size(upper.held)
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


def draw_paths(panel: Axes, trace: Trace) -> None:
    """For several position axes: the paths through each input, summed onto the last two."""
    views = [_view(trace, axis) for axis in (-2, -1)]
    try:
        image, label = _counted(trace, views)
    except SpecError:
        why = "paths are not counted" if trace.listed else "too many paths to count"
        image, label = _covered(trace, views), f"share read ({why})"
    (top, bottom), (left, right) = (
        (view.cells.start * view.scale - 0.5, view.cells.stop * view.scale - 0.5) for view in views
    )
    drawn = panel.imshow(
        np.ma.masked_array(image / (image.max() or 1), image == 0),
        _COLOURS,
        PowerNorm(0.5, 0, 1),
        extent=(left, right, bottom, top),
        aspect="equal" if 1 / 4 < (right - left) / (bottom - top) < 4 else "auto",
        interpolation="none",
    )
    _outline_local_field(panel, trace)
    panel.set_xlim(views[1].start - 0.5, views[1].stop - 0.5)
    panel.set_ylim(views[0].stop - 0.5, views[0].start - 0.5)
    panel.spines[:].set_visible(True)
    panel.set_anchor("NW")
    for axis, index in ((panel.yaxis, -2), (panel.xaxis, -1)):
        _whole_numbers(axis, views[index].stop)
        axis.set_label_text(f"input {trace.axes[index]}")
    bar = panel.figure.colorbar(
        drawn, panel.inset_axes((1.03, 0, 0.04, 1)), format=PercentFormatter(1, decimals=0)
    )
    bar.set_ticks([0, 0.05, 0.25, 0.5, 1])
    bar.set_label(label)


def _outline_local_field(panel: Axes, trace: Trace) -> None:
    """Behind a global pool every input is read, and the local field would not show."""
    rows, columns = trace.local_fields[-2:]
    if rows and columns and None in trace.fields[-2:]:
        (top, bottom), (left, right) = ((some[0][0], some[-1][1]) for some in (rows, columns))
        corner, sides = (left - 0.5, top - 0.5), (right - left, bottom - top)
        panel.add_patch(Rectangle(corner, *sides, fill=False, color=ORANGE, label="local field"))
        panel.legend(loc="upper right", fontsize=8, frameon=True, edgecolor="none")


def _view(trace: Trace, axis: int) -> View:
    view = View.of(trace.runs[axis], trace.sizes[axis], 32)
    return view._replace(scale=-((view.stop - view.start) // -_PIXELS))


def _areas(trace: Trace, views: list[View]) -> NDArray[np.float64]:
    sides = zip(views, trace.sizes[-2:], strict=True)
    return np.outer(*(np.array(view.tally(boxes.whole(size)), float) for view, size in sides))


def _counted(trace: Trace, views: list[View]) -> tuple[NDArray[np.float64], str]:
    rank = len(trace.axes)
    grid = Trace(trace.network, trace.source, trace.at, forward=False, counts=True).grid
    assert grid is not None
    grid = grid.summed_onto([rank - 2, rank - 1])
    image = np.zeros([len(view.cells) for view in views])
    for (y, x), count in grid.items():
        image[views[0].slot(y), views[1].slot(x)] += float(count)
    summed = f", summed along {', '.join(trace.axes[:-2])}" if rank > 2 else ""
    label = f"paths{summed}; 100% is {number_text(max(grid.cells, default=0))}"
    return image / _areas(trace, views), label


def _covered(trace: Trace, views: list[View]) -> NDArray[np.float64]:
    image = np.zeros([len(view.cells) for view in views])
    for *_, rows, columns in trace.region:
        sides = np.array(views[0].tally(rows), float), np.array(views[1].tally(columns), float)
        image += np.outer(*sides)
    return image / _areas(trace, views)
