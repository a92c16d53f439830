"""Fit a whole graph: infer its inputs' layouts, then run the shape pass for as far as it gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from convcalc.analysis import layout
from convcalc.analysis.shapes import Fitted, Rejection, walk
from convcalc.collector import uncollected
from convcalc.graph import Graph


class Shapes(NamedTuple):
    """The result of the shape pass, which is the same whichever input the fields speak of."""

    layouts: Sequence[str]  # by input
    fitted: Sequence[Fitted]  # by node, up to the one that is rejected
    rejection: Rejection | None


@uncollected()
def shapes_of(graph: Graph) -> Shapes:
    layouts, fitted = layout.layouts_of(graph), list[Fitted]()
    try:
        fitted.extend(walk(graph, [layout.time_axis(letters) for letters in layouts]))
    except Rejection as rejection:
        return Shapes(layouts, fitted, rejection)
    return Shapes(layouts, fitted, None)
