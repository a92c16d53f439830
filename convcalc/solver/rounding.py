"""What must hold for a layer to lose no input to rounding, read off its index maps."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

from convcalc.indexing.maps import Border, Frames, IndexMap, Resample, Window
from convcalc.indexing.steps import Along, Route
from convcalc.solver import algebra
from convcalc.solver.conditions import Condition
from convcalc.solver.symbols import expression_of

Padding = tuple[tuple[int, int], ...]  # (axis, how many of its last positions are only padding)


def lossless(route: Route, before: Padding) -> tuple[list[Condition], Padding]:
    """The conditions, and the padding at the end of the result."""
    found: list[Condition] = []
    padding, made = dict(before), set[int]()
    for step in route:
        if type(step) is not Along:
            padding, made = {}, set()
            continue
        axis, index_map = step
        found += _conditions(index_map, padding.pop(axis, 0))
        shifts = isinstance(index_map, Window) and index_map.kernel == index_map.stride == 1
        if isinstance(index_map, Window | Border) and (shifts or isinstance(index_map, Border)):
            padding[axis] = index_map.right
            made.add(axis)
    kept = [(axis, size) for axis, size in padding.items() if axis in made and type(size) is int]
    return found, tuple(kept)


def _conditions(index_map: IndexMap, padding: int) -> Iterator[Condition]:
    window = index_map.window if isinstance(index_map, Frames) else index_map
    if isinstance(window, Window) and window.stride > 1:
        # A stride that is longer than its window skips that much anyway.
        reach = (window.size_out - 1) * window.stride - window.left
        reach += max(window.span, window.stride)
        yield Condition(expression_of(reach - window.size_in + max(padding, -window.right, 0)))
    elif isinstance(index_map, Resample) and index_map.scale:
        scale = Fraction(index_map.scale).limit_denominator(10**6)
        made = algebra.multiple(expression_of(index_map.size_out), scale.denominator)
        yield Condition(algebra.plus(made, expression_of(index_map.size_in), -scale.numerator))
