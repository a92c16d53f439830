"""Where a position axis lies in a tensor.

An element's anchor is the input position that it stands at. It moves as the element moves.
After a loop, a window partition or an index list, the anchors show which axis runs over positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from convcalc.analysis.fields.listing.arrays import Array, Mover, laid_along, narrowed, varying_axes
from convcalc.analysis.fields.listing.masks import copied
from convcalc.indexing.maps import Blocks, Prefix, Segment, Take, Whole, Window
from convcalc.indexing.steps import Along, Opaque, Route

# axis: the position has an axis of its own.
# grid: it shares an axis with other positions or the batch, as in tokens or windows.
# gone: it has collapsed, or has been flattened into features.
# mixed: a reshape has scrambled it with features.
# lost: a layer has worked along such a mixture, so no later reshape can sort it out.
Kind = Literal["axis", "grid", "gone", "mixed", "lost"]


class Anchors(NamedTuple):
    array: Array
    jump: Fraction
    kind: Kind = "axis"

    @property
    def axes(self) -> list[int]:
        return varying_axes(self.array)

    @property
    def placed(self) -> bool:
        """Whether the tensor has outputs along this position axis."""
        return self.kind in ("axis", "grid")

    def labels(self) -> Array:
        """The index of the output that each element belongs to, or -1 for none."""
        frames = _frames(self.array)
        steps = (frames - np.fmin.reduce(frames, None)) / float(self.jump)
        return np.asarray(np.where(np.isnan(steps), -1, steps.round()), np.int64)


def along_axis(axis: int, size: int, rank: int, jump: Fraction, start: float = 0) -> Anchors:
    return Anchors(laid_along(start + np.arange(size) * float(jump), axis + 1, rank + 1), jump)


def put(anchors: Anchors, axis: int, jump: Fraction, shape: Sequence[int]) -> Anchors:
    """Along this axis, with this jump. Where they are so already, the steps inside frames stay."""
    alike = (anchors.kind, anchors.jump) == ("axis", jump)
    if alike and varying_axes(_frames(anchors.array)) == [axis]:
        return anchors
    start = float(np.nan_to_num(np.fmin.reduce(anchors.array, None)))
    return along_axis(axis, shape[axis], len(shape), jump, start)


def moved(mover: Mover, anchors: Anchors, route: Route, weighted: bool) -> Anchors:
    """Along a route of a layer, which has weights or not."""
    array, jump, kind = anchors
    for step in route:
        if type(step) is Opaque:
            array = np.zeros([1] * (len(step.shape_out) + 1))
        elif type(step) is not Along:
            array = mover.rearranged(array, step)
        elif step.map.identity or isinstance(step.map, Prefix):
            continue
        elif isinstance(step.map, Segment):
            array = copied(mover, array, step)
        elif array.shape[step.axis + 1] > 1 or isinstance(step.map, Take):
            before = array
            array, jump = _along(mover, array, step, jump, weighted and kind == "axis")
            if kind == "mixed" and array is not before and not _in_order(array):
                array, kind = np.zeros([1] * array.ndim), "lost"
    return anchors if array is anchors.array else Anchors(array, jump, kind)


def _along(
    mover: Mover, array: Array, step: Along, jump: Fraction, stretches: bool
) -> tuple[Array, Fraction]:
    if isinstance(step.map, Take):
        return copied(mover, array, step), jump
    if isinstance(step.map, Blocks):
        return -mover.forward(-array, [step]), jump
    if isinstance(step.map, Whole):
        return _across(array, step, jump, stretches), jump
    if isinstance(step.map, Window) and step.map.kernel == 1:
        return copied(mover, array, step), jump * step.map.advance
    return _slid(array, step, jump)


def _across(array: Array, step: Along, jump: Fraction, stretches: bool) -> Array:
    """A layer that reads the whole axis leaves it in place, gives it a new length, or ends it."""
    axis, size = step.axis + 1, step.map.size_out
    if size == step.map.size_in:
        return array
    first: Array = narrowed(np.fmin.reduce(array, axis, keepdims=True))
    if stretches and size > 1 and array.ndim > 3 and step.axis in varying_axes(_frames(array)):
        return first + laid_along(np.arange(size) * float(jump), axis, array.ndim)
    return first


def _slid(array: Array, step: Along, jump: Fraction) -> tuple[Array, Fraction]:
    """Output t stands where input t·ratio does, even between two inputs or past the last."""
    axis, ratio = step.axis + 1, Fraction(step.map.advance, step.map.period)
    if ratio == 1 and step.map.size_out == step.map.size_in:
        return array, jump
    others = tuple(other for other in range(array.ndim) if other != axis)
    distinct, counts = _distinct(np.fmin.reduce(array, others))
    if len(distinct) > 1:
        jump = _as_jump(_median(np.diff(distinct)) / _median(counts), jump)
    steps = laid_along(np.arange(step.map.size_out) * float(jump * ratio), axis, array.ndim)
    return narrowed(np.fmin.reduce(array, axis, keepdims=True)) + steps, jump * ratio


def merged(mover: Mover, operands: Sequence[Anchors]) -> Anchors:
    """Of a layer with several inputs: the first that varies holds."""
    varying = [one for one in operands if one.axes]
    if not varying:
        return _side_by_side(mover, operands)
    return next((one for one in varying if one.placed), varying[0])


def joined(
    mover: Mover, pieces: Sequence[Anchors], before: Sequence[Anchors], at: Along
) -> Anchors:
    """Of a concatenation. `before` has the pieces as they were, and `at` places the first."""
    longest = max(before, key=lambda one: one.array.shape[at.axis + 1])
    if at.axis not in longest.axes:
        first, last = before[0], before[-1]
        if first.kind == last.kind and first.placed and _overlap(first, last):
            return merged(mover, before)  # more features for the same positions
    elif longest.kind == "axis" and sum(_overlap(longest, one) for one in before) > 1:
        return along_axis(at.axis, at.map.size_out, longest.array.ndim - 1, longest.jump)
    return _side_by_side(mover, pieces)


def _overlap(one: Anchors, other: Anchors) -> bool:
    starts = (np.fmin.reduce(some.array, None) for some in (one, other))
    return bool(max(starts) <= min(np.fmax.reduce(some.array, None) for some in (one, other)))


def _side_by_side(mover: Mover, operands: Sequence[Anchors]) -> Anchors:
    mover.afford(*(one.array.shape for one in operands))
    array = reduce(np.fmax, (one.array for one in operands))
    kinds = {one.kind for one in operands}
    kind: Kind = "lost" if "lost" in kinds else "mixed" if "mixed" in kinds else "gone"
    return Anchors(narrowed(array), operands[0].jump, kind)


def located(anchors: Anchors, others: Sequence[Anchors], shape: Sequence[int]) -> Anchors:
    """With their kind and jump worked out. `others` are those of the other position axes."""
    if anchors.kind == "lost":
        return anchors
    array, frames = anchors.array, _frames(anchors.array)
    distinct, counts = _distinct(frames)
    if len(distinct) < 2:
        return Anchors(np.full([1] * array.ndim, distinct.max(initial=0)), anchors.jump, "gone")
    axes, step = varying_axes(frames), _as_jump(_median(np.diff(distinct)), anchors.jump)
    sharing = [f for one in others if varying_axes(f := _frames(one.array)) == axes]
    if len(axes) == 1 and not sharing:
        # Several elements at one anchor are finer steps, if they lie together and beside features.
        copies = int(_median(counts))
        if copies == 1 or (_rises(frames, axes[0]) and len(shape) > 2):
            # An output stands where its index says, whatever was moved there.
            size, jump = shape[axes[0]], step / copies
            if np.ptp(np.diff(distinct)) > 1e-4 or (counts[1:-1] != copies).any():
                jump = _as_jump((np.ptp(distinct) + float(step)) / counts.sum(), jump)  # the mean
            # While a loop fills a tensor from its end, the earliest step is not yet the first.
            skipped = np.nanargmin(frames) if counts[-1] > counts[0] else 0
            own = along_axis(axes[0], size, len(shape), jump, distinct[0] - skipped * float(jump))
            inside = np.nan_to_num(array - frames)
            if inside.max() >= own.jump:
                return Anchors(array, anchors.jump, "mixed")
            return own._replace(array=narrowed(own.array + inside))
    if axes == [0] or (len(axes) == 1 and _is_grid([frames, *sharing])):
        return Anchors(array, step, "grid")
    spread = {axis for one in (anchors, *others) for axis in one.axes}
    flattened = len(varying_axes(array)) == 1 and anchors.kind != "mixed"
    flattened &= not sharing or len(spread) == 1
    return Anchors(array, anchors.jump, "gone" if flattened else "mixed")


def _frames(array: Array) -> Array:
    """The anchors of whole frames, where an axis was cut into some. Steps inside are features."""
    axes = varying_axes(array)
    if len(axes) < 2:
        return array
    candidates = [
        np.fmin.reduce(array, tuple(a + 1 for a in axes if a != b), keepdims=True) for b in axes
    ]
    frames: Array = max(candidates, key=lambda some: float(np.fmax.reduce(some, None)))
    steps = np.diff(_distinct(frames)[0])
    return frames if len(steps) and np.fmax.reduce(array - frames, None) < steps.max() else array


def _distinct(array: Array) -> tuple[Array, Array]:
    values, counts = np.unique(array[~np.isnan(array)].round(6), return_counts=True)
    return values, counts


def _median(values: Array) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _as_jump(step: float, known: Fraction) -> Fraction:
    return known if abs(step - known) < 1e-5 else Fraction(step).limit_denominator(10**4)


def _rises(array: Array, axis: int) -> bool:
    return not (np.diff(array, axis=axis + 1) < 0).any()


def _in_order(array: Array) -> bool:
    """Whether they are constant or rise along one axis, as the starts of overlapping frames do."""
    return not varying_axes(array)[1:] and bool((np.diff(array.ravel()) > 0).all())


def _is_grid(arrays: Sequence[Array]) -> bool:
    """Whether the axes that they vary along hold each combination of anchors just once."""
    anchored = ~np.isnan(sum(arrays))
    return int(anchored.sum()) == prod(len(_distinct(array)[0]) for array in arrays)
