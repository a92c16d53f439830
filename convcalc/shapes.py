"""Tensor shapes, whose batch axis may be the free size N."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Final, Literal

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


def shape_text(shape: Iterable[object]) -> str:
    return "×".join(map(str, shape)) or "scalar"
