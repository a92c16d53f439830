"""A free batch N that is folded into an axis with other things, as in 64N.

Fields and costs are worked out for one sample, which is right only while samples stay apart.
So a reshape must leave N whole inside one axis, and no layer may work along a folded axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import index

from convcalc.errors import NeedsBatch
from convcalc.indexing.steps import Along, Merge, Permute, Route, Split
from convcalc.layers.causes import Elements
from convcalc.layers.kinds import Misfit
from convcalc.shapes import (
    BatchMultiple,
    Dim,
    N,
    Shape,
    batch_axes,
    elements,
    per_sample,
    shape_text,
    with_axis,
)


def rearranged(source: Shape, sizes: Sequence[Dim]) -> Shape:
    """The shape that a reshape to `sizes` gives, with its -1 and the place of N worked out."""
    if sizes.count(-1) > 1 or any(size < -1 or size == 0 for size in per_sample(sizes)):
        raise Misfit(f"sizes must be positive, with at most one -1, not {shape_text(sizes)}")
    old, new = batch_axes(source), batch_axes(sizes)
    if len(new) > len(old):
        raise Misfit(f"got {shape_text(source)}, which has no free batch N", Elements(tuple(sizes)))
    known, total = abs(elements(sizes)), elements(source)
    if old and not new and (-1 not in sizes or total % known):
        if sizes[:1] != (-1,) or old != [0]:
            raise NeedsBatch("write N for the batch, or give the input a number in its place")
        raise Misfit(
            f"got {shape_text(source)}, which is {total} values a sample, not {known}",
            Elements(tuple(sizes)),
        )
    if total % known or (-1 not in sizes and known != total):
        raise Misfit(
            f"cannot arrange {shape_text(source)}, {total} values, as {shape_text(sizes)}",
            Elements(tuple(sizes)),
        )
    shape = tuple(total // known if size == -1 else size for size in sizes)
    return _with_batch(source, shape, new[0] if new else sizes.index(-1)) if old else shape


def _with_batch(source: Shape, shape: Shape, axis: int) -> Shape:
    """`shape` with N inside `axis`, between the same values as it was in `source`."""
    old, *others = batch_axes(source)
    folded = source[old]
    outside = elements(source[:old]) * (folded.outer if isinstance(folded, BatchMultiple) else 1)
    before, size = elements(shape[:axis]), per_sample(shape)[axis]
    if others:
        raise NeedsBatch()
    if size == 1 and outside == before:
        return with_axis(shape, axis, N)
    if size == 1 or outside % before or size % (outside // before):
        raise NeedsBatch()
    # A multiple of N is a plain number: `index` tells the solver that it has to try sizes.
    return with_axis(shape, axis, BatchMultiple(index(size), index(outside // before)))


def kept_apart(shape: Shape, inputs: Sequence[Shape], routes: Sequence[Route | None]) -> Shape:
    """A layer's output shape, with N where its inputs have it. Raises if it would mix samples."""
    if not [size for sizes in (shape, *inputs) for size in sizes if isinstance(size, str)]:
        return shape
    folded: list[BatchMultiple] = []
    for sizes, route in zip(inputs, routes, strict=True):
        marks = [_is_multiple(size) for size in sizes]
        if route is not None and any(marks):
            _need_no_work_along(marks, route)
            folded += [size for size in sizes if isinstance(size, BatchMultiple)]
    if len(batch_axes(shape)) > 1:  # samples meet each other, as in x @ y.T
        raise NeedsBatch()
    if not any(map(_is_multiple, shape)):
        return shape
    (axis,) = batch_axes(shape)
    alike = {size for size in folded if size == str(shape[axis])}
    if len(alike) > 1:
        raise NeedsBatch()
    if alike and not isinstance(shape[axis], BatchMultiple):  # it came from the layer's arguments
        return with_axis(shape, axis, *alike)
    return shape


def _is_multiple(size: Dim) -> bool:
    return isinstance(size, str) and size != N


def _need_no_work_along(marks: list[bool], route: Route) -> None:
    """`marks` says which axes are folded. They are followed through the route's steps."""
    for step in route:
        if type(step) is Along:
            if marks[step.axis]:
                raise NeedsBatch()
        elif type(step) is Permute:
            marks = [marks[axis] for axis in step.order]
        elif type(step) is Split:
            marks[step.axis : step.axis + 1] = [marks[step.axis]] * len(step.sizes)
        elif type(step) is Merge:
            merged = slice(step.axis, step.axis + len(step.sizes))
            marks[merged] = [any(marks[merged])]
