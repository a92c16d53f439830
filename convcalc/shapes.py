"""Tensor shapes. A size is a number, the free batch N, or a multiple of it such as "64N"."""

from __future__ import annotations

import re
from collections.abc import Iterable
from math import prod
from typing import Final

from convcalc.errors import SpecError

N: Final = "N"
Dim = int | str
Shape = tuple[Dim, ...]


class BatchMultiple(str):
    """A multiple of N that knows where N lies: the axis is `outer` × N × the rest, in that order.

    It equals its own text, as a user writes it, but not the same multiple with N elsewhere.
    """

    outer: int

    def __new__(cls, times: int, outer: int) -> BatchMultiple:
        size = super().__new__(cls, times_batch(times))
        size.outer = outer
        return size

    def __getnewargs__(self) -> tuple[int, int]:  # type: ignore[override]
        return elements([self]), self.outer

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) and getattr(other, "outer", self.outer) == self.outer

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def times_batch(times: int) -> str:
    return N if times == 1 else f"{times}{N}"


def holds_batch(value: object) -> bool:
    """Whether any value is N or a multiple of it."""
    return isinstance(value, str) and re.fullmatch("([1-9][0-9]{0,18})?N", value) is not None


def batch_axes(shape: Iterable[Dim]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, str)]


def at_batch(shape: Iterable[Dim], batch: int) -> tuple[int, ...]:
    """The shape with a number in place of N."""
    return tuple([int(s[:-1] or 1) * batch if isinstance(s, str) else s for s in shape])


def per_sample(shape: Iterable[Dim]) -> tuple[int, ...]:
    return at_batch(shape, 1)


def elements(shape: Iterable[Dim]) -> int:
    return prod(at_batch(shape, 1))


def with_axis(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """The shape with one axis replaced by `sizes`, which may be none or several."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def for_each_position(size: Shape, layout: str) -> Shape:
    """A size for each position axis of the layout; a single one stands for all."""
    count = sum(letter not in "NC" for letter in layout)
    if len(size) not in (1, count) or not count:
        raise SpecError(
            f"--size has {len(size)} values, but layout {layout} has {count} position axes"
        )
    return size * (count // len(size))


def batch_of_one(layout: str, channels: int | Shape, size: Shape) -> Shape:
    """`channels` is their count, or a shape of that layout to take them from."""
    counts = (channels,) * len(layout) if isinstance(channels, int) else channels
    sizes = iter(size)
    return tuple(
        1 if letter == "N" else count if letter == "C" else next(sizes)
        for letter, count in zip(layout, counts, strict=True)
    )


def shape_text(shape: Iterable[object]) -> str:
    return "×".join(map(str, shape)) or "scalar"
