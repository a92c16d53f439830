"""The order in which a tensor's axes lie in memory, which decides whether torch can view it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from convcalc.indexing.maps import Frames
from convcalc.indexing.steps import Along, Merge, Permute, Route, Split

# The axes from the outermost to the innermost. Empty where they lie in their own order.
Order = tuple[int, ...]


def in_a_row(order: Order, axes: Sequence[int], sizes: Sequence[object]) -> bool:
    """Whether `axes` can be viewed as one. Axes of size 1 may lie anywhere."""
    long = [axis for axis in order or range(len(sizes)) if sizes[axis] != 1]
    places = [long.index(axis) for axis in axes if axis in long]
    return all(after == before + 1 for before, after in pairwise(places))


def order_after(route: Route, order: Order, shape: Sequence[int]) -> Order:
    """For a layer that gives a view of its input, or works on it point by point."""
    axes, sizes, frames_inside = list(order or range(len(shape))), list(shape), False
    for step in route:
        if type(step) is Permute:
            axes = [step.order.index(axis) for axis in axes]
            sizes = [sizes[axis] for axis in step.order]
        elif type(step) is Along:
            sizes[step.axis] = step.map.size_out
            if isinstance(step.map, Frames):  # of two axes with one stride, the longer is outer
                window = step.map.window
                frames_inside = window.stride == 1 and window.kernel > window.size_out
        elif type(step) is Split:
            parts = range(step.axis, step.axis + len(step.sizes))
            axes = _replaced(axes, step.axis, parts[::-1] if frames_inside else parts)
            sizes[step.axis : step.axis + 1] = step.sizes
        elif type(step) is Merge:
            merged = range(step.axis, step.axis + len(step.sizes))
            if not in_a_row(tuple(axes), merged, sizes):
                return ()  # torch copies it
            longest = max(merged, key=sizes.__getitem__, default=None)
            axes = [axis for axis in axes if axis not in merged or axis == longest]
            axes = [
                step.axis if a == longest else a + (1 - len(merged)) * (a >= step.axis)
                for a in axes
            ]
            axes += [step.axis] * (not merged)
            sizes[step.axis : step.axis + len(merged)] = [prod(step.sizes)]
    return () if axes == sorted(axes) else tuple(axes)


def _replaced(axes: Sequence[int], axis: int, parts: Sequence[int]) -> list[int]:
    """The order once `axis` has been split into `parts`."""
    shift = len(parts) - 1
    return [new for old in axes for new in (parts if old == axis else [old + shift * (old > axis)])]
