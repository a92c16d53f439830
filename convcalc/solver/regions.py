"""Sets of sizes on all position axes at once, as unions of boxes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_, or_

from convcalc.solver.sizes import END, Sizes

Point = tuple[int, ...]
Box = tuple[Sizes, ...]  # every combination of its sides; none is empty
Region = list[Box]  # no two boxes overlap


def with_side(box: Box, axis: int, side: Sizes) -> Region:
    return [(*box[:axis], side, *box[axis + 1 :])] if side else []


def length(region: Region) -> int:
    """How many runs it takes to write, which is what working with it costs."""
    return sum(max(sum(len(s.residues) for s in side.stretches) for side in box) for box in region)


def hull(region: Region) -> Box:
    if len(region) == 1:
        return region[0]
    return tuple(reduce(or_, set(sides)) for sides in zip(*region, strict=True))


def holds(box: Box, point: Sequence[int]) -> bool:
    return all(size in side for size, side in zip(point, box, strict=True))


def corner(box: Box) -> Point:
    return tuple(side.least for side in box)


def common(region: Iterable[Box], box: Box) -> Region:
    return list(filter(all, (tuple(map(and_, other, box)) for other in region)))


def without(region: Region, holes: Iterable[Box]) -> Region:
    for hole in holes:
        region = [piece for box in region for piece in _outside(box, hole)]
    return region


def _outside(box: Box, hole: Box) -> Region:
    shared = tuple(map(and_, box, hole))
    if not all(shared):
        return [box]
    pieces: Region = []
    for axis, side in enumerate(box):
        pieces += with_side((*shared[:axis], *box[axis:]), axis, side - hole[axis])
    return pieces


def joined(region: Region) -> Region:
    """The same sizes, with boxes that differ on one axis alone put together."""
    for axis in reversed(range(len(region[0]) if len(region) > 1 else 0)):
        sides: dict[Box, Sizes] = {}
        for box in region:
            others = (*box[:axis], *box[axis + 1 :])
            sides[others] = sides.get(others, box[axis]) | box[axis]
        region = [(*others[:axis], side, *others[axis:]) for others, side in sides.items()]
    return region


def simplified(region: Region) -> Region:
    """The same sizes in fewer boxes, and in a single one if the axes are independent."""
    region = joined(region)
    if len(region) < 2:
        return region
    least = [min(side.least for side in sides) for sides in zip(*region, strict=True)]
    may_be_one = any(holds(box, least) for box in region)
    return [hull(region)] if may_be_one and not without([hull(region)], region) else region


def nearest_point(box: Box, point: Point) -> Point:
    return tuple(side.nearest(size) for side, size in zip(box, point, strict=True))


def main_box(region: Region, given: Point | None) -> Box:
    """The box that the answer describes: the one nearest to `given`, or one with equal sides."""
    if len(region) == 1:
        return region[0]
    boxes = list(region)
    equal = reduce(or_, (reduce(and_, box) for box in region))
    square = (equal,) * len(region[0])
    if equal and not without([square], region):
        boxes.insert(0, square)
    if given is None:
        return min(boxes, key=lambda box: (box != square, sum(corner(box))))

    def distance(box: Box) -> tuple[bool, float]:
        ratios = [max(a / b, b / a) for a, b in zip(nearest_point(box, given), given, strict=True)]
        return box != square and len(set(given)) == 1, sum(ratios)

    return min(boxes, key=distance)


def around(boxes: Sequence[Box], given: Point) -> tuple[Point | None, Point | None]:
    """The nearest sizes that are nowhere larger, and nowhere smaller, in the first box with any."""
    below = (_complete(list(map(Sizes.below, box, given))) for box in boxes)
    above = (_complete(list(map(Sizes.above, box, given))) for box in boxes)
    return next(filter(None, below), None), next(filter(None, above), None)


def extremes(region: Region, box: Box) -> tuple[Point, Sequence[int | None]]:
    """The sizes that are least and greatest on every axis at once, or else those of the box."""
    corners, far_corners = list(map(corner, region)), list(map(_far_corner, region))
    least = tuple(map(min, zip(*corners, strict=True)))
    greatest = tuple(map(max, zip(*far_corners, strict=True)))
    least = least if least in corners else corner(box)
    greatest = greatest if greatest in far_corners else _far_corner(box)
    return least, [size if size < END else None for size in greatest]


def _far_corner(box: Box) -> Point:
    return tuple(side.most or END for side in box)


def _complete(sizes: Sequence[int | None]) -> Point | None:
    return tuple(filter(None, sizes)) if all(sizes) else None
