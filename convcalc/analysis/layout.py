"""Which axes of the input are the batch, the channels and the positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from convcalc.analysis.shapes import Fitted, Rejection, follow, walk
from convcalc.errors import SpecError, quoted
from convcalc.graph import Graph
from convcalc.indexing.maps import Dense, Whole
from convcalc.indexing.steps import Along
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


def rival_layouts(graph: Graph, shape: Shape, layout: str, fitted: Sequence[Fitted]) -> list[str]:
    """The layouts, each with a T, that nothing rules out. There are none where time is known.

    The first is `layout` itself. A Linear rules out nothing: it may run over features or time.
    """
    if graph.layout and "T" in graph.layout:
        return []
    if any(node.args.get("padding") == "causal" for node in graph.nodes):
        return []
    others: list[str] = []
    if not graph.layout and "C" in layout:
        fixed = _fixed_axes(layout, fitted)
        if layout.index("C") not in fixed:
            free = [axis for axis in position_axes(layout) if axis not in fixed]
            if graph.sized:
                free = [axis for axis in free if shape[axis] == shape[layout.index("C")]]
            others = [_swapped(layout, layout.index("C"), axis) for axis in free]
        if not fixed and layout[0] == "N" and shape[0] != N and len(layout) == 3:
            others.append(_swapped(layout, 0, position_axes(layout)[0]))
    usual = time_axis(layout)
    rivals = [
        some.replace("T", "X")[:axis] + "T" + some.replace("T", "X")[axis + 1 :]
        for some in (layout, *others)
        for axis in sorted(position_axes(some), key=lambda axis: axis != usual)
        if shape[axis] != 1 or (some, axis) == (layout, usual)
    ]
    return rivals if len(rivals) > 1 else []


def _swapped(layout: str, first: int, second: int) -> str:
    swap = {first: layout[second], second: layout[first]}
    return "".join(swap.get(axis, letter) for axis, letter in enumerate(layout))


def _fixed_axes(layout: str, fitted: Sequence[Fitted]) -> set[int]:
    """The axes of the input that a convolution, pool, recurrence or attention reads as `layout`."""
    fixed: set[int] = set()
    for layer in fitted:
        roles = dict(_opinions(layer))
        slid = [origin for origin in _slid_along(layer) if origin is not None]
        if slid and all(layout[axis] not in "NC" for axis in slid):
            fixed.update(slid, (axis for axis in roles if roles[axis] == layout[axis]))
            if len(fixed) >= len(layout) - 1:
                break
    return fixed


def _slid_along(fitted: Fitted) -> Iterator[int | None]:
    """The input axes along which the layer slides, recurs or attends."""
    opinions = dict(_opinions(fitted))
    yield from (origin for origin, role in opinions.items() if role == "S")
    for step in (fitted.fit.routes[0] or ()) if fitted.inputs else ():
        if type(step) is not Along:
            break
        statistics = isinstance(step.map, Whole) and not isinstance(step.map, Dense)
        origin = fitted.inputs[0].origins[step.axis]
        if origin is not None and opinions.get(origin) == "P" and not statistics:
            yield origin


def _opinions(fitted: Fitted) -> Iterator[tuple[int, str]]:
    """The role that the layer gives to each axis of the network's input that reaches it."""
    origins = fitted.inputs[0].origins if fitted.inputs else ()
    for origin, role in zip(reversed(origins), reversed(fitted.fit.roles), strict=False):
        if origin is not None and role != "?":
            yield origin, role
    if len(fitted.inputs) > 1 and fitted.fit.macs and not fitted.fit.roles:
        # Attention, however it is written, pairs each entry of an axis with every other.
        rows, columns = (
            follow(tensor.origins, route or ())
            for tensor, route in zip(fitted.inputs[:2], fitted.fit.routes, strict=False)
        )
        paired = columns[-2:] if len(fitted.inputs) > 2 else columns[-1:]
        if len(rows) > 1 and (origin := rows[-2]) is not None and origin in paired:
            yield origin, "S"


def _inferred(graph: Graph, shape: Shape) -> str:
    """The first layer with an opinion on an axis decides it."""
    roles = {shape.index(N): "N"} if N in shape else {}
    guesses: list[int] = []  # channel axes, unless a later layer knows better
    embedded = False  # an embedding's vectors are the channels, so no axis of the ids is
    with suppress(Rejection):
        for fitted in walk(graph, shape):
            for origin, role in _opinions(fitted):
                if role == "C" and embedded:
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
