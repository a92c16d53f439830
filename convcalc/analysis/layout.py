"""Which axes of an input are the batch, the channels and the positions, and which one is time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from convcalc.analysis.shapes import Fitted, Rejection, follow, walk
from convcalc.errors import SpecError, quoted
from convcalc.graph import Graph, Input
from convcalc.indexing.maps import Dense, Whole
from convcalc.indexing.steps import Along
from convcalc.layers.declare import POSITION_LETTERS
from convcalc.shapes import N, Shape, shape_text

MAYBE_CHANNELS = "c"  # it is merged with the channels of another input


class Opinion(NamedTuple):
    """How one layer reads one axis of an input."""

    axis: int
    role: str  # N batch, C channels, P position, S a position that it recurs or attends along
    slides: bool = False  # it slides, recurs or attends along the axis or its image: a proof


def position_axes(layout: str) -> list[int]:
    return [axis for axis, letter in enumerate(layout) if letter not in "NC"]


def time_axis(layout: str) -> int | None:
    """T, or else the first position axis."""
    return layout.index("T") if "T" in layout else next(iter(position_axes(layout)), None)


def layouts_of(graph: Graph) -> list[str]:
    """For each input its own layout, checked against its shape, or else the inferred one."""
    layouts = {i: _checked(one) for i, one in enumerate(graph.inputs) if one.layout is not None}
    unknown = [index for index in range(len(graph.inputs)) if index not in layouts]
    # An input learns from those that it merges with, so all but the last get a second turn.
    for index in unknown + unknown[:-1]:
        layouts[index] = _inferred(graph, index, layouts)
    return [layouts[index] for index in range(len(graph.inputs))]


def _checked(one: Input) -> str:
    layout, shape = one.layout or "", one.shape or ()
    if len(layout) != len(shape):
        raise SpecError(
            f"layout {layout} names {len(layout)} axes, but the {_called(one)}"
            f" {shape_text(shape)} has {len(shape)}"
        )
    if N in shape and layout[shape.index(N)] != "N":
        raise SpecError(f"layout {quoted(layout)} and the {_called(one)} differ on the batch axis")
    return layout


def _called(one: Input) -> str:
    return "input" if one.name == "input" else f"input {one.name}"


def _opinions(fitted: Fitted, index: int, layouts: Mapping[int, str]) -> Iterator[Opinion]:
    """Those of one layer on input number `index`, given the layouts that are known so far."""
    if not fitted.inputs:
        return
    fit = fitted.fit
    origins = fitted.inputs[0].origins[index]
    slid, image = _axes_slid_along(fitted), "PP" in fit.roles
    for axis, role in zip(reversed(range(len(origins))), reversed(fit.roles), strict=False):
        if (origin := origins[axis]) is not None and role != "?":
            yield Opinion(origin, role, role == "S" or (role == "P" and (axis in slid or image)))
    if len(fitted.inputs) > 1 and fit.macs and not fit.roles:
        # Attention, however it is written, pairs each entry of an axis with every other.
        rows, columns = (
            follow(tensor.origins[index], route or ())
            for tensor, route in zip(fitted.inputs[:2], fit.routes, strict=False)
        )
        paired = columns[-2:] if len(fitted.inputs) > 2 else columns[-1:]
        if len(rows) > 1 and (origin := rows[-2]) is not None and origin in paired:
            yield Opinion(origin, "S", True)
        yield from _summed_with_channels(fitted, index, layouts)
    elif len(fitted.inputs) > 1:
        # An axis that a merge lines up with one of another input holds the same.
        for other in layouts.keys() - {index}:
            layout, theirs = layouts[other], fitted.output.origins[other]
            for their, origin in zip(theirs, fitted.output.origins[index], strict=True):
                if origin is None or their is None:
                    continue
                if layout[their] not in "NC":
                    yield Opinion(origin, "S" if layout[their] == "T" else "P", True)
                elif layout[their] == "C":
                    yield Opinion(origin, MAYBE_CHANNELS)


def _summed_with_channels(
    fitted: Fitted, index: int, layouts: Mapping[int, str]
) -> Iterator[Opinion]:
    """A product sums over one axis of each operand, and those two hold the same."""
    if fitted.function.name == "matmul":
        left, right = (tensor.origins for tensor in fitted.inputs)
        summed = {of: (left[of][-1], right[of][-2:][0]) for of in range(len(left))}
        for other in layouts.keys() - {index}:
            for ours, theirs in zip(summed[index], summed[other][::-1], strict=True):
                if ours is not None and theirs is not None and layouts[other][theirs] == "C":
                    yield Opinion(ours, MAYBE_CHANNELS)


def _axes_slid_along(fitted: Fitted) -> set[int]:
    """Statistics along one axis prove nothing, since people normalise along any."""
    axes = set()
    for step in fitted.fit.routes[0] or ():
        if type(step) is not Along:
            break
        if isinstance(step.map, Dense) or not isinstance(step.map, Whole):
            axes.add(step.axis)
    return axes


def _inferred(graph: Graph, index: int, layouts: Mapping[int, str]) -> str:
    """The layout of input number `index`. The first opinion on an axis decides it."""
    shape = graph.inputs[index].shape or ()
    if _is_one_per_sample(graph, index, layouts):
        return "N"
    roles = {shape.index(N): "N"} if N in shape else {}
    others = [layout for other, layout in layouts.items() if other != index]
    guesses: list[int] = []  # channel axes, unless a later layer knows better
    embedded = False  # an embedding's vectors are the channels, so no axis of the ids is
    with suppress(Rejection):
        for fitted in walk(graph):
            for axis, role, _ in _opinions(fitted, index, layouts):
                if role in ("C", MAYBE_CHANNELS) and embedded:
                    continue
                if role == MAYBE_CHANNELS or (role == "C" and _any_axis_would_do(fitted, axis)):
                    guesses.append(axis)
                elif role not in "NC" or role not in roles.values():
                    roles.setdefault(axis, role)
            if fitted.layer.looks_up_ids:
                origins = fitted.inputs[0].origins[index]
                embedded |= len(graph.inputs) == 1 or any(axis is not None for axis in origins)
            if len(roles) == len(shape):
                break
    for axis in guesses:
        if "C" not in roles.values():
            roles.setdefault(axis, "C")
    if len(shape) == 2 and shape[1] != 1 and any(len(position_axes(one)) == 1 for one in others):
        roles.setdefault(1, "P")  # beside a series, as a mask or a pitch track is
    if _as_long(graph, index, layouts, _series_axis):
        roles.setdefault(0, "P")  # likewise, with no batch
    if shape[:1] == (1,) and 0 not in roles and N not in shape:
        # A batch of one that was merged into its frames is still the batch.
        roles = {axis: role for axis, role in roles.items() if role != "N"}
    return _named(_channels_first(roles, len(shape), embedded), roles, shape)


def _is_one_per_sample(graph: Graph, index: int, layouts: Mapping[int, str]) -> bool:
    """Such as a time step or a class label: a list as long as another input's batch."""
    shape = graph.inputs[index].shape or ()
    # An input whose turn is still to come is taken to have its batch first.
    assumed = dict.fromkeys(range(len(graph.inputs)), "N") | dict(layouts)
    batches = _as_long(graph, index, assumed, _batch_axis)
    beside_more = any(len(one.shape or ()) > 1 for one in graph.inputs)
    if not (batches or (shape == (1,) and beside_more)):
        return False
    # If a series is just as long, only a merge with the batch shows which of the two it follows.
    shown = shape == (1,) or not _as_long(graph, index, layouts, _series_axis)
    with suppress(Rejection):
        for fitted in walk(graph):
            if any(opinion.slides for opinion in _opinions(fitted, index, layouts)):
                return False
            origins = fitted.output.origins
            shown |= any(
                (0, axis) in zip(origins[index], origins[other], strict=True)
                for other, axis in batches.items()
            )
    return shown


def _batch_axis(layout: str) -> int | None:
    return layout.index("N") if "N" in layout else None


def _series_axis(layout: str) -> int | None:
    return time_axis(layout) if "T" in layout or len(position_axes(layout)) == 1 else None


def _as_long(
    graph: Graph, index: int, layouts: Mapping[int, str], axis_in: Callable[[str], int | None]
) -> dict[int, int]:
    """By input of several axes: the chosen axis, where input `index` is a list of that length."""
    found = {}
    for other, letters in layouts.items():
        shape, axis = graph.inputs[other].shape or (), axis_in(letters)
        if len(shape) > 1 and axis is not None and graph.inputs[index].shape == (shape[axis],):
            found[other] = axis
    return found


def _any_axis_would_do(fitted: Fitted, axis: int) -> bool:
    """A pool or a pad reads a batch of signals as one sample; LayerNorm also runs over time."""
    fit = fitted.fit
    return (axis == 0 and not fit.weights) or (fit.roles == "C" and not fit.macs)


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


def rival_layouts(graph: Graph, layouts: Sequence[str], fitted: Sequence[Fitted]) -> list[str]:
    """The layouts of `graph.input`, each with a T, that nothing rules out.

    There are none where time is known. Otherwise the first is the one in `layouts`.
    """
    sure: dict[int, str] = {}  # an input whose own layout is a guess proves nothing of another's
    for index, layout in enumerate(layouts[: graph.wrt]):
        rivals = _rivals(graph._replace(wrt=index), layout, sure, fitted)
        if all(position_axes(rival) == position_axes(layout) for rival in rivals):
            sure[index] = layout
    return _rivals(graph, layouts[graph.wrt], sure, fitted)


def _rivals(
    graph: Graph, layout: str, earlier: Mapping[int, str], fitted: Sequence[Fitted]
) -> list[str]:
    given, shape = graph.input, graph.input.shape or ()
    if "T" in (given.layout or "") or _pads_causally(graph, fitted):
        return []
    others: list[str] = []
    if not given.layout and "C" in layout:
        proven, channels = _proven_axes(graph.wrt, layout, earlier, fitted), layout.index("C")
        if channels not in proven:
            ends = (0, 1, len(layout) - 1)  # channels come first or last
            free = [axis for axis in position_axes(layout) if axis in ends and axis not in proven]
            free = [axis for axis in free if not given.sized or shape[axis] == shape[channels]]
            others = [_swapped(layout, channels, axis) for axis in free]
        if not proven and layout[0] == "N" and shape[0] != N and len(layout) == 3:
            others.append(_swapped(layout, 0, position_axes(layout)[0]))
    usual = time_axis(layout)
    rivals = [
        "".join(
            "T" if axis == time else letter for axis, letter in enumerate(some.replace("T", "X"))
        )
        for some in (layout, *others)
        for time in sorted(position_axes(some), key=lambda axis: axis != usual)
        if shape[time] != 1 or (some, time) == (layout, usual)
    ]
    return rivals if len(rivals) > 1 else []


def _pads_causally(graph: Graph, fitted: Sequence[Fitted]) -> bool:
    """Causal padding goes on the time axis, so writing it says which axis that is."""
    return any(
        node.args.get("padding") == "causal" and any(layer.inputs[0].origins[graph.wrt])
        for node, layer in zip(graph.nodes, fitted, strict=False)
    )


def _swapped(layout: str, first: int, second: int) -> str:
    swap = {first: layout[second], second: layout[first]}
    return "".join(swap.get(axis, letter) for axis, letter in enumerate(layout))


def _proven_axes(
    index: int, layout: str, earlier: Mapping[int, str], fitted: Sequence[Fitted]
) -> set[int]:
    """The axes that a convolution, pool, recurrence or attention reads as the layout says.

    A Linear proves nothing: models apply one over time as well as over features.
    """
    proven: set[int] = set()
    for layer in fitted:
        opinions = list(_opinions(layer, index, earlier))
        slid = [axis for axis, _, slides in opinions if slides]
        if slid and all(layout[axis] not in "NC" for axis in slid):
            proven.update(slid, (axis for axis, role, _ in opinions if role == layout[axis]))
            if len(proven) >= len(layout) - 1:
                break
    return proven
