"""Which axes of the input are the batch, the channels and the positions."""

from __future__ import annotations

from contextlib import suppress

from convcalc.analysis.fitting import Rejection, walk
from convcalc.errors import SpecError, quoted
from convcalc.graph import Graph
from convcalc.layers.declare import POSITION_LETTERS
from convcalc.shapes import N, Shape, shape_text


def position_axes(layout: str) -> list[int]:
    return [axis for axis, letter in enumerate(layout) if letter not in "NC"]


def time_axis(layout: str) -> int | None:
    """T, or else the first position axis."""
    return layout.index("T") if "T" in layout else next(iter(position_axes(layout)), None)


def layout_of(graph: Graph, shape: Shape) -> str:
    """The graph's own layout, checked against the shape, or else the inferred one."""
    if graph.layout is None:
        return _inferred(graph, shape)
    if len(graph.layout) != len(shape):
        raise SpecError(
            f"layout {graph.layout} names {len(graph.layout)} axes, but the input"
            f" {shape_text(shape)} has {len(shape)}"
        )
    if N in shape and graph.layout[shape.index(N)] != "N":
        raise SpecError(f"layout {quoted(graph.layout)} and the input differ on the batch axis")
    return graph.layout


def _inferred(graph: Graph, shape: Shape) -> str:
    """The first layer with an opinion on an axis decides it."""
    roles = {shape.index(N): "N"} if N in shape else {}
    has_channels = False
    with suppress(Rejection):
        for fitted in walk(graph, shape):
            origins = fitted.inputs[0].origins if fitted.inputs else ()
            for origin, role in zip(reversed(origins), reversed(fitted.fit.roles), strict=False):
                taken = role in roles.values() or (role == "C" and has_channels)
                if origin is not None and role != "?" and not (role in "NC" and taken):
                    roles.setdefault(origin, "P" if role == "S" else role)
            # An embedding's vectors are the channels, so no axis of the ids is.
            has_channels |= fitted.layer.integers == "need"
            if len(roles) == len(shape):
                break
    return _channels_first(roles, len(shape), has_channels)


def _channels_first(roles: dict[int, str], rank: int, has_channels: bool) -> str:
    """Fill the open axes with the batch, then the channels, then positions, and name them."""
    wanted = ["N"] * (rank > 1 and 0 not in roles) + ["C"] * (not has_channels)
    missing = iter([role for role in wanted if role not in roles.values()])
    filled = [roles.get(axis) or next(missing, "P") for axis in range(rank)]
    letters = iter(POSITION_LETTERS.get(filled.count("P"), "ABDEFGHIJKLMOPQR"))
    return "".join(next(letters) if role == "P" else role for role in filled)
