"""Moving numpy arrays through steps, either way.

An array has one leading axis of its own, then one for each axis of a tensor. It has size 1 on
every axis along which it does not vary, which is what keeps it small.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convcalc import limits
from convcalc.indexing.maps import Blocks, IndexMap, Prefix, Segment, Take, Whole, Window
from convcalc.indexing.steps import Along, Merge, Opaque, Permute, Split, Step

Array = NDArray[Any]
NONE = -1  # in a table of taps, where there is no tap
_PYTHON_COST = 200  # of a step of a Python loop, in array entries


class Keep(NamedTuple):
    """A step that only listing takes: elements where `mask` is false read nothing."""

    mask: Array


class Suffix(NamedTuple):
    """A step that only listing takes: each element reads from its own index to the axis's end."""

    axis: int


Move = Step | Keep | Suffix


class Mover:
    """Entries combine by maximum, and 0 or false means that nothing is read."""

    def __init__(self) -> None:
        self.budget = limits.Budget(limits.LISTED_WORK, limits.Exhausted)
        self._taps: dict[object, Array] = {}

    def afford(self, *shapes: Sequence[int]) -> None:
        """Before arrays of these shapes are broadcast into a new one."""
        size = prod(map(max, zip(*shapes, strict=True)))
        if size > limits.LISTED_ARRAY:
            raise limits.Exhausted
        self.budget.spend(size)

    def union(self, arrays: Sequence[Array]) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        self.afford(*(array.shape for array in arrays))
        return narrowed(reduce(np.maximum, arrays))

    def forward(self, array: Array, route: Sequence[Move]) -> Array:
        """From what each input element holds, to the most among those that each output reads."""
        for step in route:
            if type(step) is Keep:
                array = self._kept(array, step.mask)
            elif type(step) is Suffix:
                array = _running_max(array, step.axis + 1, backwards=True)
            elif type(step) is Along:
                array = self._along(array, step.axis + 1, step.map, backwards=False)
            elif type(step) is Opaque:
                array = _overall(array, len(step.shape_out))
            else:
                array = self.rearranged(array, step)
        return array

    def backward(self, array: Array, route: Sequence[Move]) -> Array:
        """From what each output element holds, to the most among those that read each input."""
        for step in reversed(route):
            if type(step) is Keep:
                array = self._kept(array, step.mask)
            elif type(step) is Suffix:
                array = _running_max(array, step.axis + 1, backwards=False)
            elif type(step) is Along:
                array = self._along(array, step.axis + 1, step.map, backwards=True)
            elif type(step) is Opaque:
                array = _overall(array, len(step.shape_in))
            elif type(step) is Permute:
                array = self.rearranged(array, Permute(tuple(np.argsort(step.order))))
            else:
                assert isinstance(step, Split | Merge)
                inverse = Merge if type(step) is Split else Split
                array = self.rearranged(array, inverse(step.axis, step.sizes))
        return array

    def rearranged(self, array: Array, step: Move) -> Array:
        """After a Permute, a Split or a Merge."""
        if type(step) is Permute:
            return array.transpose(0, *(axis + 1 for axis in step.order))
        assert isinstance(step, Split | Merge)
        start, sizes = step.axis + 1, step.sizes
        old, new = ([prod(sizes)], sizes) if type(step) is Split else (sizes, [prod(sizes)])
        before, after = array.shape[:start], array.shape[start + len(old) :]
        if prod(array.shape[start : start + len(old)]) == 1:
            return array.reshape(*before, *[1] * len(new), *after)
        self.afford((*before, *old, *after))
        array = np.broadcast_to(array, (*before, *old, *after)).reshape(*before, *new, *after)
        return narrowed(array) if len(new) > 1 else array

    def _kept(self, array: Array, mask: Array) -> Array:
        self.afford(array.shape, mask.shape)
        return np.asarray(array * mask)

    def _along(self, array: Array, axis: int, index_map: IndexMap, backwards: bool) -> Array:
        if index_map.identity:
            return array
        self.afford(array.shape)
        if isinstance(index_map, Whole):
            return array if array.shape[axis] == 1 else narrowed(array.max(axis, keepdims=True))
        if isinstance(index_map, Prefix):
            return _running_max(array, axis, backwards)
        if isinstance(index_map, Blocks):
            sizes = (index_map.advance, index_map.period)
            return self._by_blocks(array, axis, *(sizes[::-1] if backwards else sizes))
        if type(index_map) is Window and array.shape[axis] > 1 and _overlaps_much(index_map):
            return self._slid(array, axis, index_map, backwards)
        taps = self.taps(index_map, backwards)
        if array.shape[axis] == 1:
            reads = (taps != NONE).any(0)
            return array if reads.all() else self._kept(array, laid_along(reads, axis, array.ndim))
        # Index -1 takes the zeros that are appended here.
        padded = np.concatenate([array, np.zeros_like(array.take([0], axis))], axis)
        for _ in taps:
            self.afford((*array.shape[:axis], taps.shape[1], *array.shape[axis + 1 :]))
        return np.asarray(reduce(np.maximum, (padded.take(row, axis) for row in taps)))

    def _slid(self, array: Array, axis: int, window: Window, backwards: bool) -> Array:
        """A sliding maximum that doubles its width in each pass, so a long kernel takes few."""
        array = np.moveaxis(array, axis, 0)
        # Backwards, the outputs are spread out by the stride, and the window is mirrored.
        left = window.span - 1 - window.left if backwards else window.left
        spread, stride = (window.stride, 1) if backwards else (1, window.stride)
        length = ((window.size_in if backwards else window.size_out) - 1) * stride + window.span
        self.afford((length, *array.shape[1:]))
        places = np.arange(len(array)) * spread + left
        inside = (places >= 0) & (places < length)
        most = np.zeros((length, *array.shape[1:]), array.dtype)
        most[places[inside]] = array[inside]
        width = 1
        while more := min(width, window.kernel - width):
            self.afford(most.shape)
            most = np.maximum(most[: -more * window.dilation], most[more * window.dilation :])
            width += more
        return np.moveaxis(most[::stride], 0, axis)

    def _by_blocks(self, array: Array, axis: int, size_in: int, size_out: int) -> Array:
        if array.shape[axis] == 1:
            return array
        blocks = array.reshape(*array.shape[:axis], -1, size_in, *array.shape[axis + 1 :])
        self.afford((array.size // size_in * size_out,))
        return narrowed(blocks.max(axis + 1).repeat(size_out, axis))

    def taps(self, index_map: IndexMap, backwards: bool = False) -> Array:
        """A row for each tap: the real input that each output reads, or, backwards, the reverse."""
        key = index_map.key, backwards
        if key not in self._taps:
            table = _inverted(self, index_map) if backwards else _taps(self, index_map)
            self._taps[key] = table
        return self._taps[key]


def _overlaps_much(window: Window) -> bool:
    """Whether its taps outnumber the padded input twice, so that listing them is the slower way."""
    return window.kernel * window.size_out >= 2 * (window.size_in + window.span)


def _taps(mover: Mover, index_map: IndexMap) -> Array:
    index_map = index_map.shift if isinstance(index_map, Segment) else index_map
    size = index_map.size_out
    if isinstance(index_map, Take):
        return np.asarray(index_map.indices)[None]
    if isinstance(index_map, Window):
        mover.afford((index_map.kernel, size))
        offsets = np.arange(index_map.kernel)[:, None] * index_map.dilation - index_map.left
        table = offsets + np.arange(size) * index_map.stride
        return np.where((table >= 0) & (table < index_map.size_in), table, NONE)
    mover.afford((size, max(_PYTHON_COST // 8, len(index_map.real(size // 2)))))
    mover.budget.spend(size * _PYTHON_COST)
    rows = [index_map.real(output) for output in range(size)]
    table = np.full((size, max(1, *map(len, rows))), NONE)
    for output, row in enumerate(rows):
        table[output, : len(row)] = row
    return table.T


def _inverted(mover: Mover, index_map: IndexMap) -> Array:
    taps = mover.taps(index_map)
    outputs = np.nonzero(taps != NONE)[1]
    inputs = taps[taps != NONE]
    order = np.argsort(inputs, kind="stable")
    inputs, outputs = inputs[order], outputs[order]
    rows = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
    shape = (int(rows.max(initial=0)) + 1, index_map.size_in)
    mover.afford(shape)
    table = np.full(shape, NONE)
    table[rows, inputs] = outputs
    return table


def _running_max(array: Array, axis: int, backwards: bool) -> Array:
    if backwards:
        return np.flip(np.maximum.accumulate(np.flip(array, axis), axis), axis)
    return np.maximum.accumulate(array, axis)


def _overall(array: Array, rank: int) -> Array:
    most: Array = array.reshape(len(array), -1).max(1)
    return most.reshape(-1, *[1] * rank)


def laid_along(values: Array, axis: int, ndim: int) -> Array:
    return values.reshape([-1 if index == axis else 1 for index in range(ndim)])


def narrowed(array: Array) -> Array:
    """With size 1 on each axis along which it does not vary. NaN counts as equal to NaN."""
    for axis in range(1, array.ndim):
        if (size := array.shape[axis]) > 1:
            first, *others = (
                array[(*[slice(None)] * axis, slice(i, i + 1))] for i in (0, size // 2, size - 1)
            )
            if all(_same(first, other) for other in (*others, array)):
                array = first.copy()
    return array


def _same(first: Array, other: Array) -> bool:
    equal = first == other
    if first.dtype.kind == "f":
        equal |= np.isnan(first) & np.isnan(other)
    return bool(equal.all())


def varying_axes(array: Array) -> list[int]:
    """The tensor's axes along which the array varies."""
    return [axis for axis, size in enumerate(array.shape[1:]) if size > 1]
