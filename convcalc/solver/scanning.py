"""Where no rule can be proven: trying sizes one by one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from convcalc import limits
from convcalc.errors import SpecError
from convcalc.indexing import runs
from convcalc.report.rows import Values
from convcalc.shapes import shape_text
from convcalc.solver import regions
from convcalc.solver.question import Question, add_sides, continued_axes
from convcalc.solver.regions import Point
from convcalc.solver.sizes import Sizes, rule_so_far
from convcalc.solver.solution import Solution

Line = Callable[[int], Point]
_LEAST_REACH = 64
_LAYERS_FITTED = 50_000  # a scan of a spec goes further than that until it has built this many


class Scan(NamedTuple):
    sides: tuple[Sizes, ...]  # what works among the sizes from 1 to `last`
    last: int
    equal_sides: bool
    below: Point | None
    above: Point | None


def scanned(question: Question, anchor: Point | None, reason: str) -> Solution:
    """`anchor` is a size that is known to work."""
    trials, given, solution = question.trials, question.given, question.blank()
    graph = trials.first
    affordable = 0 if graph.frozen else _LAYERS_FITTED // len(graph.nodes)
    reach = min(max(affordable, _LEAST_REACH), limits.SOLVE_SCAN)
    works = trials.fits if question.wanted is None else cache(partial(_gives_wanted, question))
    count, centre = len(trials.input.axes), given or anchor
    sides, last, equal_sides, below, above = _scan(works, count, centre, reach)
    held = zip(sides, centre or (), strict=False)
    if any(sides) and not all(sides):
        sides = tuple(side or Sizes.span(size, size + 1) for side, size in held)
    least = regions.corner(sides) if all(sides) else None
    known = [point for point in (above, below, anchor, least) if point and works(point)]
    if not known:
        error = trials.network(trials.input.size).error()
        fault = f"; at {shape_text(trials.input.size)}, {error.problem}" if error else ""
        verb = "works" if question.wanted is None else "gives that output"
        problem = f"no size from 1 to {last} {verb}, and no rule can be proven: {reason}{fault}"
        raise SpecError(problem, *((error.place, error.fix) if error else ()))
    solution.searched, solution.why_searched = Values((1, last)), reason
    solution.equal_sides = equal_sides
    if least:
        add_sides(solution, sides)
        solution.rule = Values(rule_so_far(side, last) for side in sides)
        solution.coupled = least not in known
        if not solution.coupled:
            solution.min_size = Values(least)
    if given:
        solution.fits = trials.fits(given)
        solution.below, solution.above = (Values(p or [None] * count) for p in (below, above))
        if near := [point for point in (above, below) if point]:
            solution.nearest = Values(min(near, key=lambda point: abs(sum(point) - sum(given))))
    question.add_tiling(solution, trials.network(known[0]))
    return solution


def _gives_wanted(question: Question, point: Point) -> bool:
    if not question.trials.fits(point):
        return False
    network = question.trials.network(point)
    source = question.source(network)
    shape, axes = network.tensor(source).shape, continued_axes(network, source)
    return all(shape[axis] == size for axis, size in question.wanted_axes(shape, axes).items())


def _scan(works: Callable[[Point], bool], count: int, given: Point | None, reach: int) -> Scan:
    """Goes `reach` sizes past the first that works, and as far to either side of `given`.

    It tries equal sides, unless the input is oblong and works or no equal sides do. Then it tries
    each axis with the others as given.
    """
    oblong = given is not None and len(set(given)) > 1
    if not (oblong and given and works(given)):
        found = _along([lambda size: (size,) * count] * count, works, given, reach, count > 1)
        if any(found.sides) or found.above or found.below or not (oblong and given):
            return found
    assert given
    return _along([_through(given, axis) for axis in range(count)], works, given, reach, False)


def _through(point: Point, axis: int) -> Line:
    return lambda size: (*point[:axis], size, *point[axis + 1 :])


def _along(
    lines: list[Line],
    works: Callable[[Point], bool],
    given: Point | None,
    reach: int,
    equal_sides: bool,
) -> Scan:
    def working(line: Line, sizes: range) -> Iterator[int]:
        return (size for size in sizes if works(line(size)))

    firsts = [next(working(line, range(1, limits.SOLVE_SCAN + 1)), None) for line in lines]
    last = min(max(first or limits.SOLVE_SCAN for first in firsts) + reach, limits.SOLVE_SCAN)
    sides = tuple(Sizes.listed(runs.of(working(line, range(1, last + 1)))) for line in lines)

    def nearest(step: int) -> Point | None:
        if given is None or works(given):
            return given
        ranges = [range(size, max(size + step * (reach + 1), 0), step) for size in given]
        each = [next(working(line, some), None) for line, some in zip(lines, ranges, strict=True)]
        if step > 0:
            each = [
                size or side.above(at) for size, side, at in zip(each, sides, given, strict=True)
            ]
        point = tuple(size or at for size, at in zip(each, given, strict=True))
        return point if works(point) else None

    return Scan(sides, last, equal_sides, nearest(-1), nearest(1))
