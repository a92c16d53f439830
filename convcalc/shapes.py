"""Tensor shapes, whose batch axis may be the free size N."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Final, Literal

from convcalc.errors import SpecError

N: Final = "N"
Dim = int | Literal["N"]
Shape = tuple[Dim, ...]


def per_sample(shape: Iterable[Dim]) -> tuple[int, ...]:
    """The shape with a free batch counted as one."""
    return tuple([size if isinstance(size, int) else 1 for size in shape])


def elements(shape: Iterable[Dim]) -> int:
    return prod(per_sample(shape))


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
