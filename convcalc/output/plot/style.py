"""The look that the panels share."""

from __future__ import annotations

from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

INK, MUTED, FAINT = "#1f2937", "#6b7280", "#e5e7eb"
BLUE, ORANGE = "#2563eb", "#ea580c"
AXIS_COLOURS = (BLUE, "#0d9488", "#9333ea")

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


def whole_numbers(axis: Axis, largest: float) -> None:
    axis.set_major_locator(
        MaxNLocator(7 if largest < 1e5 else 4, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    )
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
