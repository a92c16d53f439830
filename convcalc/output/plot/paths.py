"""The panel for several position axes: how many paths go through each input."""

from __future__ import annotations

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, PowerNorm
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from convcalc.analysis.trace import Trace
from convcalc.errors import SpecError
from convcalc.indexing import boxes
from convcalc.output.plot import style
from convcalc.output.trace.views import View
from convcalc.output.trace.words import number_text

_PIXELS = 400
# It starts well above white, so that the least read input differs from one that is not read.
_COLOURS = ListedColormap(colormaps["YlGnBu"](np.linspace(0.1, 1, 256))).with_extremes(bad="white")


def draw_paths(panel: Axes, trace: Trace) -> None:
    """The last two axes; any others are summed."""
    views = [_view(trace, axis) for axis in (-2, -1)]
    try:
        image, label = _counted(trace, views)
    except SpecError:
        image, label = _covered(trace, views), "share read (too many paths to count)"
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
    panel.set_xlim(views[1].start - 0.5, views[1].stop - 0.5)
    panel.set_ylim(views[0].stop - 0.5, views[0].start - 0.5)
    panel.spines[:].set_visible(True)
    panel.set_anchor("NW")
    for axis, index in ((panel.yaxis, -2), (panel.xaxis, -1)):
        style.whole_numbers(axis, views[index].stop)
        axis.set_label_text(f"input {trace.axes[index]}")
    bar = panel.figure.colorbar(
        drawn, panel.inset_axes((1.03, 0, 0.04, 1)), format=PercentFormatter(1, decimals=0)
    )
    bar.set_ticks([0, 0.05, 0.25, 0.5, 1])
    bar.set_label(label)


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
