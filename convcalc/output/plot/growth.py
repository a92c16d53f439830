"""The panel that shows the field layer by layer, against the size of the input."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator

from convcalc.analysis.network import Network
from convcalc.output.figures import rf_text
from convcalc.output.plot import style
from convcalc.output.plot.stages import Stage
from convcalc.output.trace.words import number_text

# An input this many times the field would flatten the curve on a linear scale.
_LOGARITHMIC = 12


def draw_growth(panel: Axes, network: Network, stages: Sequence[Stage]) -> None:
    curves: dict[tuple[tuple[float, bool], ...], list[str]] = {}
    sizes: dict[int, list[str]] = {}
    for axis, size in enumerate(network.input_sizes):
        fields = [stage.fields[axis] for stage in stages]
        points = tuple((field.local_rf or nan, field.rf is None) for field in fields)
        letter = network.layout[network.position_axes[axis]]
        curves.setdefault(points, []).append(letter)
        sizes.setdefault(size, []).append(letter)
    for index, (points, letters) in enumerate(curves.items()):
        colour = style.AXIS_COLOURS[index % len(style.AXIS_COLOURS)]
        spans, rows = [float(span) for span, _ in points], range(len(points))
        label = f"along {', '.join(letters)}" if len(curves) > 1 else None
        panel.plot(spans, rows, color=colour, linewidth=1.4, label=label)
        faces = ["white" if unbounded else colour for _, unbounded in points]
        panel.scatter(spans, rows, s=18, c=faces, edgecolors=colour, zorder=3, clip_on=False)
    if any(unbounded for points in curves for _, unbounded in points):
        panel.scatter([], [], s=18, c="white", edgecolors=style.BLUE, label="global; local part")
    for dashes, (size, letters) in enumerate(sizes.items(), start=1):
        label = f"input{' ' + ', '.join(letters) if len(sizes) > 1 else ''}: {size:,}"
        panel.axvline(
            float(size), color=style.ORANGE, linewidth=1, dashes=(4 / dashes, 2), label=label
        )
    widest = max(field.local_rf or 1 for stage in stages for field in stage.fields)
    if max(sizes) > _LOGARITHMIC * widest:
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter(FuncFormatter(lambda x, _: number_text(x)))
        panel.xaxis.set_minor_locator(NullLocator())
    else:
        panel.set_xlim(0, 1.06 * max(widest, *sizes))
        style.whole_numbers(panel.xaxis, max(widest, *sizes))
    panel.grid(axis="y", color=style.FAINT, linewidth=0.6)
    panel.set_axisbelow(True)
    panel.set_xlabel("span in input positions")
    panel.set_title(f"receptive field: {rf_text(stages[-1].fields)}")
    panel.legend(loc="best", fontsize=8, frameon=True, edgecolor="none", framealpha=0.9)
