"""Where a tensor's elements lie in its storage, which decides whether a reshape has to copy."""

from __future__ import annotations

from collections.abc import Sequence

from convcalc.indexing.maps import Repeat, Window
from convcalc.indexing.steps import Along, Merge, Permute, Route, Split

Strides = tuple[int, ...]


def dense(sizes: Sequence[int], order: Sequence[int] | None = None) -> Strides:
    """Of a new tensor whose axes lie in `order`, outermost first."""
    strides, step = [0] * len(sizes), 1
    for axis in reversed(range(len(sizes)) if order is None else order):
        strides[axis], step = step, step * sizes[axis]
    return tuple(strides)


def order_of(strides: Strides) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def is_dense(sizes: Sequence[int], strides: Strides, order: Sequence[int] | None = None) -> bool:
    pairs = zip(sizes, strides, dense(sizes, order), strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in pairs)


def reshaped(sizes: Sequence[int], strides: Strides, new: Sequence[int]) -> Strides | None:
    """The strides of the same elements in another shape, or None if no view has them."""
    old = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    found, left, step = [], 1, 1
    for size in reversed(new):
        if left == 1 and size > 1:
            left, step = old.pop()
        while left % size:
            outer, stride = old.pop()
            if stride != left * step:
                return None
            left *= outer
        found.append(step)
        left, step = left // size, step * size
    return tuple(reversed(found))


def followed(strides: Strides, route: Route) -> Strides:
    """Through a view that reorders, slices, repeats, drops or inserts axes."""
    moved = list(strides)
    for step in route:
        match step:
            case Permute(order):
                moved = [moved[axis] for axis in order]
            case Along(axis, Window(stride=stride)):
                moved[axis] *= stride
            case Along(axis, Repeat()):
                moved[axis] = 0
            case Split(axis, ()):
                del moved[axis]
            case Merge(axis, ()):
                moved.insert(axis, 0)
    return tuple(moved)
