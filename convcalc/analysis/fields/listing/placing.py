"""Which axis of each tensor runs over a position axis of the input.

The anchors usually show it. Once a position has collapsed, or a reshape has scrambled it, an axis
of its length stands in for it, and becomes its axis when a layer works along that.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from convcalc.analysis.fields.flows import BATCH
from convcalc.analysis.fields.listing import anchors as anchoring
from convcalc.analysis.fields.listing.anchors import Anchors
from convcalc.analysis.fields.listing.arrays import Array, Mover, varying_axes
from convcalc.analysis.fields.routing import Router
from convcalc.analysis.shapes import Fitted, slid_axes
from convcalc.graph import TensorId
from convcalc.indexing.maps import Masked, Prefix, Segment, Whole, Window
from convcalc.indexing.steps import Along, Route, sizes_made

ONE = Fraction(1)


class Spot(NamedTuple):
    """Where one position axis of the input lies in one tensor."""

    anchors: Anchors
    last: tuple[int, Fraction]  # the size and the jump of the last axis that it had to itself
    age: int = 0  # how many layers ago it last had a place
    regrown: bool = False  # an axis of the input's length was made while it had no place
    torn: bool = False  # a reshape has spread it over a second axis, of a length that it had
    rebuilt: bool = False  # it has moved to an axis that stood in for it
    adrift: bool = False  # that axis had no length that it ever had, so the jump is not known
    stand_in: Anchors | None = None
    disputed: bool = False  # two axes could run over it, so the tensor has no outputs along it

    @property
    def shown(self) -> Anchors:
        """The anchors that the tensor's outputs are counted by."""
        if self.disputed:
            return self.anchors._replace(kind="mixed")
        return self.stand_in or self.anchors

    @property
    def own_axes(self) -> list[int]:
        return varying_axes(self.anchors.labels()) if self.anchors.placed else []


Operand = tuple[Sequence[Spot], Route]  # a layer's input, by position, and its way to the output


class Placer:
    def __init__(self, mover: Mover, router: Router, batch: int | None) -> None:
        """`batch` is the size of the input's first axis."""
        self.mover, self.router, self.lengths = mover, router, router.lengths
        self.batch = batch if next(iter(router.flows.values())).roles[:1] == (BATCH,) else None

    def of_input(self, rank: int) -> list[Spot]:
        return [
            Spot(anchoring.along_axis(axis, length, rank, ONE), (length, ONE))
            for axis, length in zip(self.router.input_axes, self.lengths, strict=True)
        ]

    def after(
        self, made: TensorId, fitted: Fitted, sizes: Sequence[int], operands: Sequence[Operand]
    ) -> list[Spot]:
        """Each position's spot in a tensor of the given sizes, which a layer has made."""
        self.mover.afford((max(sizes, default=1),))  # anchors may be laid along any axis
        routes = [route for _, route in operands]
        before = [
            [_taken_up(spots[position], route, fitted) for spots, route in operands]
            for position in range(len(self.lengths))
        ]
        spots = [self._carried(some, routes, bool(fitted.fit.weights)) for some in before]
        moved = [spot.anchors for spot in spots]
        for position, spot in enumerate(spots):
            anchors, length = spot.anchors, self.lengths[position]
            if not (anchors.axes and any(anchors is old.anchors for old in before[position])):
                others = moved[:position] + moved[position + 1 :]
                anchors = anchoring.located(anchors, others, sizes)
            if _slid_to_one(before[position][0].anchors, routes[0]):
                anchors = anchors._replace(kind="axis")
            # Where the router still knows the position's axis and jump, it has the last word.
            if not spot.rebuilt and (place := self.router.own_axis(made, position)):
                anchors = anchoring.put(anchors, *place, sizes)
            spot = spot._replace(anchors=anchors)
            if not anchors.placed:
                offered, taken = self._offered(made, fitted, routes[0]), _taken(spots, position)
                free = [axis for axis in offered or () if axis not in taken]
                spot = _regrown(
                    _unplaced(spot) if offered is None else spot, length, free, routes, sizes
                )
            was_cut = all(old.anchors.axes[1:] for old in before[position])
            spots[position] = _noted(spot, length, sizes, fitted.layer.view, was_cut)
        return spots

    def _offered(self, made: TensorId, fitted: Fitted, route: Route) -> list[int] | None:
        """The axes along which the layer slides, or that run over another input's positions.

        None if the latter are not known.
        """
        same_axes = len(fitted.inputs[0].shape) == len(fitted.fit.shape) and not made.state
        if same_axes and (slid := list(slid_axes(fitted, route))):
            return slid
        return self.router.others.axes(made) if made.node in self.router.meetings else []

    def _carried(self, spots: Sequence[Spot], routes: Sequence[Route], weighted: bool) -> Spot:
        """The spot of a layer's inputs together, moved as their elements move."""
        if any(spot.anchors.placed and not spot.adrift for spot in spots):
            # Where an input knows its jump, those that do not have no say.
            spots = [_unplaced(spot) if spot.adrift else spot for spot in spots]
        anchors = [
            anchoring.moved(self.mover, spot.anchors, route, weighted)
            for spot, route in zip(spots, routes, strict=True)
        ]
        piece = next((s for s in routes[0] if type(s) is Along and type(s.map) is Segment), None)
        age = (max if piece else min)(spot.age for spot in spots)
        if piece and anchors[1:]:
            before = [spot.anchors for spot in spots]
            anchors = [anchoring.joined(self.mover, anchors, before, piece)]
        elif not any(one.axes for one in anchors):
            # In a loop, a state stands at the step that was last fed to it, whichever way it runs.
            anchors = [new for new, old in zip(anchors, spots, strict=True) if old.age == age]
        return Spot(
            anchoring.merged(self.mover, anchors) if anchors[1:] else anchors[0],
            min(spots, key=lambda spot: spot.age).last,
            0 if any(one.placed and one.axes for one in anchors) else age + 1,
            any(spot.regrown for spot in spots),
            any(spot.torn for spot in spots),
            any(spot.rebuilt for spot in spots),
            any(spot.adrift for spot in spots),
        )

    def as_output(
        self, spots: Sequence[Spot], position: int, ends: Array, sizes: Sequence[int], masked: bool
    ) -> Spot:
        """With its stand-in, if any. `ends` has its reads, and `masked` if a mask has hid some."""
        spot, length = spots[position], self.lengths[position]
        taken = _taken(spots, position) | ({0} if self.batch in sizes[:1] else set())
        free = [axis for axis, size in enumerate(sizes) if size > 1 and axis not in taken]
        long = [axis for axis in free if sizes[axis] == length]
        spot = self._stood_in(spot, position, long, ends, len(sizes))
        size, jump = spot.last
        # Behind a stride, `view` in place of `transpose` makes an axis of the position's last size.
        alike = [axis for axis in free if sizes[axis] == size and len(spots) == 1]
        if spot.shown.kind in ("mixed", "lost") and len(alike) == 1 and not long:
            return spot._replace(stand_in=anchoring.along_axis(alike[0], size, len(sizes), jump))
        if not spot.shown.placed:
            return spot
        labels = spot.shown.labels()
        own, moving = set(varying_axes(labels)), set(varying_axes(ends))
        others = moving.difference(*(one.own_axes for one in spots))
        # Behind a mask, the axis along which the reads move is the one that holds the queries.
        if masked and own and others and own.isdisjoint(moving):
            return spot._replace(disputed=True)
        for rivals, count, step in (long, length, ONE), (alike if spot.torn else [], size, jump):
            if (
                labels.max() + 1 not in (length, count)
                and rivals
                and (spot.torn or others & {*rivals})
            ):
                rival = anchoring.along_axis(rivals[0], count, len(sizes), step)
                return spot._replace(disputed=True, stand_in=None if rivals[1:] else rival)
        return spot

    def _stood_in(self, spot: Spot, position: int, long: list[int], ends: Array, rank: int) -> Spot:
        """One of the `long` axes, of the input's length, stands in for a position with no place."""
        anchors, length = spot.anchors, self.lengths[position]
        if anchors.placed and (len(self.lengths) > 1 or len(anchors.axes) < 2):
            return spot
        varying = [axis for axis in long if axis in varying_axes(ends)]
        if anchors.placed:  # only the steps inside its frames can be mistaken for it
            frames = anchors.labels().max() + 1
            varying = [axis for axis in long if _count_along(anchors.array, axis) > frames]
        axes, usual = varying or (long if spot.regrown else []), self.router.input_axes[position]
        if not axes:
            return spot
        axis = usual if usual in axes else axes[0]
        # An axis along which only a few different steps are read is more likely one of channels.
        few = bool(varying) and anchors.kind != "mixed" and _count_along(ends, axis) ** 2 < length
        return spot._replace(stand_in=anchoring.along_axis(axis, length, rank, ONE), disputed=few)


def _taken(spots: Sequence[Spot], position: int) -> set[int]:
    """The axes that hold the other positions."""
    others = [*spots[:position], *spots[position + 1 :]]
    return {axis for other in others for axis in other.own_axes}


def _unplaced(spot: Spot) -> Spot:
    nowhere = np.full([1] * spot.anchors.array.ndim, np.nan)
    return Spot(Anchors(nowhere, spot.anchors.jump, "lost"), spot.last, spot.age + 1)


def _leading(route: Route) -> list[Along]:
    """The steps before any axis moves."""
    return [s for s in takewhile(lambda step: type(step) is Along, route) if isinstance(s, Along)]


def _taken_up(spot: Spot, route: Route, fitted: Fitted) -> Spot:
    """The spot on its stand-in, if the layer works along that."""
    if spot.stand_in is None or spot.anchors.kind == "grid":
        return spot
    (axis,) = spot.stand_in.axes
    # A slice of a summary may just as well be one of features.
    cuts = spot.anchors.kind in ("mixed", "lost") and any(
        step.axis == axis and not (step.map.identity or isinstance(step.map, _IN_PLACE))
        for step in _leading(route)
    )
    if cuts or axis in slid_axes(fitted, route):
        return Spot(spot.stand_in, spot.last, rebuilt=True)
    return spot


_IN_PLACE = Whole | Prefix | Masked


def _regrown(
    spot: Spot, length: int, offered: Sequence[int], routes: Sequence[Route], sizes: Sequence[int]
) -> Spot:
    """A position with no place takes the first of the `offered` axes, unless it is scrambled."""
    for axis in offered if spot.anchors.kind != "mixed" else ():
        if sizes[axis] > 1 and length == 1:  # a lone step may just as well be spread over channels
            return _unplaced(spot)
        if sizes[axis] > 1:
            anchors = anchoring.along_axis(axis, sizes[axis], len(sizes), ONE)
            return Spot(anchors, spot.last, rebuilt=True, adrift=sizes[axis] != length)
    made = any(length in sizes_made(step) for route in routes for step in route)
    return spot._replace(regrown=length in sizes and (spot.regrown or made))


def _noted(spot: Spot, length: int, sizes: Sequence[int], reshaped: bool, was_cut: bool) -> Spot:
    """With what later layers need to know of this one. It `was_cut` if it lay on several axes."""
    axes, placed = spot.anchors.axes, spot.anchors.placed
    beside = {sizes[axis] for axis in set(axes) - set(spot.own_axes)}
    torn = reshaped and (length in beside or (spot.last[0] in beside and len(sizes) == 3))
    alone = spot.anchors.kind == "axis" and len(axes) == 1 and not spot.adrift
    last = (sizes[axes[0]], spot.anchors.jump) if alone else spot.last
    mended = alone and reshaped and was_cut and last == spot.last  # as when windows are put back
    return spot._replace(
        last=last, regrown=spot.regrown and not placed, torn=(spot.torn or torn) and not mended
    )


def _slid_to_one(before: Anchors, route: Route) -> bool:
    """Whether a window leaves one output along the position's axis. That is no summary."""
    ones = [
        step.axis
        for step in _leading(route)
        if type(step.map) is Window and step.map.size_out == 1 < step.map.kernel
    ]
    return before.kind == "axis" and len(before.axes) == 1 and before.axes[0] in ones


def _count_along(array: Array, axis: int) -> int:
    """How many different values the array has along an axis of its tensor, in its richest plane."""
    others = tuple(other for other in range(array.ndim - 1) if other != axis)
    return max(len(np.unique(np.fmax.reduce(plane, others))) for plane in array)
