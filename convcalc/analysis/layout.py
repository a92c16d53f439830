"""Which axes of the input are the batch, the channels and the positions."""

from __future__ import annotations

from contextlib import suppress

from convcalc.analysis.fitting import Fitted, Rejection, walk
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
    guesses: list[int] = []  # channel axes, unless a later layer knows better
    embedded = False  # an embedding's vectors are the channels, so no axis of the ids is
    with suppress(Rejection):
        for fitted in walk(graph, shape):
            origins = fitted.inputs[0].origins if fitted.inputs else ()
            for origin, role in zip(reversed(origins), reversed(fitted.fit.roles), strict=False):
                if origin is None or role == "?" or (role == "C" and embedded):
                    continue
                if role == "C" and _any_axis_would_do(fitted, origin):
                    guesses.append(origin)
                elif role not in "NC" or role not in roles.values():
                    roles.setdefault(origin, role)
            embedded |= fitted.layer.integers == "need"
            if len(roles) == len(shape):
                break
    for axis in guesses:
        if "C" not in roles.values():
            roles.setdefault(axis, "C")
    if shape[:1] == (1,) and 0 not in roles and N not in shape:
        # A batch of one that was merged into its frames is still the batch.
        roles = {axis: role for axis, role in roles.items() if role != "N"}
    return _named(_channels_first(roles, len(shape), embedded), roles, shape)


def _any_axis_would_do(fitted: Fitted, origin: int) -> bool:
    """A pool or a pad reads a batch of signals as one sample; LayerNorm also runs over time."""
    fit = fitted.fit
    return (origin == 0 and not fit.weights) or (fit.roles == "C" and not fit.macs)


def _channels_first(roles: dict[int, str], rank: int, embedded: bool) -> list[str]:
    """Fill the open axes with the batch, then the channels, then positions."""
    wanted = ["N"] * (rank > 1 and 0 not in roles) + ["C"] * (not embedded)
    missing = iter([role for role in wanted if role not in roles.values()])
    return [roles.get(axis) or next(missing, "P") for axis in range(rank)]


def _named(filled: list[str], roles: dict[int, str], shape: Shape) -> str:
    """Letters for the positions, with a T where time is not simply the first of them."""
    positions = position_axes("".join(filled))
    candidates = [axis for axis in positions if filled[axis] == "S"]
    candidates += [axis for axis in positions if axis in roles or shape[axis] != 1]
    letters = POSITION_LETTERS.get(len(positions), "ADEFGHIJKLMOPQRS")
    names = dict(zip(positions, letters, strict=False))
    if candidates and candidates[0] != positions[0]:
        names[candidates[0]] = "T"
    return "".join(names.get(axis, role) for axis, role in enumerate(filled))
