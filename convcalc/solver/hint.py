"""The nearest working sizes, for the error about an input that does not fit."""

from __future__ import annotations

from convcalc import limits
from convcalc.analysis.network import Network
from convcalc.errors import SpecError
from convcalc.shapes import shape_text
from convcalc.solver import regions
from convcalc.solver.effort import Budget, Undecided
from convcalc.solver.frame import frame_of


def nearest_sizes(network: Network) -> str | None:
    """One sentence, or None if no size helps or the search is not quick."""
    graph = network.graph
    too_long = len(graph.nodes) > limits.SOLVE_HINT_STEPS
    if network.rejection is None or graph.frozen or too_long or not network.position_axes:
        return None
    try:
        frame = frame_of(graph, network.input)
        region = frame.explored(graph, Budget(limits.SOLVE_HINT_STEPS, "")).region
        if not region:
            return None
        box = regions.main_box(region, frame.size)
        points = [*filter(None, regions.around(box, frame.size))]
        points = points or [regions.nearest_point(box, frame.size)]
        sizes = [shape_text(point) for point in points if frame.fits(graph, point)]
    except (Undecided, SpecError):
        return None
    if len(sizes) == 2:
        return f"the nearest sizes that work are {sizes[0]} and {sizes[1]}"
    return f"the nearest size that works is {sizes[0]}" if sizes else None
